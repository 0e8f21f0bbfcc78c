// Moves between tokens and their routed rows, token by token: each token's bytes cross memory once,
// and its sum needs no atomics. `spread` and `collect` are each other's gradient.
#pragma once

#include "oprack/floats.h"
#include "pairs/orders.h"
#include "pairs/sort.h"

namespace oprack {

// Each token has a range of slots, and each slot a row and a weight.
struct Slots {
  const uint32_t* starts = nullptr;  // If null, every token has `each` slots.
  int64_t each = 0, count = 0;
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
  // If not null, it gets the dot product of each slot's token and row, in the weights' dtype.
  void* dots = nullptr;
  uint32_t* writers = nullptr;  // If not null, `spread` notes there the slot that wrote each row.

  OPRACK_HOST_DEVICE void note_writer(int64_t slot, int64_t row) const {
    if (row < 0) row = ~row;
    if (writers != nullptr && slots.live(row)) writers[row] = slot;
  }
};

// After a `spread` by a plan that users could have changed. A row that it names twice means that
// it lacks another, which is then zeroed and reported.
struct CheckWritten {
  TokenRows p;
  ErrorSink missing;

  OPRACK_HOST_DEVICE void operator()(int64_t row) const {
    const int64_t slot = p.writers[row];  // Anything, if none wrote it.
    if (slot < p.slots.count && (p.slots.rows[slot] == row || p.slots.rows[slot] == ~row)) return;
    missing.report(row);
    const int64_t bytes = p.width * p.element_bytes;
    for (int64_t i = 0; i < bytes; ++i) static_cast<char*>(p.out)[row * bytes + i] = 0;
  }
};
void launch_check_written(const Gpu& gpu, const CheckWritten& check);

// Each chunk of a row adds one part to its slot's dot product.
struct DotParts {
  float* parts;
  int64_t chunks;

  OPRACK_HOST_DEVICE float sum(int64_t slot) const {
    float total = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) total += parts[slot * chunks + chunk];
    return total;
  }
};

// out[row] = weight * tokens[token], or zeros for a skipped slot. Without weights, any dtype.
void launch_spread(const Gpu& gpu, const TokenRows& problem);
void spread_cpu(const TokenRows& problem);

// out[token] = the sum of weight * routed[row], in the order of the slots, rounded once.
void launch_collect(const Gpu& gpu, const TokenRows& problem);
void collect_cpu(const TokenRows& problem);
// Leaves the dot products to the caller to add up, in place of writing `dots`. That saves a launch.
DotParts launch_collect_in_parts(const Gpu& gpu, const TokenRows& problem);

// With this few pairs, each token finds its own sooner than a launch could group them.
inline constexpr int kSearchedPairs = 512;
inline bool few_enough_to_search(int64_t pairs, int64_t tokens) {
  return tokens > 0 && std::max(pairs, tokens) <= kSearchedPairs;
}
// A `collect` whose slots are the pairs that `tokens` gives to each token.
void launch_searching_collect(const Gpu& gpu, const TokenRows& problem, const Keys& tokens,
                              const RankPadding& padding);

}  // namespace oprack
