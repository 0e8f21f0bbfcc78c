#pragma once

#include "oprack/floats.h"

namespace oprack {

// The router's [tokens, experts] scores, with any strides and a float dtype of their own.
struct Scores {
  const void* data;
  int64_t token_stride, expert_stride;
  DType dtype;

  OPRACK_HOST_DEVICE int64_t offset(int64_t token, int64_t expert) const {
    return token * token_stride + expert * expert_stride;
  }
};

OPRACK_HOST_DEVICE float load_score(const Scores& scores, int64_t token, int64_t expert) {
  return load_float(scores.data, scores.offset(token, expert), scores.dtype);
}

}  // namespace oprack
