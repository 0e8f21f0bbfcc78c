#include "gather_scale.h"

#include <numeric>

#include "arguments.h"
#include "oprack/floats.h"
#include "oprack/parallel.h"

namespace oprack {
namespace {

template <typename T>
void gather_scale_cpu(const GatherScale& p, T* out) {
  const int64_t width = p.x.width;
  parallel_each(p.routing.pairs.get(), width, [&](int64_t pair) {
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
  const int64_t pairs = routing.pairs.get(), width = p.x.width;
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

Tensor gather_scale(const Tensor& x, const Tensor& token_indices, const Tensor& expert_indices,
                    const Tensor& scores, const std::optional<Tensor>& valid_token_count) {
  Call call("gather_scale_dense_tokens", x);
  const GatherScale p =
      checked_gather(call, x, token_indices, expert_indices, scores, valid_token_count);
  const Tensor out = call.empty({p.routing.pairs.all, p.x.width}, x.scalar_type());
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
      checked_gather(call, x, token_indices, expert_indices, scores, valid_token_count);
  call.check_dtype(grad_out, "grad_out", {x.scalar_type()});
  call.check(grad_out.sizes().equals({p.routing.pairs.all, p.x.width}), "grad_out has shape ",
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
