// What an experts layer keeps of the sort of its pairs.
#pragma once

#include "pairs/orders.h"

namespace oprack {

struct ExpertOrder {
  PlanOrder plan;
  int32_t *tokens, *sizes;  // Of each row, and of each expert.
  uint32_t top_k;

  // One array has all five: `rows`, `row_experts` and `tokens`, and then `offsets` and `sizes`.
  static int64_t size(int64_t pairs, int64_t experts) { return 3 * pairs + 2 * experts; }
  ExpertOrder(int32_t* all, int64_t pairs, uint32_t experts, uint32_t top_k)
      : plan{.rows = all,
             .offsets = all + 3 * pairs,
             .row_experts = all + pairs,
             .experts = experts},
        tokens(all + 2 * pairs),
        sizes(plan.offsets + experts),
        top_k(top_k) {}

  OPRACK_HOST_DEVICE void group(uint32_t expert, uint32_t begin, uint32_t end) const {
    plan.group(expert, begin, end);
    if (expert < plan.experts) sizes[expert] = end - begin;
  }
  OPRACK_HOST_DEVICE void place(uint32_t position, uint32_t pair, uint32_t expert) const {
    plan.place(position, pair, expert);
    tokens[position] = pair / top_k;
  }
};

}  // namespace oprack
