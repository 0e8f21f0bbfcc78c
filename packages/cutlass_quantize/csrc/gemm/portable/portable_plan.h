// Lists the portable kernels and splits of k that can run a GEMM, and estimates the time of each.
#pragma once

#include "gemm/portable/tile.h"
#include "gemm/shape.h"

namespace oprack::portable {

struct Card {
  int sm_count;
  int shared_bytes;  // The most that a block can have.
  bool has_clusters;

  bool operator==(const Card&) const = default;
};

struct Request {
  GemmShape shape;
  bool gated = false;
  bool rare = false;  // Only a general tile can run it.

  bool operator==(const Request&) const = default;

  int64_t tiles_across(const Tile& tile) const {
    return ceil_div(shape.n >> gated, tile.channels >> gated);
  }
  // Whatever the sizes of the groups, and with the rows that are left over as one more.
  int64_t most_tiles_down(const Tile& tile) const {
    if (!shape.uneven) return shape.groups * ceil_div(shape.m / shape.groups, tile.tokens);
    return (shape.m + std::min(shape.groups + 1, shape.m) * (tile.tokens - 1)) / tile.tokens;
  }
};

// The costs were fitted on an H100, where the plans are within 2% of the quickest on average.
// Only their ratios matter.
class Estimate {
 public:
  Estimate(const Request& request, const Card& card, const Tile& tile, int split)
      : shape_(request.shape), card_(card), tile_(tile), split_(split) {
    const double tiles = hit_ * shape_.tiles_down(rows_, tile.tokens) * request.tiles_across(tile);
    of_sm_ = std::ceil(tiles * split / std::max(usable_sms(card.sm_count, split), 1));
    blocks_ = request.most_tiles_down(tile) * request.tiles_across(tile) * split;
  }

  double ns() const {
    constexpr double kMemoryBytesPerNs = 20, kL2BytesPerNs = 95;  // For each SM.
    constexpr double kLoadNs = 200, kBlockNs = 900, kJoinNs = 150, kLargeClusterNs = 50;
    const double tokens = std::min<double>(rows_, tile_.tokens);
    const double fetched = tile_.x_at() + tile_.warps_along() * tokens * tile_.x_row_bytes();
    const double busy =
        of_sm_ * (stages_ * overlapped(step_ns(), fetched / kL2BytesPerNs) + kBlockNs);
    const double waiting = std::ceil(of_sm_ / resident_) * stages_ * (step_ns() + kLoadNs);
    const double memory = hit_ * shape_.n * shape_.k * bits_of(tile_.policies.operands.w) / 8 /
                          (kMemoryBytesPerNs * card_.sm_count);
    const double last_wave = of_sm_ > resident_ ? 0.1 * memory * resident_ / of_sm_ : 0;
    const double join = kJoinNs * (split_ > 1) + kLargeClusterNs * (split_ > 2) * of_sm_;
    return overlapped(overlapped(busy, waiting), memory) + last_wave + join;
  }

  // Blocks that start while an earlier kernel ends would crowd onto the SMs that are free first. So
  // a single wave asks for as much shared memory as lets each SM take only its share.
  Plan plan() const {
    Plan plan{tile_, split_, blocks_, tile_.shared_bytes()};
    if (of_sm_ > resident_ + shape_.uneven) return plan;
    plan.prefetched = stages_ <= 8 ? 2 : 0;
    if (shape_.uneven) return plan;
    plan.leaves_room = 2 * of_sm_ <= resident_;
    const int most = of_sm_ * (1 + plan.leaves_room);
    plan.shared_bytes = std::max(plan.shared_bytes, (card_.shared_bytes + 1024) / (most + 1));
    return plan;
  }

 private:
  // One warp's time for a step.
  double step_ns() const {
    const Operands operands = tile_.policies.operands;
    const bool converts = operands.w == Element::kInt4 || operands.x == Element::kFp8;
    return converts ? 220 + 10 * tile_.tokens : 36 + 6.4 * tile_.tokens;
  }

  const GemmShape& shape_;
  const Card& card_;
  const Tile& tile_;
  const int split_;
  const double hit_ = std::max(shape_.groups_hit(), 1.0), rows_ = shape_.m / hit_;
  const double stages_ = ceil_div(ceil_div(shape_.k, tile_.depth()), split_* tile_.warps_along());
  const int resident_ =
      std::min(tile_.most_resident(), (card_.shared_bytes + 1024) / (tile_.shared_bytes() + 1024));
  double of_sm_;  // The blocks that each SM gets.
  int64_t blocks_;
};

// Calls `visit(plan, nanoseconds)` for each candidate.
template <typename Visit>
void list_plans(const Request& request, const Card& card, Visit&& visit) {
  for (const Tile& tile : kTiles) {
    if (!tile.serves(request.shape.policies, request.rare)) continue;
    for (int split = 1; split <= 8; split *= 2) {
      const Estimate estimate(request, card, tile, split);
      const Plan plan = estimate.plan();
      visit(plan, estimate.ns());
      const bool has_steps = request.shape.k >= 4 * split * tile.warps_along() * tile.depth();
      if (!card.has_clusters || !has_steps || plan.blocks > 4 * card.sm_count) break;
    }
  }
}

inline Plan plan_gemm(const Request& request, const Card& card, int forced = -1) {
  Quickest<Plan> best{forced};
  list_plans(request, card, best);
  return best.plan;
}

}  // namespace oprack::portable
