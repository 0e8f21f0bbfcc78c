#include "quantize_rows.h"

#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>

#include <cmath>

#include "oprack/call.h"
#include "oprack/dispatch.h"
#include "oprack/parallel.h"

namespace oprack {
namespace {

template <typename T, typename Fp8>
void quantize_row_cpu(const QuantizeRows& p, int64_t row) {
  const T* input = p.input.row<T>(row);
  const int64_t width = p.input.width;
  uint8_t* output = p.output + row * width;
  float amax = 0;
  for (int64_t i = 0; i < width; ++i) {
    amax = std::max(amax, std::abs(static_cast<float>(input[i])));  // This order ignores NaN.
  }
  const float scale = p.scales[row] = p.scale_for(amax);
  const float most = p.fp8_max();
  for (int64_t i = 0; i < width; ++i) {
    output[i] = Fp8(std::clamp(static_cast<float>(input[i]) / scale, -most, most)).x;
  }
}

void quantize_rows_cpu(const QuantizeRows& p) {
  dispatch_float(p.input_dtype, [&]<typename T>() {
    const auto quantize_row = p.output_dtype == DType::kE4M3
                                  ? quantize_row_cpu<T, torch::headeronly::Float8_e4m3fn>
                                  : quantize_row_cpu<T, torch::headeronly::Float8_e5m2>;
    parallel_each(p.input.rows, p.input.width, [&](int64_t row) { quantize_row(p, row); });
  });
}

std::vector<Tensor> quantize_fp8_per_row(const Tensor& input, const std::optional<Tensor>& /*bs*/,
                                         const std::optional<Tensor>& scale_ub,
                                         std::optional<ScalarType> output_dtype,
                                         bool stochastic_rounding) {
  Call call("quantize_fp8_per_row", input);
  const DType input_dtype = call.check_float(input, "input");
  call.check(input.dim() >= 1, "input must have at least one dimension");
  const ScalarType fp8 = output_dtype.value_or(ScalarType::Float8_e4m3fn);
  call.check(fp8 == ScalarType::Float8_e4m3fn || fp8 == ScalarType::Float8_e5m2,
             "output_dtype must be float8_e4m3fn or float8_e5m2, but is ", NameOf{fp8});
  call.check(!stochastic_rounding, "stochastic_rounding=True is not supported");
  std::optional<Tensor> limit;
  if (scale_ub) {
    call.check_float(*scale_ub, "scale_ub");
    call.check_one_element(*scale_ub, "scale_ub");
    limit = call.converted(*scale_ub, ScalarType::Float);
  }

  const Matrix source = call.matrix(input);
  const Tensor output = call.empty(input.sizes(), fp8);
  const Tensor scales = call.empty({source.rows}, ScalarType::Float);
  const QuantizeRows problem{.input = source,
                             .amax_limit = limit ? limit->const_data_ptr<float>() : nullptr,
                             .output = static_cast<uint8_t*>(output.mutable_data_ptr()),
                             .scales = scales.mutable_data_ptr<float>(),
                             .input_dtype = input_dtype,
                             .output_dtype = to_dtype(fp8)};
  call.run([&] { quantize_rows_cpu(problem); },
           [&](const auto& gpu) { launch_quantize_rows(gpu, problem); });
  return {output, scales};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "quantize_fp8_per_row(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, "
      "ScalarType? output_dtype=None, bool stochastic_rounding=False) -> Tensor[]");
}
OPRACK_IMPL("quantize_fp8_per_row", quantize_fp8_per_row)

}  // namespace oprack
