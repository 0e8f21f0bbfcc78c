#include "oprack/ops/tensors.h"

#include <cctype>

namespace oprack {

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  out << '[';
  for (int64_t i = 0; i < shape.tensor.dim(); ++i) out << (i ? ", " : "") << shape.tensor.size(i);
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, NameOf name) {
  static constexpr std::pair<ScalarType, const char*> kRenamed[] = {
      {ScalarType::Byte, "uint8"},    {ScalarType::Char, "int8"},     {ScalarType::Short, "int16"},
      {ScalarType::Int, "int32"},     {ScalarType::Long, "int64"},    {ScalarType::Half, "float16"},
      {ScalarType::Float, "float32"}, {ScalarType::Double, "float64"}};
  for (const auto& [dtype, text] : kRenamed) {
    if (dtype == name.dtype) return out << text;
  }
  for (const char* c = torch::headeronly::toString(name.dtype); *c; ++c) {
    out << static_cast<char>(std::tolower(*c));
  }
  return out;
}

DType to_dtype(ScalarType dtype) {
  static constexpr std::pair<ScalarType, DType> kKnown[] = {
      {ScalarType::Int, DType::kInt32},         {ScalarType::Long, DType::kInt64},
      {ScalarType::Float, DType::kFloat32},     {ScalarType::Half, DType::kFloat16},
      {ScalarType::BFloat16, DType::kBFloat16}, {ScalarType::Float8_e4m3fn, DType::kE4M3},
      {ScalarType::Float8_e5m2, DType::kE5M2},  {ScalarType::Double, DType::kFloat64}};
  for (const auto& [theirs, ours] : kKnown) {
    if (theirs == dtype) return ours;
  }
  return DType::kOther;
}

int64_t leading_size(const Tensor& tensor) {
  int64_t size = 1;
  for (int64_t i = 0; i + 1 < tensor.dim(); ++i) size *= tensor.size(i);
  return size;
}

int64_t row_bytes(const Tensor& tensor) {
  int64_t bytes = tensor.element_size();
  for (const int64_t size : tensor.sizes().slice(1)) bytes *= size;
  return bytes;
}

IndexOutput index_output(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), tensor.scalar_type() == ScalarType::Long};
}

}  // namespace oprack
