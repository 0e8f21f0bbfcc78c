// One op call, as its binding sees it. It runs the CPU or the CUDA kernel, and raises what they
// report. All of torch is reached through the LibTorch stable ABI.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <optional>

#include "oprack/gpu.h"
#include "oprack/ops/errors.h"
#include "oprack/ops/memory.h"
#include "oprack/ops/registration.h"

namespace oprack {

class Call : public CallMemory {
 public:
  // Runs on the device of `first`. On a GPU, raises what an earlier kernel has recorded.
  Call(const char* op, const Tensor& first);
  Call(const Call&) = delete;

  const Gpu& gpu() const { return gpu_; }
  bool capturing() const { return gpu_.capturing; }

  // Where a kernel reports bad input; see ErrorSink for `format`, which must be a literal.
  ErrorSink errors(const char* format) { return {&records_->error, op_, format, number_}; }
  ErrorSink warnings(const char* format) { return {&records_->warning, op_, format, number_}; }

  // Runs `on_cpu()` or `on_gpu(gpu)`. The latter must be a generic lambda, so that a CPU-only
  // build never refers to the launchers that it lacks.
  template <typename OnCpu, typename OnGpu>
  void run(OnCpu&& on_cpu, OnGpu&& on_gpu) {
    try {
      if (!this->on_gpu()) {
        on_cpu();
      } else if constexpr (kWithCuda) {
        on_gpu(gpu_);
      }
    } catch (const Failure&) {
      throw;
    } catch (const std::bad_alloc&) {
      fail(kNoHostMemory);
    } catch (const std::exception& error) {
      fail(error.what());
    }
    if (!this->on_gpu() || sync_checks()) raise_errors();
  }

  // Waits for the kernels queued so far, unless capturing, and raises what they found.
  void raise_errors();

  // Waits for `values[i]`, and raises what has been found by then. A capture cannot wait.
  int64_t read(const IndexView& values, int64_t i);
  void check_can_wait(const char* advice, const char* name = "") const;
  // An output size: the argument `name` if that was given, or else `offsets[i]`.
  int64_t given_or_read(std::optional<int64_t> given, const char* name, const IndexView& offsets,
                        int64_t i);

  // Copies host values to the call's device, without waiting; see `upload`.
  template <typename T>
  T* put(T* to, const std::vector<T>& values) const {
    static_assert(sizeof(T) % 4 == 0);
    if (!on_gpu()) {
      std::ranges::copy(values, to);
    } else if constexpr (kWithCuda) {
      upload(gpu_, to, values.data(), values.size() * sizeof(T));
    }
    return to;
  }

  template <typename T>
  const T* on_device(const std::vector<T>& values) {
    return put(scratch<T>(values.size()), values);
  }

 private:
  static bool sync_checks();
  void enter_gpu();

  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Gpu gpu_;
  uint64_t number_ = 0;
  ErrorRecords cpu_records_;
  ErrorRecords* records_ = &cpu_records_;
};

}  // namespace oprack
