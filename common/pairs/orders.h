// What each op keeps of a sort.
#pragma once

#include "oprack/basics.h"

namespace oprack {

// The results of index_shuffling. Pairs are numbered token by token.
struct ShuffledOrder {
  int32_t *counts, *expert_indices, *token_indices;
  uint32_t tokens, top_k, experts, first_expert;

  OPRACK_HOST_DEVICE void group(uint32_t expert, uint32_t begin, uint32_t end) const {
    counts[expert] = expert < experts ? end - begin : tokens;
    if (expert == experts) counts[experts + 1] = begin;
  }
  OPRACK_HOST_DEVICE void place(uint32_t position, uint32_t pair, uint32_t expert) const {
    expert_indices[position] = expert < experts ? static_cast<int32_t>(expert - first_expert) : -1;
    token_indices[position] = expert < experts ? static_cast<int32_t>(pair / top_k) : -1;
  }
};

// The plan that dispatch and combine share.
struct PlanOrder {
  int32_t *rows, *offsets, *row_experts;
  uint32_t experts;

  OPRACK_HOST_DEVICE void group(uint32_t expert, uint32_t, uint32_t end) const {
    if (expert < experts) offsets[expert] = end;
  }
  OPRACK_HOST_DEVICE void place(uint32_t position, uint32_t pair, uint32_t expert) const {
    rows[pair] = expert < experts ? position : ~position;
    row_experts[position] = expert;
  }
};

// Each rank has a row for every pair, but fills only those of its own experts.
struct RankPadding {
  const int64_t* expert_starts = nullptr;  // The first pair of each expert.
  int64_t ranks = 1, experts_per_rank = 0, rows_per_rank = 0;

  OPRACK_HOST_DEVICE int64_t operator[](int64_t rank) const {
    return expert_starts[rank * experts_per_rank];
  }
  OPRACK_HOST_DEVICE int64_t row_of(int64_t pair) const {
    return ranks == 1 ? pair : last_at_most(*this, ranks, pair) * rows_per_rank + pair;
  }
};

// Token t has `rows[starts[t]]` up to `rows[starts[t + 1] - 1]`.
struct TokenOrder {
  uint32_t* starts;
  int64_t* rows;
  RankPadding padding;

  OPRACK_HOST_DEVICE void group(uint32_t token, uint32_t begin, uint32_t) const {
    starts[token] = begin;
  }
  OPRACK_HOST_DEVICE void place(uint32_t position, uint32_t pair, uint32_t) const {
    rows[position] = padding.row_of(pair);
  }
};

}  // namespace oprack
