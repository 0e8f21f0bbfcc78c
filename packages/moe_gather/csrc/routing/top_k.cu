#include "routing/top_k.h"

#include "oprack/dispatch.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// A warp per token. Each round finds the best standing below the last round's, so nothing is marked
// as taken, and scores that do not fit the `kHeld` registers of each lane are simply read again.
template <typename T, int kHeld>
__global__ void top_k_kernel(const __grid_constant__ TopK p) {
  enter_kernel();
  const int64_t token = global_thread() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= p.tokens.all) return;
  const T* row = static_cast<const T*>(p.scores.data) + token * p.scores.token_stride;
  T scores[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    scores[i] = row[min(i * kWarp + lane, p.experts - 1) * p.scores.expert_stride];
  }
  if (token >= p.tokens.get()) {
    for (int place = lane; place < p.k; place += kWarp) p.pick(token, place, 0);
    return;
  }
  uint64_t held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int expert = i * kWarp + lane;
    held[i] = expert < p.experts ? standing(static_cast<float>(scores[i]), expert) : 0;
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
    if (lane == 0) p.pick(token, place, best);
    ceiling = best - 1;
  }
}

}  // namespace

void launch_top_k(const Gpu& gpu, const TopK& p) {
  dispatch_float(p.scores.dtype, [&]<typename T>() {
    const int held = power_of_two_within(ceil_div(p.experts, kWarp), 2, 16);
    dispatch_int<2, 4, 8, 16>(held, [&]<int kHeld>() {
      launch(gpu, top_k_kernel<T, kHeld>, ceil_div(p.tokens.all, kThreads / kWarp), kThreads, p);
    });
  });
}

}  // namespace oprack
