#include "ops/arguments.h"
#include "pairs/ops/sort.h"
#include "pairs/sort_plan.h"
#include "routing/top_k_cpu.h"

namespace oprack {
namespace {

std::tuple<Tensor, Tensor, Tensor> index_shuffling(const Tensor& scores,
                                                   std::optional<int64_t> start,
                                                   std::optional<int64_t> end,
                                                   const OptionalTensor& valid_token_count,
                                                   int64_t top_k) {
  Call call("index_shuffling", scores);
  call.check_rank(scores, "routing_scores", 2);
  const int64_t tokens = scores.size(0), experts = scores.size(1);
  call.check(1 <= top_k && top_k <= experts, "top_k is ", top_k, ", but there are ", experts,
             " experts to pick from");
  const int64_t pairs = tokens * top_k;
  check_routable(call, pairs, experts);
  TopK p{.scores = {scores.const_data_ptr(), scores.stride(0), scores.stride(1),
                    call.check_float(scores, "routing_scores")},
         .tokens = checked_valid_count(call, valid_token_count, tokens),
         .experts = static_cast<int>(experts),
         .k = static_cast<int>(top_k),
         .chosen = checked_experts(call, start, end, experts, "expert_index_")};
  const Tensor counts = call.empty({experts + 2}, ScalarType::Int);
  const Tensor expert_indices = call.empty({pairs}, ScalarType::Int);
  const Tensor token_indices = call.empty({pairs}, ScalarType::Int);
  const ShuffledOrder order{.counts = counts.mutable_data_ptr<int32_t>(),
                            .expert_indices = expert_indices.mutable_data_ptr<int32_t>(),
                            .token_indices = token_indices.mutable_data_ptr<int32_t>(),
                            .tokens = static_cast<uint32_t>(tokens),
                            .top_k = static_cast<uint32_t>(top_k),
                            .experts = static_cast<uint32_t>(experts),
                            .first_expert = static_cast<uint32_t>(p.chosen.begin)};
  if (call.on_gpu() && plan_one_launch(tokens, pairs, experts)) {
    call.run([] {}, [&](const auto& gpu) { launch_shuffle_few_pairs(gpu, p, order); });
  } else {
    p.picks = call.scratch<int32_t>(pairs);
    call.run([&] { dispatch_float(p.scores.dtype, [&]<typename T>() { top_k_cpu<T>(p); }); },
             [&](const auto& gpu) { launch_top_k(gpu, p); });
    sort_by_key(
        call, {.values = {p.picks}, .pairs = {.all = pairs}, .limit = experts, .skips_high = true},
        order);
  }
  return {counts, expert_indices, token_indices};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "index_shuffling(Tensor routing_scores, int? expert_index_start=None, "
      "int? expert_index_end=None, Tensor? valid_token_count=None, int top_k=1) -> "
      "(Tensor, Tensor, Tensor)");
}
OPRACK_IMPL("index_shuffling", index_shuffling)

}  // namespace oprack
