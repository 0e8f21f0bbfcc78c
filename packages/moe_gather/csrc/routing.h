// The routed (token, expert) pairs of an MoE layer, read with bounds checks.
#pragma once

#include "oprack/errors.h"

namespace oprack {

struct Routing {
  IndexView token_indices, expert_indices;
  IndexView valid_count;  // One element, or no data if all pairs count.
  int64_t pairs, tokens, experts;
  ErrorSink bad_token, bad_expert, bad_count;

  // Pairs from this one on are skipped, and their indices may hold anything.
  OPRACK_HOST_DEVICE int64_t valid_pairs() const {
    if (valid_count.data == nullptr) return pairs;
    const int64_t count = valid_count[0];
    if (count < 0) bad_count.report(count);
    return clamp(count, 0, pairs);
  }

  // Reads a pair; if it is out of range, reports that and returns false.
  OPRACK_HOST_DEVICE bool read(int64_t pair, int64_t& token, int64_t& expert) const {
    token = token_indices[pair];
    expert = expert_indices[pair];
    if (in_range(token, tokens) && in_range(expert, experts)) return true;
    if (in_range(token, tokens)) {
      bad_expert.report(pair, expert, experts);
    } else {
      bad_token.report(pair, token, tokens);
    }
    return false;
  }
};

}  // namespace oprack
