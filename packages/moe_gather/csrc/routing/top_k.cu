#include "routing/top_k.h"

#include "oprack/dispatch.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "pairs/few_pairs.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// The first `kHeld` scores of a token that this lane looks at.
template <typename T, int kHeld>
struct HeldScores {
  const T* row;
  T values[kHeld];

  __device__ __forceinline__ HeldScores(const TopK& p, int64_t token)
      : row(static_cast<const T*>(p.scores.data) + token * p.scores.token_stride) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      values[i] = row[min(i * kWarp + lane, p.experts - 1) * p.scores.expert_stride];
    }
  }
};

// A warp finds a token's experts. Each round finds the best standing below the last round's, so
// nothing is marked as taken, and scores that are not held are simply read again.
template <typename T, int kHeld>
__device__ __forceinline__ void pick_experts(const TopK& p, int64_t token,
                                             const HeldScores<T, kHeld>& scores, int32_t* picks) {
  const int lane = threadIdx.x % kWarp;
  const T* row = scores.row;
  if (token >= p.tokens.get()) {
    for (int place = lane; place < p.k; place += kWarp) picks[place] = p.pick(0);
    return;
  }
  uint64_t held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int expert = i * kWarp + lane;
    held[i] = expert < p.experts ? standing(static_cast<float>(scores.values[i]), expert) : 0;
  }

  uint64_t ceiling = UINT64_MAX;
  for (int place = 0; place < p.k; ++place) {
    uint64_t best = 0;
    const auto consider = [&](uint64_t each) {
      best = each <= ceiling && each > best ? each : best;
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) consider(held[i]);
#pragma unroll 4
    for (uint32_t expert = kHeld * kWarp + lane; expert < p.experts; expert += kWarp) {
      consider(standing(static_cast<float>(row[expert * p.scores.expert_stride]), expert));
    }
    const uint32_t high = __reduce_max_sync(~0u, static_cast<uint32_t>(best >> 32));
    const uint32_t low =
        __reduce_max_sync(~0u, best >> 32 == high ? static_cast<uint32_t>(best) : 0);
    best = uint64_t{high} << 32 | low;
    if (lane == 0) picks[place] = p.pick(best);
    ceiling = best - 1;
  }
}

template <typename T, int kHeld>
__global__ void top_k_kernel(const __grid_constant__ TopK p) {
  enter_kernel();
  const int64_t token = global_thread() / kWarp;
  if (token >= p.tokens.all) return;
  pick_experts(p, token, HeldScores<T, kHeld>(p, token), p.picks + token * p.k);
}

// One block picks and sorts.
template <typename T, int kHeld>
__global__ void __launch_bounds__(kFewPairsThreads)
    shuffle_few_pairs_kernel(const __grid_constant__ TopK p, ShuffledOrder order) {
  __shared__ alignas(16) int32_t picks[kFewPairs];
  const int pairs = p.tokens.all * p.k;
  if (threadIdx.x >= pairs && threadIdx.x < kFewPairs) picks[threadIdx.x] = INT32_MAX;
  enter_kernel();
  if (const int token = threadIdx.x / kWarp; token < p.tokens.all) {
    const int next = token + kFewPairsThreads / kWarp;
    const bool has_next = next < p.tokens.all;
    const HeldScores<T, kHeld> scores(p, token);
    // The next token's scores are asked for at once, if there are registers for them.
    const auto ahead = kHeld < 16 ? HeldScores<T, kHeld>(p, has_next ? next : token) : scores;
    pick_experts(p, token, scores, picks + token * p.k);
    if (has_next) {
      pick_experts(p, next, kHeld < 16 ? ahead : HeldScores<T, kHeld>(p, next), picks + next * p.k);
    }
  }
  __syncthreads();
  sort_few_pairs(picks, pairs, p.experts, order);
}

// Calls `body.operator()<T, kHeld>()`.
template <typename Body>
void dispatch_scores(const TopK& p, const Body& body) {
  dispatch_float(p.scores.dtype, [&]<typename T>() {
    const int held = power_of_two_within(ceil_div(p.experts, kWarp), 2, 16);
    dispatch_int<2, 4, 8, 16>(held, [&]<int kHeld>() { body.template operator()<T, kHeld>(); });
  });
}

}  // namespace

void launch_top_k(const Gpu& gpu, const TopK& p) {
  dispatch_scores(p, [&]<typename T, int kHeld>() {
    launch(gpu, top_k_kernel<T, kHeld>, ceil_div(p.tokens.all, kThreads / kWarp), kThreads, p);
  });
}

void launch_shuffle_few_pairs(const Gpu& gpu, const TopK& p, const ShuffledOrder& order) {
  dispatch_scores(p, [&]<typename T, int kHeld>() {
    launch(gpu, shuffle_few_pairs_kernel<T, kHeld>, 1, kFewPairsThreads, p, order);
  });
}

}  // namespace oprack
