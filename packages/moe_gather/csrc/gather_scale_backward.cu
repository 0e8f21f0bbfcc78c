// Pairs are sorted by token, and each token then sums over its own pairs in their given order.
#include "gather_scale.h"
#include "oprack/floats.h"
#include "oprack/sort.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;
using TokenPairs = Pairs<uint32_t, uint32_t>;

// Skipped pairs get the key `tokens`, which sorts last.
__global__ void key_pairs_kernel(Routing routing, TokenPairs pairs) {
  enter_kernel();
  const int64_t pair = global_thread();
  if (pair >= routing.pairs.all) return;
  int64_t token, expert;
  const bool counts = pair < routing.pairs.get() && routing.read(pair, token, expert);
  pairs.keys[pair] = counts ? token : routing.tokens;
  pairs.values[pair] = pair;
}

// starts[t] is the number of sorted keys below t, for t up to and including `tokens`.
__global__ void token_starts_kernel(const uint32_t* keys, int64_t pairs, int64_t tokens,
                                    uint32_t* starts) {
  enter_kernel();
  const int64_t token = global_thread();
  if (token > tokens) return;
  int64_t low = 0, high = pairs;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    keys[middle] < token ? low = middle + 1 : high = middle;
  }
  starts[token] = low;
}

// `lanes` threads own one piece of a token. They read each pair's gradient once, for both the
// gradient of x and that piece's share of the gradient of the score.
template <typename T, int kWidth>
__global__ void token_gradient_kernel(GatherScale p, GatherGradients grad, GatherPlan plan,
                                      const uint32_t* starts, const uint32_t* order, float* dots) {
  using Values = Vector<T, kWidth>;
  enter_kernel();
  const int64_t job = global_thread() >> (__ffs(plan.lanes) - 1);
  const int64_t token = job / plan.pieces_per_row, piece = job % plan.pieces_per_row;
  if (token >= p.routing.tokens) return;
  const int lane = threadIdx.x & (plan.lanes - 1);
  const int step = plan.lanes * kWidth;
  const int64_t first = piece * step * kGatherVectors + lane * kWidth;
  const auto load_piece = [&](const T* row, Values(&values)[kGatherVectors]) {
#pragma unroll
    for (int v = 0; v < kGatherVectors; ++v) {
      if (first + v * step < p.x.width) values[v] = Values::load(row + first + v * step);
    }
  };

  Values x[kGatherVectors];
  load_piece(p.x.row<T>(token), x);
  float sums[kGatherVectors][kWidth] = {};
  for (int64_t slot = starts[token], end = starts[token + 1]; slot < end; ++slot) {
    const int64_t pair = order[slot];
    Values g[kGatherVectors];
    load_piece(grad.out.row<T>(pair), g);
    const int64_t at = p.scores.offset(token, p.routing.expert_indices[pair]);
    const float score = load_float(p.scores.data, at, p.scores.dtype);
    float dot = 0;
#pragma unroll
    for (int v = 0; v < kGatherVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[v][i] += static_cast<float>(g[v][i]) * score;
        dot += static_cast<float>(g[v][i]) * static_cast<float>(x[v][i]);
      }
    }
    dot = sum_lanes(dot, plan.lanes);
    if (lane == 0) dots[slot * plan.pieces_per_row + piece] = dot;
  }
#pragma unroll
  for (int v = 0; v < kGatherVectors; ++v) {
    if (first + v * step >= p.x.width) break;
    Values result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result[i] = sums[v][i];
    result.store(static_cast<T*>(grad.x) + token * p.x.width + first + v * step);
  }
}

// One thread per score.
__global__ void score_gradient_kernel(GatherScale p, void* grad_scores, int64_t pieces,
                                      const uint32_t* starts, const uint32_t* order,
                                      const float* dots) {
  enter_kernel();
  const int64_t element = global_thread();
  const int64_t token = element / p.routing.experts, expert = element % p.routing.experts;
  if (token >= p.routing.tokens) return;
  float sum = 0;
  for (int64_t slot = starts[token], end = starts[token + 1]; slot < end; ++slot) {
    if (p.routing.expert_indices[order[slot]] != expert) continue;
    for (int64_t piece = 0; piece < pieces; ++piece) sum += dots[slot * pieces + piece];
  }
  store_float(grad_scores, element, p.scores.dtype, sum);
}

}  // namespace

void launch_gather_scale_backward(const Gpu& gpu, const GatherScale& p,
                                  const GatherGradients& grad) {
  const int64_t pairs = p.routing.pairs.all, tokens = p.routing.tokens;
  if (std::max(pairs, tokens) >= UINT32_MAX) {
    throw std::runtime_error("the gradient takes fewer than 2^32 - 1 tokens and pairs");
  }
  TokenPairs sorted = TokenPairs::allocate(gpu, pairs);
  launch(gpu, key_pairs_kernel, ceil_div(pairs, kThreads), kThreads, p.routing, sorted);
  sorted = sort_pairs(gpu, sorted, pairs, tokens);
  uint32_t* starts = gpu.allocate<uint32_t>(tokens + 1);
  launch(gpu, token_starts_kernel, ceil_div(tokens + 1, kThreads), kThreads, sorted.keys, pairs,
         tokens, starts);
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(p.x.vectorizable<T>() && grad.out.vectorizable<T>(), [&]<int kWidth>() {
      const GatherPlan plan = plan_gather(pairs, tokens, p.x.width / kWidth);
      float* dots = gpu.allocate<float>(pairs * plan.pieces_per_row);
      launch(gpu, token_gradient_kernel<T, kWidth>,
             ceil_div(tokens * plan.pieces_per_row * plan.lanes, kThreads), kThreads, p, grad, plan,
             starts, sorted.values, dots);
      launch(gpu, score_gradient_kernel, ceil_div(tokens * p.routing.experts, kThreads), kThreads,
             p, grad.scores, plan.pieces_per_row, starts, sorted.values, dots);
    });
  });
}

}  // namespace oprack
