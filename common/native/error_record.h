// How kernels report bad tensor contents without stopping: the first error is written to a
// record, and the host turns it into an exception or a warning.
#pragma once

#include <atomic>
#include <string>

#include "oprack/basics.h"

namespace oprack {

inline constexpr int kLabelBytes = 96;

// On the stack for a CPU kernel; in pinned host memory for the GPU.
struct ErrorRecord {
  enum State : unsigned { kEmpty, kClaimed, kFull };
  unsigned state = kEmpty;
  uint64_t call = 0;
  uint64_t muted_call = 0;  // Already raised; its kernel may still be running and reporting.
  const char* op = nullptr;
  const char* format = nullptr;
  int64_t values[3] = {};
  char label[kLabelBytes] = {};

  bool full() { return std::atomic_ref(state).load(std::memory_order_acquire) == kFull; }
  // Returns the message of a full record, and empties it.
  std::string take();
};

// One kind of error. `op` and `format` are host strings that a GPU only passes along; `format`
// has "{0}", "{1}" and "{2}" where the reported values go, or "{f}" for a first value that is the
// bits of a float. "{s}" stands for a label: kLabelBytes of text on the device, padded with zeros.
struct ErrorSink {
  ErrorRecord* record = nullptr;  // Null drops all reports.
  const char* op = nullptr;
  const char* format = nullptr;
  uint64_t call = 0;  // 0 in a CUDA graph, whose every replay must be heard.

  OPRACK_HOST_DEVICE void report(int64_t a, int64_t b = 0, int64_t c = 0,
                                 const char* label = nullptr) const {
    if (record == nullptr) return;
    volatile ErrorRecord* target = record;
    unsigned empty = ErrorRecord::kEmpty;
#ifdef __CUDA_ARCH__
    if (target->state != empty || (call != 0 && target->muted_call == call)) return;
    if (atomicCAS(&record->state, empty, ErrorRecord::kClaimed) != empty) return;
#else
    if (!std::atomic_ref(record->state).compare_exchange_strong(empty, ErrorRecord::kClaimed)) {
      return;
    }
#endif
    target->call = call;
    target->op = op;
    target->format = format;
    target->values[0] = a;
    target->values[1] = b;
    target->values[2] = c;
    for (int i = 0; label && i < kLabelBytes - 1; ++i) {
      const char letter = label[i];
      target->label[i] = letter;
      if (letter == 0) break;
    }
#ifdef __CUDA_ARCH__
    __threadfence_system();
    target->state = ErrorRecord::kFull;
#else
    std::atomic_ref(record->state).store(ErrorRecord::kFull, std::memory_order_release);
#endif
  }
};

// Errors and warnings are kept apart, so that a warning never hides an error.
struct ErrorRecords {
  ErrorRecord error;
  ErrorRecord warning;
};

}  // namespace oprack
