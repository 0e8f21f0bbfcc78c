#include "ops/layer_inputs.h"

#include "oprack/parallel_cpu.h"
#include "ops/checks.h"
#include "ops/quantize_tiles.h"

namespace oprack {

QuantizedInput::QuantizedInput(Call& call, GemmPolicies policies, Sizes sizes, int64_t block_k) {
  for (int64_t size : sizes.slice(0, sizes.size() - 1)) rows_ *= size;
  const int64_t k = sizes.back(), code_bytes = round_up(rows_ * k, 128);
  if (policies.scales_blocks()) depth_ = clamp(k, 1, block_k);
  const int64_t count = rows_ * (depth_ ? ceil_div(k, depth_) : 1);
  check_size(call, rows_, "M");
  check_size(call, count, "the number of scales");
  both_ = call.empty({code_bytes + 4 * count},
                     policies == kInt8 ? ScalarType::Char : ScalarType::Float8_e4m3fn);
  codes = Call::start_of(*both_, sizes);
  scales = reinterpret_cast<float*>(static_cast<char*>(both_->mutable_data_ptr()) + code_bytes);
}

void QuantizedInput::describe(Gemm& gemm) const {
  if (depth_ == 0) {
    gemm.x_scale = {scales};
  } else {
    gemm.x_blocks = {
        .data = scales, .depth = int(depth_), .row_stride = 1, .depth_stride = int(rows_)};
  }
}

void QuantizedInput::fill(Call& call, const Tensor& input) const {
  if (depth_ == 0) return quantize_rows(call, input, {}, *codes, scales);
  quantize_blocks(call, input, 1, depth_, {}, /*k_major=*/false, *codes, scales);
}

Tensor reordered(Call& call, const Tensor& x, const Tensor& order, const char* name,
                 const ExpertRows& pairs) {
  const Matrix input = call.matrix(x);
  const Tensor result = order.dim() == 2 ? call.empty({pairs.count, input.width}, x.scalar_type())
                                         : call.empty(x.sizes(), x.scalar_type());
  const ReorderColumns p{.input = input,
                         .order = call.indices(order, name),
                         .pairs = order.dim() == 2 ? pairs : ExpertRows{input.rows},
                         .experts = order.dim() == 2 ? order.size(0) : 1,
                         .output = static_cast<uint16_t*>(result.mutable_data_ptr()),
                         .bad_column = call.errors(
                             order.dim() == 2 ? "element {0} of an order is {1}, outside [0, {2})"
                                              : "weight_order[{0}] is {1}, outside [0, {2})")};
  call.run([&] { parallel_each(p.jobs(), ReorderColumns::kRows, p); },
           [&](const auto& gpu) { launch_reorder_columns(gpu, p); });
  return result;
}

}  // namespace oprack
