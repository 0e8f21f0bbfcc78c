#include "ops/quantize_tiles.h"
#include "oprack/ops/fp8.h"
#include "ops/checks.h"
#include "quantize/tiles_cpu.h"

namespace oprack {
namespace {

void run(Call& call, const QuantizeTiles& p) {
  call.run([&] { quantize_tiles_cpu(p); }, [&](const auto& gpu) { launch_quantize_tiles(gpu, p); });
}

std::vector<Tensor> quantize_fp8_per_row(const Tensor& input, const OptionalTensor& /*bs*/,
                                         const OptionalTensor& scale_ub,
                                         std::optional<ScalarType> output_dtype,
                                         bool stochastic_rounding) {
  Call call("quantize_fp8_per_row", input);
  check_float_rows(call, input, "input");
  const ScalarType fp8 = output_dtype.value_or(ScalarType::Float8_e4m3fn);
  call.check(fp8 == ScalarType::Float8_e4m3fn || fp8 == ScalarType::Float8_e5m2,
             "output_dtype must be float8_e4m3fn or float8_e5m2, but is ", NameOf{fp8});
  refuse(call, stochastic_rounding, "stochastic_rounding");
  const Tensor codes = call.empty(input.sizes(), fp8);
  const Tensor scales = call.empty({leading_size(input)}, ScalarType::Float);
  quantize_rows(call, input, scale_ub, codes, scales.mutable_data_ptr<float>());
  return {codes, scales};
}

std::tuple<Tensor, Tensor> quantized_blocks(Call& call, const Tensor& x, int64_t rows,
                                            int64_t width, const OptionalTensor& scale_ub,
                                            bool k_major) {
  check_float_rows(call, x, "x");
  rows = clamp(leading_size(x), 1, rows);
  width = clamp(x.sizes().back(), 1, width);
  const int64_t down = ceil_div(leading_size(x), rows), across = ceil_div(x.sizes().back(), width);
  const Tensor output = call.empty(x.sizes(), ScalarType::Float8_e4m3fn);
  const Tensor scales =
      call.empty({k_major ? down : across, k_major ? across : down}, ScalarType::Float);
  quantize_blocks(call, x, rows, width, scale_ub, k_major, output,
                  scales.mutable_data_ptr<float>());
  return {output, scales};
}

std::tuple<Tensor, Tensor> quantize_fp8_block(const Tensor& x, int64_t block_m, int64_t block_k,
                                              const OptionalTensor& scale_ub, bool k_major) {
  Call call("quantize_fp8_block", x);
  check_positive(call, block_m, "block_m");
  check_positive(call, block_k, "block_k");
  return quantized_blocks(call, x, block_m, block_k, scale_ub, k_major);
}

std::tuple<Tensor, Tensor> quantize_fp8_group(const Tensor& x, int64_t group_size,
                                              const OptionalTensor& scale_ub,
                                              const OptionalTensor& m_sizes, bool k_major) {
  Call call("quantize_fp8_group", x);
  check_positive(call, group_size, "group_size");
  call.check(!m_sizes, "m_sizes is not supported");
  return quantized_blocks(call, x, 1, group_size, scale_ub, k_major);
}

}  // namespace

void quantize_rows(Call& call, const Tensor& input, const OptionalTensor& scale_ub,
                   const Tensor& codes, float* scales) {
  const Matrix source = call.matrix(input);
  run(call, {.tiling = codes.scalar_type() == ScalarType::Char ? Tiling::kInt8Rows : Tiling::kRows,
             .input = source,
             .input_dtype = to_dtype(input.scalar_type()),
             .format = to_dtype(codes.scalar_type()),
             .limit = amax_limit(call, scale_ub),
             .output = static_cast<uint8_t*>(codes.mutable_data_ptr()),
             .scales = scales,
             .tile_rows = 1,
             .tile_width = source.width,
             .tiles_down = source.rows,
             .tiles_across = 1});
}

void quantize_blocks(Call& call, const Tensor& x, int64_t rows, int64_t width,
                     const OptionalTensor& scale_ub, bool k_major, const Tensor& codes,
                     float* scales) {
  const Matrix source = call.matrix(x);
  const int64_t down = ceil_div(source.rows, rows), across = ceil_div(source.width, width);
  run(call, {.tiling = Tiling::kBlocks,
             .input = source,
             .input_dtype = to_dtype(x.scalar_type()),
             .format = DType::kE4M3,
             .limit = amax_limit(call, scale_ub),
             .output = static_cast<uint8_t*>(codes.mutable_data_ptr()),
             .scales = scales,
             .tile_rows = rows,
             .tile_width = width,
             .tiles_down = down,
             .tiles_across = across,
             .scale_stride_down = k_major ? across : 1,
             .scale_stride_across = k_major ? 1 : down});
}

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "quantize_fp8_per_row(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, "
      "ScalarType? output_dtype=None, bool stochastic_rounding=False) -> Tensor[]");
  m.def(
      "quantize_fp8_block(Tensor x, int block_m=256, int block_k=256, Tensor? scale_ub=None, "
      "bool k_major=True) -> (Tensor, Tensor)");
  m.def(
      "quantize_fp8_group(Tensor x, int group_size=128, Tensor? scale_ub=None, "
      "Tensor? m_sizes=None, bool k_major=True) -> (Tensor, Tensor)");
}
OPRACK_IMPL("quantize_fp8_per_row", quantize_fp8_per_row)
OPRACK_IMPL("quantize_fp8_block", quantize_fp8_block)
OPRACK_IMPL("quantize_fp8_group", quantize_fp8_group)

}  // namespace oprack
