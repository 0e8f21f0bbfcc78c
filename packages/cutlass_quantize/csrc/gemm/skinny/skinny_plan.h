// Which INT4 products the skinny kernel takes, and how its blocks share them.
#pragma once

#include <cmath>
#include <optional>

#include "gemm/tile.h"

namespace oprack {

inline constexpr int kSkinnyWarps = 8, kSkinnyThreads = kSkinnyWarps * kWarp;
inline constexpr int kWarpChannels = 32, kMostWarpsAcross = 4;
inline constexpr int kStepColumns = 128;  // k is split in whole steps.
inline constexpr int kMostSkinnyBytes = 227 << 10;

struct SkinnyPlan {
  int warps_across;  // With other channels. The other warps of a block take other parts of k.
  int split;         // The blocks of a cluster, which each take a part of k.

  constexpr int channels() const { return warps_across * kWarpChannels; }
  constexpr int64_t blocks(int64_t n) const { return ceil_div(n, channels()) * split; }
  constexpr int steps(int k) const { return ceil_div(k / kStepColumns, split); }
};

// Shared memory has the warps' sums, the bias, and the block's part of x.
struct SkinnyMemory {
  int bias_at, x_at, x_pitch, bytes;

  constexpr SkinnyMemory(const SkinnyPlan& plan, int m, int k)
      : bias_at(m * kSkinnyWarps * kWarpChannels * sizeof(float)),
        x_at(bias_at + kMostWarpsAcross * kWarpChannels * sizeof(float)),
        // Eight lanes read 64 bytes from each of two rows, which must lie in other banks.
        x_pitch(plan.steps(k) * kStepColumns * 2 + 64),
        bytes(x_at + m * x_pitch) {}
};

// The limits and the costs were measured on an H200, where the plans are within 5% of the quickest.
// A block waits for all its x before it multiplies, so with much of that the tiled kernel wins.
inline std::optional<SkinnyPlan> plan_skinny_gemm(int64_t m, int64_t n, int64_t k, int sm_count) {
  const bool pays = m <= 4 || (m <= 8 && k <= 16384) || (m <= 16 && n * k <= 12 << 20);
  if (!pays || n % 8 != 0 || k % kStepColumns != 0 || k > 1 << 20) return {};
  std::optional<SkinnyPlan> best;
  double least = INFINITY;
  for (int across = 1; across <= kMostWarpsAcross; across *= 2) {
    for (int shift = 0; shift <= 3 && kStepColumns << shift <= k; ++shift) {
      const SkinnyPlan plan{across, 1 << shift};
      if (SkinnyMemory(plan, m, k).bytes > kMostSkinnyBytes) continue;
      const double blocks_of_sm =
          ceil_div(plan.blocks(n), std::max(usable_sms(sm_count, plan.split), 1));
      const double warp_steps = ceil_div(plan.steps(k) * across, kSkinnyWarps);
      const double cost = (blocks_of_sm + 0.25) * warp_steps +
                          blocks_of_sm * (0.02 * m * plan.steps(k) + 0.5) + 0.3 * shift;
      if (cost < least) best = plan, least = cost;
    }
  }
  return best;
}

}  // namespace oprack
