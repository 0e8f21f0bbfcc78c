// An experts layer: sort the pairs, run the two projections on them, and sum each token's.
#include "ops/experts.h"

#include "experts/order.h"
#include "ops/checks.h"
#include "ops/layer_inputs.h"
#include "ops/product.h"
#include "pairs/ops/sort.h"

namespace oprack {
namespace {

struct ProjectionArguments {
  Tensor weight;
  OptionalTensor bias, scale, zero, order;
};

struct Names {
  const char *weight, *bias, *scale, *zero, *order;
};
constexpr Names kGateUp{"gate_up_proj", "gate_up_bias", "gate_up_scale", "gate_up_zero",
                        "gate_up_order"};
constexpr Names kDown{"down_proj", "down_bias", "down_scale", "down_zero", "down_order"};

// Those that are not given are 0.
struct Blocks {
  int64_t rows, columns, group_size;
};

// The weights of one projection, [experts, n, k], checked.
class Projection {
 public:
  Projection(Call& call, const Names& names, const ProjectionArguments& given, const Blocks& blocks,
             int64_t k)
      : call_(call), names_(names), given_(given), blocks_(blocks) {
    const Tensor& w = given.weight;
    const int64_t experts = w.size(0), n = w.size(1);
    call.check_dtype(w, names.weight,
                     {ScalarType::BFloat16, ScalarType::Half, ScalarType::Float,
                      ScalarType::Float8_e4m3fn, ScalarType::Char});
    const bool floats = w.element_size() > 1, integers = w.scalar_type() == ScalarType::Char;
    policies = floats        ? kBf16
               : integers    ? (given.zero ? kBf16Int4 : kInt8)
               : blocks.rows ? kFp8Blocks
                             : kFp8;
    const auto only_if = [&](bool allowed, bool present, const char* name) {
      call.check(allowed || !present, name, " does not go with this ", names.weight, " of ",
                 NameOf{w.scalar_type()});
    };
    call.check(floats || given.scale, names.weight, " is ", NameOf{w.scalar_type()}, ", and needs ",
               names.scale);
    only_if(!floats, given.scale.has_value(), names.scale);
    only_if(policies.upconverts(), given.zero.has_value(), names.zero);
    only_if(policies.upconverts(), given.order.has_value(), names.order);
    only_if(policies.upconverts(), blocks.group_size != 0, "group_size");
    only_if(policies.scales_blocks(), blocks.rows != 0, "block_size");

    if (policies.upconverts()) {
      const auto size = blocks.group_size ? std::optional(blocks.group_size) : std::nullopt;
      int4_.emplace(call, Int4Weights::Names{names.weight, names.scale, names.zero}, w,
                    *given.scale, *given.zero, k, size, 3);
    } else {
      check_shape(call, w, names.weight, {experts, n, k});
    }
    if (floats) given_.weight = call.converted(w, ScalarType::BFloat16);
    if (given.bias) check_shape(call, *given.bias, names.bias, {experts, n});
    if (given.order) check_shape(call, *given.order, names.order, {experts, k});
  }

  // `input` has a row for each pair, or else one for each token, which are then gathered.
  Product product(const Tensor& input, bool gathers, const ExpertOrder& order, int64_t pairs) {
    Tensor x = input;
    if (policies.operands.x == Element::kBf16) {
      x = as_bf16(call_, input);
      if (given_.order) {
        x = reordered(call_, x, *given_.order, names_.order,
                      {pairs, order.plan.row_experts, gathers ? order.tokens : nullptr});
        gathers = false;
      }
    } else if (!quantized_) {
      quantized(input.sizes()).fill(call_, input);
    }
    Product product = int4_ ? Product(call_, policies, x, *int4_)
                            : Product(call_, policies, quantized_ ? *quantized_->codes : x,
                                      "the input", given_.weight, names_.weight);
    Gemm& g = product.gemm;
    if (quantized_) quantized_->describe(g);
    if (policies.scales_blocks()) {
      g.w_blocks =
          product.stacked_block_scales(*given_.scale, names_.scale, blocks_.rows, blocks_.columns);
    } else if (quantized_) {
      g.w_scale = product.channel_scales(*given_.scale, names_.scale);
    }
    product.set_bias(given_.bias, names_.bias);
    product.of_experts = true;
    g.m = pairs;
    g.x_rows = gathers ? order.tokens : nullptr;
    g.groups.sizes = {order.sizes};
    g.groups.zeroes_rest = false;
    return product;
  }

  // Makes room for the input's codes. If that is done before `product`, the caller fills it.
  QuantizedInput& quantized(Sizes sizes) {
    return quantized_.emplace(call_, policies, sizes, blocks_.columns);
  }

  GemmPolicies policies;

