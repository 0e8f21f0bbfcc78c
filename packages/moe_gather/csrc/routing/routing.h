// The routed (token, expert) pairs of an MoE layer, read with bounds checks.
#pragma once

#include "oprack/arithmetic.h"
#include "pairs/valid_count.h"

namespace oprack {

struct Routing {
  IndexView token_indices, expert_indices;
  ValidCount pairs;
  int64_t tokens, experts;
  ErrorSink bad_token, bad_expert;

  // Reads a pair; if it is out of range, reports that and returns false.
  OPRACK_HOST_DEVICE bool read(int64_t pair, int64_t& token, int64_t& expert) const {
    token = fetch(token_indices, pair);
    expert = fetch(expert_indices, pair);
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
