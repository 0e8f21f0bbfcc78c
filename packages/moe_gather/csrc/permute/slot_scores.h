// The gradient of gather_scale.h is a `collect` of token_rows.h, between these two steps.
#pragma once

#include "oprack/arithmetic.h"
#include "oprack/floats.h"
#include "pairs/orders.h"
#include "pairs/token_rows.h"
#include "permute/gather_scale.h"
#include "routing/scores.h"

namespace oprack {

// Looks up the score of each slot, and zeroes the gradient of the scores. A bad pair is reported,
// and its slot skipped.
struct SlotScores {
  struct alignas(kVectorBytes) Chunk {
    char bytes[kVectorBytes];
  };

  GatherScale gather;
  TokenOrder order;
  int64_t* elements;  // Each slot's place in the contiguous gradient, or -1.
  float* scores;
  char* gradient;
  int64_t gradient_bytes;

  int64_t steps() const {
    return std::max(gather.routing.pairs.all, ceil_div(gradient_bytes, kVectorBytes));
  }
  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    if ((i + 1) * kVectorBytes <= gradient_bytes) {
      reinterpret_cast<Chunk*>(gradient)[i] = {};
    } else {
      for (int64_t at = i * kVectorBytes; at < gradient_bytes; ++at) gradient[at] = 0;
    }
    if (i < gather.routing.pairs.all) look_up(i);
  }
  OPRACK_HOST_DEVICE void look_up(int64_t slot) const {
    const int64_t pair = order.rows[slot];
    int64_t token, expert;
    if (pair < gather.routing.pairs.get() && gather.routing.read(pair, token, expert)) {
      elements[slot] = token * gather.routing.experts + expert;
      scores[slot] = load_score(gather.scores, token, expert);
    } else {
      elements[slot] = -1;
      order.rows[slot] = ~pair;
    }
  }
};

// The first slot of each score writes its gradient: the sum of the dot products of all its slots.
struct ScoreGradient {
  const uint32_t* starts;
  const int64_t* elements;
  DotParts dots;
  Divisor by_experts;
  void* gradient;
  DType dtype;

  OPRACK_HOST_DEVICE void operator()(int64_t slot) const {
    const int64_t element = elements[slot];
    if (element < 0) return;
    float sum = dots.sum(slot);
    const int64_t token = by_experts.divide(element).quotient;
    const Range slots{starts[token], starts[token + 1]};
    for (int64_t other = slot - 1; other >= slots.begin; --other) {
      if (elements[other] == element) return;
    }
    for (int64_t other = slot + 1; other < slots.end; ++other) {
      if (elements[other] == element) sum += dots.sum(other);
    }
    store_float(gradient, element, dtype, sum);
  }
};

void launch_slot_scores(const Gpu& gpu, const SlotScores& step);
void launch_score_gradient(const Gpu& gpu, int64_t slots, const ScoreGradient& step);

}  // namespace oprack
