#include "ops/arguments.h"

#include "oprack/ops/fp8.h"

namespace oprack {

ValidCount checked_valid_count(Call& call, const OptionalTensor& valid_token_count, int64_t all) {
  if (!valid_token_count) return {.all = all};
  call.check_one_element(*valid_token_count, "valid_token_count");
  return {call.indices(*valid_token_count, "valid_token_count"), all,
          call.errors("valid_token_count is {0}, but must not be negative")};
}

GatherScale checked_gather(Call& call, const Tensor& x, const Tensor& token_indices,
                           const Tensor& expert_indices, const Tensor& scores,
                           const OptionalTensor& valid_token_count) {
  call.check_rank(x, "x", 2);
  call.check_rank(token_indices, "token_indices", 1);
  call.check_rank(expert_indices, "expert_indices", 1);
  call.check_rank(scores, "scores", 2);
  call.check(expert_indices.numel() == token_indices.numel(), "expert_indices has shape ",
             ShapeOf{expert_indices}, ", but token_indices ", ShapeOf{token_indices});
  call.check(scores.size(0) == x.size(0), "scores must have a row for each of the ", x.size(0),
             " tokens, but has shape ", ShapeOf{scores});
  return {.x = call.matrix(x),
          .dtype = call.check_float(x, "x"),
          .scores = {scores.const_data_ptr(), scores.stride(0), scores.stride(1),
                     call.check_float(scores, "scores")},
          .routing = {.token_indices = call.indices(token_indices, "token_indices"),
                      .expert_indices = call.indices(expert_indices, "expert_indices"),
                      .pairs = checked_valid_count(call, valid_token_count, token_indices.numel()),
                      .tokens = x.size(0),
                      .experts = scores.size(1),
                      .bad_token = call.errors("token_indices[{0}] is {1}, outside [0, {2})"),
                      .bad_expert = call.errors("expert_indices[{0}] is {1}, outside [0, {2})")}};
}

Range checked_experts(const Call& call, std::optional<int64_t> start, std::optional<int64_t> end,
                      int64_t experts, const char* prefix) {
  const Range chosen{start.value_or(0), end.value_or(experts)};
  call.check(chosen.within(experts), prefix, "start and ", prefix, "end are ", chosen.begin,
             " and ", chosen.end, ", which is no range of the ", experts, " experts");
  return chosen;
}

Fp8Results allocate_fp8(Call& call, int64_t rows, int64_t width, const OptionalTensor& scale_ub) {
  const AmaxLimit limit = amax_limit(call, scale_ub);
  const Tensor values = call.empty({rows, width}, ScalarType::Float8_e4m3fn);
  const Tensor scales = call.empty({rows}, ScalarType::Float);
  return {values,
          scales,
          {static_cast<uint8_t*>(values.mutable_data_ptr()), scales.mutable_data_ptr<float>(),
           width, limit}};
}

}  // namespace oprack
