// Each token's best experts.
#pragma once

#include <cstring>

#include "oprack/gpu.h"
#include "pairs/orders.h"
#include "pairs/valid_count.h"
#include "routing/scores.h"

namespace oprack {

// Orders a token's experts as one integer, never 0: by score, with NaN highest as in torch.topk,
// and among equal scores the lower expert first.
OPRACK_HOST_DEVICE uint64_t standing(float score, uint32_t expert) {
  score += 0.0f;  // -0 becomes 0.
  uint32_t bits;
  std::memcpy(&bits, &score, sizeof(bits));
  bits = score != score ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{bits} << 32 | ~expert;
}

struct TopK {
  Scores scores;
  ValidCount tokens;
  int experts, k;
  Range chosen;
  int32_t* picks;  // [tokens, k]: an expert, or `experts` where the pair is dropped.

  OPRACK_HOST_DEVICE int32_t pick(uint64_t best) const {
    const uint32_t expert = ~static_cast<uint32_t>(best);  // For 0, no chosen one.
    return chosen.holds(expert) ? expert : experts;
  }
};

void launch_top_k(const Gpu& gpu, const TopK& problem);
// Picks and sorts, without `picks`, where `plan_one_launch` allows it.
void launch_shuffle_few_pairs(const Gpu& gpu, const TopK& problem, const ShuffledOrder& order);

}  // namespace oprack
