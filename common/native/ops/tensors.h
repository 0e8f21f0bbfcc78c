// What bindings ask of a tensor, and how their messages print one.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <ostream>

#include "oprack/basics.h"

namespace oprack {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Print in messages as "[2, 3]" and "float32".
struct ShapeOf {
  const Tensor& tensor;
};
struct NameOf {
  ScalarType dtype;
};
std::ostream& operator<<(std::ostream& out, ShapeOf shape);
std::ostream& operator<<(std::ostream& out, NameOf name);

DType to_dtype(ScalarType dtype);

// The product of all sizes but the last.
int64_t leading_size(const Tensor& tensor);
// The bytes in `tensor[i]`.
int64_t row_bytes(const Tensor& tensor);

// A new int32 or int64 tensor, for a kernel to fill.
IndexOutput index_output(const Tensor& tensor);

}  // namespace oprack
