// The CPU kernels of token_rows.h.
#include "pairs/token_rows.h"

#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {
namespace {

template <typename T>
float dot(const T* a, const T* b, int64_t width) {
  return sum_row(width,
                 [=](int64_t i) { return static_cast<float>(a[i]) * static_cast<float>(b[i]); });
}

template <typename T>
void write_dot(const TokenRows& p, int64_t token, int64_t slot, int64_t row) {
  if (p.dots == nullptr) return;
  const bool live = p.slots.live(row);
  store_float(p.dots, slot, p.slots.weight_dtype,
              live ? dot(p.tokens.row<T>(token), p.routed.row<T>(row), p.width) : 0);
}

int64_t cost_of_token(const TokenRows& p) {
  return (ceil_div(p.slots.row_count, std::max<int64_t>(p.token_count, 1)) + 1) * p.width;
}

// Zeroes the rows of skipped slots, and calls `write(token, slot, row)` for every slot.
template <typename Write>
void spread_with(const TokenRows& p, const Write& write) {
  const int64_t bytes = p.width * p.element_bytes;
  parallel_each(p.token_count, cost_of_token(p), [&](int64_t token) {
    vectorized([&] {
      const Range slots = p.slots.of(token);
      for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
        const int64_t row = p.slots.rows[slot];
        if (!p.slots.live(row) && p.slots.skipped(slot, row)) {
          std::fill_n(static_cast<char*>(p.out) + ~row * p.out_stride * p.element_bytes, bytes, 0);
        }
        p.note_writer(slot, row);
        write(token, slot, row);
      }
    });
  });
}

template <typename T>
void collect_token(const TokenRows& p, int64_t token, Accumulator<T>* sums) {
  using Sum = Accumulator<T>;
  const Range slots = p.slots.of(token);
  if (p.accumulate && slots.size() == 0) return;
  const int64_t width = p.width;
  std::fill_n(sums, width, 0);
  for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
    const int64_t row = p.slots.rows[slot];
    write_dot<T>(p, token, slot, row);
    if (!p.slots.live(row)) {
      p.slots.skipped(slot, row);
      continue;
    }
    const T* values = p.routed.row<T>(row);
    const Sum weight = p.slots.weight(slot);
    for (int64_t i = 0; i < width; ++i) sums[i] += static_cast<Sum>(values[i]) * weight;
  }
  T* out = static_cast<T*>(p.out) + token * p.out_stride;
  if (p.accumulate) {
    for (int64_t i = 0; i < width; ++i) sums[i] += static_cast<Sum>(out[i]);
  }
  std::copy_n(sums, width, out);
}

}  // namespace

void spread_cpu(const TokenRows& p) {
  if (p.slots.weights == nullptr) {
    const int size = p.element_bytes;
    return spread_with(p, [&](int64_t token, int64_t, int64_t row) {
      if (!p.slots.live(row)) return;
      std::copy_n(p.tokens.row<char>(token * size), p.width * size,
                  static_cast<char*>(p.out) + row * p.out_stride * size);
    });
  }
  dispatch_float(p.dtype, [&]<typename T>() {
    spread_with(p, [&](int64_t token, int64_t slot, int64_t row) {
      write_dot<T>(p, token, slot, row);
      if (!p.slots.live(row)) return;
      const T* values = p.tokens.row<T>(token);
      T* out = static_cast<T*>(p.out) + row * p.out_stride;
      const float weight = p.slots.weight(slot);
      for (int64_t i = 0, width = p.width; i < width; ++i) {
        out[i] = static_cast<float>(values[i]) * weight;
      }
    });
  });
}

void collect_cpu(const TokenRows& p) {
  dispatch_float_or_double(p.dtype, [&]<typename T>() {
    const int64_t cost = cost_of_token(p), size = kElementsWorthAThread / (cost + 1) + 1;
    parallel_with_scratch<Accumulator<T>>(
        p.token_count, size, cost, p.width, [&](Range tokens, Accumulator<T>* sums) {
          vectorized([&] {
            for (int64_t token = tokens.begin; token < tokens.end; ++token)
              collect_token<T>(p, token, sums);
          });
        });
  });
}

}  // namespace oprack
