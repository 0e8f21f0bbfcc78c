// The quantizers with a scale for each tensor or column, from the passes of scales.h and cast.h.
#include <cmath>

#include "oprack/ops/fp8.h"
#include "ops/checks.h"
#include "quantize/cast.h"
#include "quantize/scales.h"

namespace oprack {
namespace {

// A contiguous float tensor.
struct Source {
  Tensor tensor;
  DType dtype;

  Source(const Call& call, const Tensor& input, const char* name)
      : dtype(call.check_float(input, name)) {
    tensor = call.contiguous(input);
  }

  Matrix in_rows(int64_t rows) const {
    const int64_t width = rows ? tensor.numel() / rows : 0;
    return {tensor.const_data_ptr(), rows, width, width};
  }
};

void find_scales(Call& call, const Source& source, const Matrix& rows, bool by_column,
                 const OptionalTensor& bs, const OptionalTensor& scale_ub, const Tensor& scales) {
  if (bs) call.check_one_element(*bs, "bs");
  const FindScales problem{.input = rows,
                           .input_dtype = source.dtype,
                           .by_column = by_column,
                           .counted = bs ? call.indices(*bs, "bs") : IndexView{},
                           .bad_count = call.errors("bs is {0}, but must be from 0 to {1}"),
                           .limit = amax_limit(call, scale_ub),
                           .scales = scales.mutable_data_ptr(),
                           .scale_dtype = to_dtype(scales.scalar_type())};
  call.run([&] { find_scales_cpu(problem); },
           [&](const auto& gpu) { launch_find_scales(gpu, problem); });
}

Tensor cast(Call& call, Sizes shape, Cast problem) {
  const bool int8 = gives_int8(problem.rule);
  const Tensor output = call.empty(shape, int8 ? ScalarType::Char : ScalarType::Float8_e4m3fn);
  problem.output = static_cast<uint8_t*>(output.mutable_data_ptr());
  problem.bad_scale = call.errors("scale is {f}, but must be a number other than zero");
  call.run([&] { cast_cpu(problem); }, [&](const auto& gpu) { launch_cast(gpu, problem); });
  return output;
}

Tensor cast_all(Call& call, const Source& source, CastRule rule, const void* scale,
                float host_scale = 0) {
  return cast(call, source.tensor.sizes(),
              {.rule = rule,
               .input = source.in_rows(1),
               .input_dtype = source.dtype,
               .scales = scale,
               .host_scale = host_scale});
}

float int8_scale(const Call& call, double scale) {
  call.check(std::abs(scale) > 0, "scale is ", scale, ", but must be a number other than zero");
  return scale;
}

std::vector<Tensor> quantize_fp8_per_tensor(const Tensor& input, const OptionalTensor& bs,
                                            const OptionalTensor& scale_ub,
                                            bool stochastic_rounding) {
  Call call("quantize_fp8_per_tensor", input);
  refuse(call, stochastic_rounding, "stochastic_rounding");
  const Source source(call, input, "input");
  const Tensor scale = call.empty({}, ScalarType::Float);
  find_scales(call, source, source.in_rows(leading_size(input)), false, bs, scale_ub, scale);
  return {cast_all(call, source, kFp8ByTensor, scale.const_data_ptr()), scale};
}

Tensor get_fp8_per_tensor_scale(const Tensor& input, const OptionalTensor& bs,
                                const OptionalTensor& scale_ub) {
  Call call("get_fp8_per_tensor_scale", input);
  const Source source(call, input, "input");
  const Tensor scale = call.empty({input.numel() > 0}, ScalarType::Float);
  if (input.numel() == 0) return scale;
  const Matrix slices = source.in_rows(input.dim() ? input.size(0) : 1);
  find_scales(call, source, slices, false, bs, scale_ub, scale);
  return scale;
}

Tensor quantize_fp8_per_tensor_fixed_scale(const Tensor& input, const Tensor& scale,
                                           const OptionalTensor& /*bs*/, bool stochatic_rounding) {
  Call call("quantize_fp8_per_tensor_fixed_scale", input);
  refuse(call, stochatic_rounding, "stochatic_rounding");
  const Source source(call, input, "input");
  const float* value = input.numel() || scale.numel() ? one_float(call, scale, "scale") : nullptr;
  return cast_all(call, source, kFp8ByTensor, value);
}

std::vector<Tensor> quantize_fp8_per_col(const Tensor& input, const OptionalTensor& bs,
                                         const OptionalTensor& scale_ub) {
  Call call("quantize_fp8_per_col", input);
  check_float_rows(call, input, "input");
  const Source source(call, input, "input");
  const Matrix rows = call.matrix(source.tensor);
  const Tensor scales = call.empty({rows.width}, ScalarType::Float);
  find_scales(call, source, rows, true, bs, scale_ub, scales);
  const Cast problem{.rule = kFp8ByColumn,
                     .input = rows,
                     .input_dtype = source.dtype,
                     .scales = scales.const_data_ptr()};
  return {cast(call, input.sizes(), problem), scales};
}

Tensor per_tensor_quantize_i8(const Tensor& X, double scale) {
  Call call("per_tensor_quantize_i8", X);
  return cast_all(call, Source(call, X, "X"), kInt8ByTensor, nullptr, int8_scale(call, scale));
}

std::tuple<Tensor, Tensor> per_tensor_dynamic_quantize_i8(const Tensor& X) {
  Call call("per_tensor_dynamic_quantize_i8", X);
  const Source source(call, X, "X");
  const Tensor scale = call.empty({}, ScalarType::BFloat16);
  find_scales(call, source, source.in_rows(1), false, {}, {}, scale);
  return {cast_all(call, source, kInt8ByTensor, scale.const_data_ptr()), scale};
}

Tensor silu_mul_quantize_i8(const Tensor& X1, const Tensor& X2, double scale) {
  Call call("silu_mul_quantize_i8", X1);
  const DType dtype = check_float_rows(call, X1, "X1");
  call.check_dtype(X2, "X2", {X1.scalar_type()});
  call.check(X1.sizes().equals(X2.sizes()), "X1 of shape ", ShapeOf{X1}, " and X2 of shape ",
             ShapeOf{X2}, " must agree");
  return cast(call, X1.sizes(),
              {.rule = kInt8OfSiluMul,
               .input = call.matrix(X1),
               .other = call.matrix(X2),
               .input_dtype = dtype,
               .host_scale = int8_scale(call, scale)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "quantize_fp8_per_tensor(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, "
      "bool stochastic_rounding=False) -> Tensor[]");
  m.def("get_fp8_per_tensor_scale(Tensor input, Tensor? bs=None, Tensor? scale_ub=None) -> Tensor");
  m.def(
      "quantize_fp8_per_tensor_fixed_scale(Tensor input, Tensor scale, Tensor? bs=None, "
      "bool stochatic_rounding=False) -> Tensor");
  m.def("quantize_fp8_per_col(Tensor input, Tensor? bs=None, Tensor? scale_ub=None) -> Tensor[]");
  m.def("per_tensor_quantize_i8(Tensor X, float scale) -> Tensor");
  m.def("per_tensor_dynamic_quantize_i8(Tensor X) -> (Tensor, Tensor)");
  m.def("silu_mul_quantize_i8(Tensor X1, Tensor X2, float scale) -> Tensor");
}
OPRACK_IMPL("quantize_fp8_per_tensor", quantize_fp8_per_tensor)
OPRACK_IMPL("get_fp8_per_tensor_scale", get_fp8_per_tensor_scale)
OPRACK_IMPL("quantize_fp8_per_tensor_fixed_scale", quantize_fp8_per_tensor_fixed_scale)
OPRACK_IMPL("quantize_fp8_per_col", quantize_fp8_per_col)
OPRACK_IMPL("per_tensor_quantize_i8", per_tensor_quantize_i8)
OPRACK_IMPL("per_tensor_dynamic_quantize_i8", per_tensor_dynamic_quantize_i8)
OPRACK_IMPL("silu_mul_quantize_i8", silu_mul_quantize_i8)

}  // namespace oprack
