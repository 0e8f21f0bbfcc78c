// Lists the kernels and splits of k that can run a GEMM, and estimates the time of each.
#pragma once

#include <cmath>

#include "gemm/shape.h"
#include "gemm/tuned.h"

namespace oprack {

// Calls `visit(plan, nanoseconds)` for each candidate, in an order that the costs do not change.
template <typename Visit>
class GemmCandidates {
 public:
  GemmCandidates(const GemmShape& shape, int sm_count, const GemmCosts& costs, const Visit& visit)
      : shape_(shape), sm_count_(sm_count), costs_(costs), visit_(visit) {}

  void list() {
    for (int i = 0; i < kTileCount; ++i) {
      const Tile& tile = kTiles[i];
      if (tile.policies != shape_.policies || (shape_.uneven && tile.channels > 128)) continue;
      for (int split = 1; split <= 8; split *= 2) {
        if (!consider(tile, costs_.tile_ns[i], split)) break;
      }
    }
    if (shape_.policies == kFp8 && shape_.groups == 1 && !shape_.uneven && shape_.aligned_output) {
      consider_ping_pong();
    }
  }

 private:
  // Two tiles that need the same weights share them. Over many waves of large tiles, pairs share
  // an operand too. Anywhere else, waiting for each other costs more than it saves.
  Share share_for(const Tile& tile, int64_t down, int64_t across, int split) const {
    const int64_t blocks = shape_.groups * down * across * split;
    if (blocks > 2 * sm_count_) {
      if (tile.tokens > 128 && (down > 2 || shape_.uneven)) return Share::kTokens;
      if (tile.channels > 128 && down % 2 == 0) return Share::kWeights;
      const bool long_side = tile.swaps_ab() || down >= 2 * across;
      if (tile.channels == 128 && tile.tokens == 128 && long_side && across % 2 == 0)
        return Share::kTokens;
    }
    if (shape_.uneven) return Share::kNothing;
    const bool fits = split == 1 || (split <= 4 && blocks <= usable_sms(sm_count_, 2 * split));
    if (!fits || (tile.swaps_ab() ? across : down) != 2) return Share::kNothing;
    return tile.swaps_ab() ? Share::kTokens : Share::kWeights;
  }

  // Returns whether so many parts of k are possible.
  bool consider(const Tile& tile, double step_ns, int split) {
    const int64_t rows = tile.swaps_ab() ? shape_.n : ceil_div(shape_.m, shape_.groups);
    const int64_t down = ceil_div(rows, tile.tokens);
    int64_t across = ceil_div(tile.swaps_ab() ? shape_.m : shape_.n, tile.channels);
    GemmPlan plan{.tile = tile, .share = share_for(tile, down, across, split), .split = split};
    if (plan.share == Share::kTokens) across = round_up(across, 2);
    const double tiles = shape_.groups * shape_.tiles_down(rows, tile.tokens) * across * split;
    const double steps = double(ceil_div(shape_.k, 128)) / split;
    const int outputs = tile.channels * tile.tokens;

    // A short kernel leaves room for the next one to start.
    const bool brief = 2 * tiles > sm_count_ && steps <= 16 && tile.stage_bytes() <= 16 << 10;
    plan.resident = tile.light() && (tiles > sm_count_ || brief) ? 2 : 1;
    const int sms = usable_sms(sm_count_, plan.cluster());
    const int slots = sms * plan.resident / plan.pair() * plan.pair();
    if (split > 1 && (shape_.uneven || tiles > slots || steps < 2)) return false;
    plan.blocks = shape_.uneven ? slots : std::min<double>(tiles, slots);

    const double waves = std::ceil(tiles / sms);
    if (plan.resident == 2 && waves > 1 && outputs <= 64 * 64) step_ns *= costs_.two_resident;
    double rest = waves * (costs_.epilogue_ns + costs_.epilogue_ns_per_output * outputs);
    if (2 * tiles > sm_count_) rest += costs_.late_start_ns;
    if (split > 1) {
      const int w_bytes = tile.channels * tile.w_row_bytes();
      const int shared =
          plan.share == Share::kWeights ? w_bytes : (plan.pair() - 1) * tile.x_bytes();
      const int fetched = (tile.stage_bytes() - shared / 2) * 128 / tile.depth();
      step_ns = std::max(step_ns, fetched / costs_.lone_sm_bytes_per_ns);
      rest += costs_.join_ns_per_part * split + costs_.join_ns_per_output * outputs;
    }
    offer(plan, steps * waves * step_ns, rest);
    return true;
  }

  // Under sustained load, it takes less time for a tile than any other kernel. But it is slower
  // over rows past the end, and where it streams the larger operand from memory for little use;
  // and its order of tiles loses the other operand from L2 in the longest problems.
  void consider_ping_pong() {
    const int64_t down = ceil_div(shape_.m, 128);
    const int64_t tiles = down * round_up(ceil_div(shape_.n, 128), 2);
    const double steps = ceil_div(tiles, sm_count_) * ceil_div(shape_.k, 128);
    const bool wide = shape_.k >= 8192 || std::min(shape_.m, shape_.n) * shape_.k > 20 << 20;
    if (tiles <= sm_count_ || (wide && steps > 1500)) return;
    const bool streams = shape_.m >= 2 * shape_.n
                             ? shape_.m * shape_.k >= 32 << 20
                             : shape_.m < 2048 && shape_.n * shape_.k > 32 << 20;
    const double step_ns = (streams ? costs_.streaming_ping_pong_ns : costs_.ping_pong_ns) +
                           costs_.zero_row_ns * (down * 128 - shape_.m) / down;
    offer({.tile = {kFp8, 128, 128}, .ping_pong = true}, steps * step_ns,
          costs_.late_start_ns + costs_.ping_pong_end_ns);
  }

  void offer(const GemmPlan& plan, double arithmetic_ns, double rest_ns) {
    const double memory_ns = shape_.bytes() / costs_.memory_bytes_per_ns;
    visit_(plan, overlapped(arithmetic_ns, memory_ns) + rest_ns);
  }

  const GemmShape shape_;
  const int sm_count_;
  const GemmCosts& costs_;
  const Visit& visit_;
};

// The candidate with the least estimated time, or else the one with the number `forced`.
inline GemmPlan plan_gemm(const GemmShape& shape, int sm_count, int forced = -1) {
  Quickest<GemmPlan> best{forced};
  GemmCandidates(shape, sm_count, kTunedCosts, std::ref(best)).list();
  return best.plan;
}

}  // namespace oprack
