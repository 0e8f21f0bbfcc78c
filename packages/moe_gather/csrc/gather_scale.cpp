#include "gather_scale.h"

#include <numeric>

#include "oprack/call.h"
#include "oprack/floats.h"
#include "oprack/parallel.h"

namespace oprack {
namespace {

template <typename T>
void gather_scale_cpu(const GatherScale& p, T* out) {
  const int64_t width = p.x.width;
  parallel_each(p.routing.valid_pairs(), width, [&](int64_t pair) {
    int64_t token, expert;
    if (!p.routing.read(pair, token, expert)) return;
    const float score = load_float(p.scores.data, p.scores.offset(token, expert), p.scores.dtype);
    const T* x = p.x.row<T>(token);
    T* row = out + pair * width;
    for (int64_t i = 0; i < width; ++i) row[i] = static_cast<float>(x[i]) * score;
  });
}

template <typename T>
void gather_scale_backward_cpu(const GatherScale& p, const GatherGradients& grad) {
  const Routing& routing = p.routing;
  const int64_t pairs = routing.valid_pairs(), width = p.x.width;
  // A counting sort by token; `starts` is shifted by one place as `order` is filled.
  std::vector<int64_t> starts(routing.tokens + 2), order(pairs);
  for (int64_t pair = 0, token, expert; pair < pairs; ++pair) {
    if (!routing.read(pair, token, expert)) return;
    ++starts[token + 2];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t pair = 0; pair < pairs; ++pair)
    order[starts[routing.token_indices[pair] + 1]++] = pair;

  parallel_ranges(routing.tokens, width + routing.experts, [&](int64_t begin, int64_t end) {
    std::vector<float> x_sums, score_sums;
    for (int64_t token = begin; token < end; ++token) {
      x_sums.assign(width, 0);
      score_sums.assign(routing.experts, 0);
      const T* x = p.x.row<T>(token);
      for (int64_t slot = starts[token]; slot < starts[token + 1]; ++slot) {
        const int64_t expert = routing.expert_indices[order[slot]];
        const float score =
            load_float(p.scores.data, p.scores.offset(token, expert), p.scores.dtype);
        const T* g = grad.out.row<T>(order[slot]);
        float dot = 0;
        for (int64_t i = 0; i < width; ++i) {
          x_sums[i] += static_cast<float>(g[i]) * score;
          dot += static_cast<float>(g[i]) * static_cast<float>(x[i]);
        }
        score_sums[expert] += dot;
      }
      std::ranges::copy(x_sums, static_cast<T*>(grad.x) + token * width);
      for (int64_t e = 0; e < routing.experts; ++e) {
        store_float(grad.scores, token * routing.experts + e, p.scores.dtype, score_sums[e]);
      }
    }
  });
}

GatherScale checked_problem(Call& call, const Tensor& x, const Tensor& token_indices,
                            const Tensor& expert_indices, const Tensor& scores,
                            const std::optional<Tensor>& valid_token_count) {
  call.check_rank(x, "x", 2);
  call.check_rank(token_indices, "token_indices", 1);
  call.check_rank(expert_indices, "expert_indices", 1);
  call.check_rank(scores, "scores", 2);
  call.check(expert_indices.numel() == token_indices.numel(), "expert_indices has shape ",
             ShapeOf{expert_indices}, ", but token_indices ", ShapeOf{token_indices});
  call.check(scores.size(0) == x.size(0), "scores must have a row for each of the ", x.size(0),
             " tokens, but has shape ", ShapeOf{scores});
  if (valid_token_count) {
    call.check(valid_token_count->numel() == 1,
               "valid_token_count must have one element, but has shape ",
               ShapeOf{*valid_token_count});
  }
  return {
      .x = call.matrix(x),
      .dtype = call.check_float(x, "x"),
      .scores = {scores.const_data_ptr(), scores.stride(0), scores.stride(1),
                 call.check_float(scores, "scores")},
      .routing = {.token_indices = call.indices(token_indices, "token_indices"),
                  .expert_indices = call.indices(expert_indices, "expert_indices"),
                  .valid_count = valid_token_count
                                     ? call.indices(*valid_token_count, "valid_token_count")
                                     : IndexView{},
                  .pairs = token_indices.numel(),
                  .tokens = x.size(0),
                  .experts = scores.size(1),
                  .bad_token = call.errors("token_indices[{0}] is {1}, outside [0, {2})"),
                  .bad_expert = call.errors("expert_indices[{0}] is {1}, outside [0, {2})"),
                  .bad_count = call.errors("valid_token_count is {0}, but must not be negative")}};
}

Tensor gather_scale(const Tensor& x, const Tensor& token_indices, const Tensor& expert_indices,
                    const Tensor& scores, const std::optional<Tensor>& valid_token_count) {
  Call call("gather_scale_dense_tokens", x);
  const GatherScale p =
      checked_problem(call, x, token_indices, expert_indices, scores, valid_token_count);
  const Tensor out = call.empty({p.routing.pairs, p.x.width}, x.scalar_type());
  void* data = out.mutable_data_ptr();
  call.run(
      [&] {
        dispatch_float(p.dtype, [&]<typename T>() { gather_scale_cpu(p, static_cast<T*>(data)); });
      },
      [&](const auto& gpu) { launch_gather_scale(gpu, p, data); });
  return out;
}

std::tuple<Tensor, Tensor> gather_scale_backward(const Tensor& grad_out, const Tensor& x,
                                                 const Tensor& token_indices,
                                                 const Tensor& expert_indices, const Tensor& scores,
                                                 const std::optional<Tensor>& valid_token_count) {
  Call call("gather_scale_dense_tokens (backward)", x);
  const GatherScale p =
      checked_problem(call, x, token_indices, expert_indices, scores, valid_token_count);
  call.check_dtype(grad_out, "grad_out", {x.scalar_type()});
  call.check(grad_out.sizes().equals({p.routing.pairs, p.x.width}), "grad_out has shape ",
             ShapeOf{grad_out}, ", unlike the output");
  const Tensor grad_x = call.empty(x.sizes(), x.scalar_type());
  const Tensor grad_scores = call.empty(scores.sizes(), scores.scalar_type());
  const GatherGradients grad{call.matrix(grad_out), grad_x.mutable_data_ptr(),
                             grad_scores.mutable_data_ptr()};
  call.run(
      [&] {
        dispatch_float(p.dtype, [&]<typename T>() { gather_scale_backward_cpu<T>(p, grad); });
      },
      [&](const auto& gpu) { launch_gather_scale_backward(gpu, p, grad); });
  return {grad_x, grad_scores};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "gather_scale_dense_tokens(Tensor x, Tensor token_indices, Tensor expert_indices, "
      "Tensor scores, Tensor? valid_token_count=None) -> Tensor");
  m.def(
      "_gather_scale_backward(Tensor grad_out, Tensor x, Tensor token_indices, "
      "Tensor expert_indices, Tensor scores, Tensor? valid_token_count) -> (Tensor, Tensor)");
}
OPRACK_IMPL("gather_scale_dense_tokens", gather_scale)
OPRACK_IMPL("_gather_scale_backward", gather_scale_backward)

}  // namespace oprack
