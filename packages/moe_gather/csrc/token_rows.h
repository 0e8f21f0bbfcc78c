// Moves between tokens and their routed rows, token by token: each token's bytes cross memory once,
// and its sum needs no atomics. `spread` and `collect` are each other's gradient.
#pragma once

#include "oprack/floats.h"
#include "oprack/gpu.h"

namespace oprack {

// Each token has a range of slots, and each slot a row and a weight.
struct Slots {
  const uint32_t* starts = nullptr;  // If null, every token has `each` slots.
  int64_t each = 0;
  IndexView rows;  // A skipped slot holds the complement of its row.
  int64_t row_count = 0;
  const void* weights = nullptr;  // If null, all are 1.
  DType weight_dtype = DType::kFloat32;
  ErrorSink bad_row;

  OPRACK_HOST_DEVICE Range of(int64_t token) const {
    if (starts == nullptr) return {token * each, (token + 1) * each};
    return {starts[token], starts[token + 1]};
  }
  OPRACK_HOST_DEVICE bool live(int64_t row) const { return in_range(row, row_count); }
  // Whether a slot that is not live is skipped. If not, it is damaged, and reported.
  OPRACK_HOST_DEVICE bool skipped(int64_t slot, int64_t row) const {
    if (live(~row)) return true;
    bad_row.report(slot, row, row_count);
    return false;
  }
  OPRACK_HOST_DEVICE float weight(int64_t slot) const {
    return weights == nullptr ? 1.0f : load_float(weights, slot, weight_dtype);
  }
};

struct TokenRows {
  Slots slots;
  int64_t token_count, width;
  DType dtype;
  int element_bytes;
  // A move reads one side. For `dots` or `accumulate` it reads the other too.
  Matrix tokens, routed;
  void* out;
  int64_t out_stride;
  bool accumulate = false;  // Add to `tokens`, which is also `out`; only for `collect`.
  // If not null, it gets the dot product of each slot's token and row, in the weights' dtype. Only
  // for slots without `starts`.
  void* dots = nullptr;
};

// out[row] = weight * tokens[token], or zeros for a skipped slot. Without weights, any dtype.
void launch_spread(const Gpu& gpu, const TokenRows& problem);
void spread_cpu(const TokenRows& problem);

// out[token] = the sum of weight * routed[row], in the order of the slots, rounded once.
void launch_collect(const Gpu& gpu, const TokenRows& problem);
void collect_cpu(const TokenRows& problem);

}  // namespace oprack
