// One op call, as its binding sees it: argument checks, allocation, and running the CPU or CUDA
// kernel with its error reports. All of torch is reached through the LibTorch stable ABI.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <initializer_list>
#include <optional>
#include <sstream>
#include <vector>

#include "oprack/findings.h"
#include "oprack/gpu.h"
#include "oprack/tensors.h"

// Registers one binding for both devices. A CPU-only build takes the CUDA key too, to explain
// itself. Nothing checks that the parameter types match the schema: keep the two side by side.
#define OPRACK_IMPL(name, function)                                                 \
  STABLE_TORCH_LIBRARY_IMPL(oprack, CPU, m) { m.impl(name, TORCH_BOX(&function)); } \
  STABLE_TORCH_LIBRARY_IMPL(oprack, CUDA, m) { m.impl(name, TORCH_BOX(&function)); }

namespace oprack {

bool env_flag(const char* name);  // Whether the environment variable is "1".

class Call {
 public:
  // Runs on the device of `first`. On a GPU, raises what an earlier kernel has recorded.
  Call(const char* op, const Tensor& first);
  Call(const Call&) = delete;

  template <typename... Parts>
  void check(bool ok, const Parts&... parts) const {
    if (ok) [[likely]]
      return;
    std::ostringstream message;
    (message << ... << parts);
    fail(message.str());
  }
  void check_device(const Tensor& tensor, const char* name) const;
  void check_rank(const Tensor& tensor, const char* name, int64_t rank) const;
  void check_one_element(const Tensor& tensor, const char* name) const;
  void check_not_negative(int64_t value, const char* name) const;
  // These four check the device as well.
  int64_t check_rows(const Tensor& tensor, const char* name) const;  // Has and returns a size(0).
  DType check_dtype(const Tensor& tensor, const char* name,
                    std::initializer_list<ScalarType> allowed) const;
  DType check_float(const Tensor& tensor, const char* name) const;
  DType check_float_or_double(const Tensor& tensor, const char* name) const;

  // These views last as long as this call, and copy only where the layout forces it.
  IndexView indices(const Tensor& tensor, const char* name);  // Checks for int32 or int64.
  IndexView offsets(const Tensor& tensor, const char* name);  // Also 1-D, and not empty.
  Matrix matrix(const Tensor& tensor);                        // [..., width] as [rows, width].
  Matrix byte_rows(const Tensor& tensor);                     // Each `tensor[i]` as a row of bytes.
  const void* data(const Tensor& tensor);                     // Contiguous.
  const float* floats(const Tensor& tensor);                  // Contiguous, and as fp32.

  Tensor empty(Sizes sizes, ScalarType dtype) const;
  Tensor empty_rows(int64_t rows, const Tensor& like) const;  // `like`, with another first size.
  // Memory on the call's device, for as long as the call and the work that it queues.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * int64_t{sizeof(T)}));
  }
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

  void copy(const Tensor& to, const Tensor& from) const;
  // These return `tensor` itself where it already qualifies.
  Tensor contiguous(const Tensor& tensor) const;
  Tensor converted(const Tensor& tensor, ScalarType dtype) const;  // And contiguous.

  // Sinks for a kernel's findings; see ErrorSink for `format`, which must be a literal.
  ErrorSink errors(const char* format) { return {&records_->error, op_, format, number_}; }
  ErrorSink warnings(const char* format) { return {&records_->warning, op_, format, number_}; }

  bool on_gpu() const { return on_gpu_; }
  const Gpu& gpu() const { return gpu_; }
  bool capturing() const { return gpu_.capturing; }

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
    if (!this->on_gpu() || sync_checks()) raise_findings();
  }

  // Waits for the kernels queued so far, unless capturing, and raises what they found.
  void raise_findings();

  // Waits for `values[i]`, and raises what has been found by then. A capture cannot wait.
  int64_t read(const IndexView& values, int64_t i);
  void check_can_wait(const char* advice, const char* name = "") const;
  // An output size: the argument `name` if that was given, or else `offsets[i]`.
  int64_t given_or_read(std::optional<int64_t> given, const char* name, const IndexView& offsets,
                        int64_t i);

 private:
  [[noreturn]] void fail(const std::string& message) const;
  static bool sync_checks();
  void enter_gpu();
  void* scratch_bytes(int64_t bytes);

  const char* op_;
  int32_t device_type_ = 0;
  int32_t device_index_ = 0;
  bool on_gpu_ = false;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Gpu gpu_;
  uint64_t number_ = 0;
  ErrorRecords cpu_records_;
  ErrorRecords* records_ = &cpu_records_;
  std::vector<Tensor> temporaries_;
};

}  // namespace oprack
