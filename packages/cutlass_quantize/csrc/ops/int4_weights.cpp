#include "ops/int4_weights.h"

#include "ops/checks.h"
#include "quantize/dequantize_int4_cpu.h"

namespace oprack {

Int4Weights::Int4Weights(const Call& call, const Names& names, const Tensor& packed,
                         const Tensor& scales, const Tensor& zeros, int64_t width,
                         std::optional<int64_t> given_size, int rank)
    : packed(packed), scales(scales), zeros(zeros), width(width) {
  call.check_dtype(packed, names.packed, {ScalarType::Char, ScalarType::Byte});
  call.check_rank(packed, names.packed, rank);
  check_size(call, width, "K");
  call.check(packed.size(rank - 1) == ceil_div(width, 2), names.packed, " must have ",
             ceil_div(width, 2), " bytes a row for K = ", width, ", but has shape ",
             ShapeOf{packed});
  call.check_float(scales, names.scales);
  call.check_float(zeros, names.zeros);
  call.check_rank(scales, names.scales, rank);
  const int64_t count = scales.size(rank - 2);
  if (given_size) check_positive(call, *given_size, "group_size");
  call.check(given_size || width == 0 || (count > 0 && width % count == 0), names.scales,
             " of shape ", ShapeOf{scales}, " does not split K = ", width,
             " into equal groups; pass group_size");
  group_size = clamp(width, 1, given_size.value_or(width ? width / count : 1));
  const int64_t expected = width ? ceil_div(width, group_size) : count;
  const int64_t shape[] = {packed.size(0), expected, packed.size(rank - 2)};
  check_shape(call, scales, names.scales, Sizes(shape + 3 - rank, rank));
  check_shape(call, zeros, names.zeros, Sizes(shape + 3 - rank, rank));

  // The kernels take two bf16 tensors, or else two fp32 tensors.
  if (scales.scalar_type() != ScalarType::BFloat16 || zeros.scalar_type() != ScalarType::BFloat16) {
    this->scales = call.converted(scales, ScalarType::Float);
    this->zeros = call.converted(zeros, ScalarType::Float);
  }
}

Tensor Int4Weights::dequantized(Call& call, ScalarType dtype, int64_t expert) const {
  const Tensor output = call.empty({packed.size(packed.dim() - 2), width}, dtype);
  dequantize(call, output, expert, 0);
  return output;
}

void Int4Weights::dequantize(Call& call, const Tensor& output, int64_t expert,
                             int64_t first) const {
  const auto of_expert = [&](const Tensor& tensor) {
    return call.matrix(tensor.dim() == 3 ? torch::stable::select(tensor, 0, expert) : tensor);
  };
  const auto from_first = [&](const Tensor& tensor) {
    Matrix values = of_expert(tensor);
    values.data = static_cast<const char*>(values.data) + first * tensor.element_size();
    return values;
  };
  const Matrix all = of_expert(packed),
               rows{all.row<uint8_t>(first), output.size(0), all.width, all.stride};
  const DequantizeInt4 p{rows, groups(from_first), width, output.mutable_data_ptr(),
                         to_dtype(output.scalar_type())};
  call.run([&] { dequantize_int4_cpu(p); },
           [&](const auto& gpu) { launch_dequantize_int4(gpu, p); });
}

namespace {

Tensor dequantize_int4(const Tensor& W, const Tensor& scale, const Tensor& zero,
                       std::optional<int64_t> K, std::optional<int64_t> group_size,
                       std::optional<ScalarType> dtype) {
  Call call("dequantize_int4", W);
  call.check_rank(W, "W", 2);
  const ScalarType type = dtype.value_or(ScalarType::BFloat16);
  call.check(type == ScalarType::Float || type == ScalarType::Half || type == ScalarType::BFloat16,
             "dtype must be float32, float16 or bfloat16, but is ", NameOf{type});
  const int64_t width = K.value_or(2 * W.size(1));
  return Int4Weights(call, {"W", "scale", "zero"}, W, scale, zero, width, group_size)
      .dequantized(call, type);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "dequantize_int4(Tensor W, Tensor scale, Tensor zero, SymInt? K=None, int? group_size=None, "
      "ScalarType? dtype=None) -> Tensor");
}
OPRACK_IMPL("dequantize_int4", dequantize_int4)

}  // namespace oprack