 private:
  Call& call_;
  const Names& names_;
  ProjectionArguments given_;
  const Blocks blocks_;
  std::optional<Int4Weights> int4_;
  std::optional<QuantizedInput> quantized_;
};

Sizes leading(const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 1); }

void check_routing(const Call& call, const Tensor& x, const Tensor& ids, const Tensor& weights) {
  check_float_rows(call, x, "x");
  call.check(ids.dim() == x.dim() && leading(ids).equals(leading(x)), "x has shape ", ShapeOf{x},
             ", which does not fit top_k_ids of shape ", ShapeOf{ids});
  call.check(weights.sizes().equals(ids.sizes()), "top_k_weights has shape ", ShapeOf{weights},
             ", but top_k_ids ", ShapeOf{ids});
  check_size(call, ids.numel(), "the number of pairs");
}

// Rows that start on 16-byte boundaries.
Tensor empty_hidden(Call& call, int64_t rows, int64_t width) {
  Tensor padded = call.empty({rows, round_up(width, 8)}, ScalarType::BFloat16);
  return width % 8 == 0 ? padded : torch::stable::narrow(padded, 1, 0, width);
}

// Returns the output, the first projection's results if `keep` and else no rows, and the order.
std::tuple<Tensor, Tensor, Tensor> fused_experts(
    const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
    const Tensor& down, const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
    const OptionalTensor& gate_up_scale, const OptionalTensor& down_scale,
    const OptionalTensor& gate_up_zero, const OptionalTensor& down_zero,
    const OptionalTensor& gate_up_order, const OptionalTensor& down_order, int64_t block_n,
    int64_t block_k, int64_t group_size, bool gated, int64_t function, double gate_limit,
    double up_limit, double alpha, double up_offset, bool keep) {
  Call call("fused_experts", x);
  check_routing(call, x, ids, weights);
  call.check_rank(gate_up, kGateUp.weight, 3);
  call.check_rank(down, kDown.weight, 3);
  const int64_t experts = gate_up.size(0), n = gate_up.size(1), width = x.sizes().back();
  const int64_t pairs = ids.numel(), top_k = ids.sizes().back(), inner = n >> gated;
  call.check(down.size(0) == experts && down.size(1) == width && inner << gated == n, "x of shape ",
             ShapeOf{x}, ", gate_up_proj of shape ", ShapeOf{gate_up}, " and down_proj of shape ",
             ShapeOf{down}, " do not fit");
  call.check(std::min({block_n, block_k, group_size}) >= 0 && (block_n > 0) == (block_k > 0),
             "block_size and group_size must be positive");
  check_size(call, experts, "E");
  const Activation activation =
      checked_activation(call, function, gated, gate_limit, up_limit, alpha, up_offset);
  const Blocks blocks{block_n, block_k, group_size};
  Projection first(call, kGateUp,
                   {gate_up, gate_up_bias, gate_up_scale, gate_up_zero, gate_up_order}, blocks,
                   width);
  Projection second(call, kDown, {down, down_bias, down_scale, down_zero, down_order}, blocks,
                    inner);

  const Tensor plan = call.empty({ExpertOrder::size(pairs, experts)}, ScalarType::Int);
  const ExpertOrder order(plan.mutable_data_ptr<int32_t>(), pairs, experts, top_k);
  const Slots slots = slots_of(call, order.plan.rows, pairs, top_k, weights);
  const Tensor kept = call.empty({keep ? pairs : 0, n}, ScalarType::BFloat16);
  const Tensor routed = call.empty({pairs, width}, ScalarType::BFloat16);
  const Tensor out = call.empty(x.sizes(), ScalarType::BFloat16);
  sort_by_key(call,
              {.values = call.indices(ids, "top_k_ids"),
               .pairs = {.all = pairs},
               .limit = experts,
               .skips_high = true,
               .bad = call.errors("element {0} of top_k_ids is negative: {1}")},
              order);

  Product up = first.product(x, true, order, pairs);
  up.gemm.out = keep ? kept.mutable_data_ptr() : nullptr;
  up.gemm.groups.zeroes_rest = keep;
  up.gemm.groups.settled = first.policies.operands.x != Element::kBf16 && x.numel() > 0;
  Activated& activated = up.gemm.activated = {activation};
  OptionalTensor hidden;
  if (second.policies.scales_blocks() && inner % 16 == 0 && inner >= 128 &&
      up.can_quantize_activation()) {
    const QuantizedInput& room = second.quantized({pairs, inner});
    hidden = room.codes;
    activated.block_scales = room.scales;
  } else {
    hidden = empty_hidden(call, pairs, inner);
  }
  activated.values = hidden->mutable_data_ptr();
  activated.stride = hidden->stride(0);
  up.write();

  Product back = second.product(*hidden, false, order, pairs);
  back.gemm.out = routed.mutable_data_ptr();
  back.gemm.groups.settled = inner > 0;
  back.write();

  TokenRows sums = move_of(slots, leading_size(x), out);
  sums.routed = call.matrix(routed);
  call.run([&] { collect_cpu(sums); }, [&](const auto& gpu) { launch_collect(gpu, sums); });
  return {out, kept, plan};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_fused_experts(Tensor x, Tensor top_k_ids, Tensor top_k_weights, Tensor gate_up_proj, "
      "Tensor down_proj, Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_scale, "
      "Tensor? down_scale, Tensor? gate_up_zero, Tensor? down_zero, Tensor? gate_up_order, "
      "Tensor? down_order, int block_n, int block_k, int group_size, bool gated, int function, "
      "float gate_limit, float up_limit, float alpha, float up_offset, bool keep) -> "
      "(Tensor, Tensor, Tensor)");
}
OPRACK_IMPL("_fused_experts", fused_experts)

}  // namespace oprack
