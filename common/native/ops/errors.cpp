#include "oprack/ops/errors.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdio>
#include <mutex>
#include <optional>

#include "oprack/gpu.h"

namespace oprack {
namespace {

std::atomic<ErrorRecords*> gpu_records;
std::atomic<uint64_t> used_gpus;
// Set by Python. It returns whether it has dealt with the warning.
using WarningHandler = bool (*)(const char* message);
std::atomic<WarningHandler> warning_handler;

// Empties `record` if it is full. Two threads may race for a GPU record.
std::optional<std::string> take_if_full(ErrorRecord& record) {
  static std::mutex mutex;
  if (!record.full()) return std::nullopt;
  const std::lock_guard lock(mutex);
  return record.full() ? std::optional(record.take()) : std::nullopt;
}

}  // namespace

std::string ErrorRecord::take() {
  std::string message = std::string(op) + ": " + format;
  for (int i = 0; i < 3; ++i) {
    const size_t at = message.find(std::string{'{', static_cast<char>('0' + i), '}'});
    if (at != std::string::npos) message.replace(at, 3, std::to_string(values[i]));
  }
  if (const size_t at = message.find("{f}"); at != std::string::npos) {
    char text[16];
    std::snprintf(text, sizeof(text), "%g", std::bit_cast<float>(static_cast<int32_t>(values[0])));
    message.replace(at, 3, text);
  }
  if (const size_t at = message.find("{s}"); at != std::string::npos) message.replace(at, 3, label);
  muted_call = call;
  std::atomic_ref(state).store(kEmpty, std::memory_order_release);
  return message;
}

void warn(const std::string& message) {
  const WarningHandler handler = warning_handler;
  if (!handler || !handler(message.c_str()))
    aoti_torch_warn("oprack", "oprack", 0, message.c_str());
}

void surface(ErrorRecords& records, const char* remark) {
  if (const auto message = take_if_full(records.warning)) warn(*message);
  if (const auto message = take_if_full(records.error)) throw Failure(*message + remark);
}

#if OPRACK_WITH_CUDA
ErrorRecords& records_of_gpu(int device) {
  static ErrorRecords* const records = gpu_records = allocate_pinned_records();
  used_gpus |= uint64_t{1} << device;
  return *records;
}
#endif

}  // namespace oprack

// What runtime/kernels.py calls through ctypes.
extern "C" {

__attribute__((visibility("default"))) void oprack_set_warning_handler(
    oprack::WarningHandler handler) {
  oprack::warning_handler = handler;
}

__attribute__((visibility("default"))) uint64_t oprack_used_gpus() { return oprack::used_gpus; }

// Moves the recorded error or warning, if there is one, into `text`.
__attribute__((visibility("default"))) bool oprack_take_record(bool warning, char* text, int size) {
  oprack::ErrorRecords* records = oprack::gpu_records;
  if (records == nullptr) return false;
  const auto message = oprack::take_if_full(warning ? records->warning : records->error);
  if (message) std::snprintf(text, size, "%s", message->c_str());
  return message.has_value();
}
}
