// The memory of one op call: its results, its scratch, and its kernels' views of the arguments.
#pragma once

#include <vector>

#include "oprack/ops/checks.h"

namespace oprack {

class CallMemory : public ArgumentChecks {
 public:
  CallMemory(const char* op, const Tensor& first) : ArgumentChecks(op, first) {
    temporaries_.reserve(8);
  }

  // These views last as long as this call, and copy only where the layout forces it.
  IndexView indices(const Tensor& tensor, const char* name);  // Checks for int32 or int64.
  IndexView offsets(const Tensor& tensor, const char* name);  // Also 1-D, and not empty.
  Matrix matrix(const Tensor& tensor);                        // [..., width] as [rows, width].
  Matrix byte_rows(const Tensor& tensor);                     // Each `tensor[i]` as a row of bytes.
  const void* data(const Tensor& tensor);                     // Contiguous.
  const float* floats(const Tensor& tensor);                  // Contiguous, and as fp32.

  Tensor empty(Sizes sizes, ScalarType dtype) const;
  Tensor empty_rows(int64_t rows, const Tensor& like) const;  // `like`, with another first size.
  // The first elements of `flat`, in this shape. It takes a fraction of an allocation's time.
  static Tensor start_of(const Tensor& flat, Sizes sizes);
  // Memory on the call's device, for as long as the call and the work that it queues.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * int64_t{sizeof(T)}));
  }

  void copy(const Tensor& to, const Tensor& from) const;
  // These return `tensor` itself where it already qualifies.
  Tensor contiguous(const Tensor& tensor) const;
  Tensor converted(const Tensor& tensor, ScalarType dtype) const;  // And contiguous.

 protected:
  void* scratch_bytes(int64_t bytes);

 private:
  std::vector<Tensor> temporaries_;
};

}  // namespace oprack
