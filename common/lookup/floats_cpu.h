// Loops over one row on the CPU, written so that `vectorized` turns them into vector code.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <span>

#include "lookup/tables.h"
#include "oprack/dispatch.h"
#include "oprack/simd_cpu.h"

namespace oprack {

// `dispatch_float`, for a dtype that is known to be one.
template <typename Body>
void with_floats(char* row, DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) [[likely]] {
    body(reinterpret_cast<float*>(row));
  } else if (dtype == DType::kFloat16) {
    body(reinterpret_cast<Half*>(row));
  } else {
    body(reinterpret_cast<BFloat16*>(row));
  }
}

// Calls `body(column, value)` for each value of a row. The calls must be independent.
template <typename Body>
void read_row(const char* row, DType dtype, int64_t width, const Body& body) {
  with_floats(const_cast<char*>(row), dtype, [&](const auto* values) {
#pragma GCC ivdep
    for (int64_t c = 0; c < width; ++c) body(c, static_cast<float>(values[c]));
  });
}

// Stores `value(column)`, rounded to nearest.
template <typename Value>
void write_row(char* row, DType dtype, int64_t width, const Value& value) {
  with_floats(row, dtype, [&](auto* values) {
#pragma GCC ivdep
    for (int64_t c = 0; c < width; ++c) values[c] = value(c);
  });
}

#ifdef __x86_64__
// The compiler does not find this instruction by itself. Returns how many values it has written.
OPRACK_AVX2 inline int64_t write_halves(char* row, const float* values, int64_t width,
                                        float scale) {
  for (int64_t c = 0; c + 8 <= width; c += 8) {
    const __m128i halves =
        _mm256_cvtps_ph(_mm256_loadu_ps(values + c) * scale, _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(row + 2 * c), halves);
  }
  return width / 8 * 8;
}
#endif

inline void write_scaled(char* row, DType dtype, const float* values, int64_t width, float scale) {
  int64_t done = 0;
#ifdef __x86_64__
  if (dtype == DType::kFloat16 && cpu_isa() != Isa::kBaseline)
    done = write_halves(row, values, width, scale);
#endif
  write_row(row + 2 * done, dtype, width - done,
            [=](int64_t c) { return values[done + c] * scale; });
}

// How many lookups ahead rows are fetched: a row in memory takes as long as about this many.
inline constexpr int kFetchAhead = 32;

// Into L2, which measures quicker than L1. The hardware follows a long row by itself.
inline void fetch_row(const void* row, int64_t bytes) {
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 1024); at += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + at, /*write=*/0, /*locality=*/2);
    asm volatile("");  // GCC drops a loop or a call that only prefetches.
  }
}

// A row to add, and another to fetch meanwhile.
struct Addend {
  const char *row, *later;
  float factor;
};

// Adds `change(value) * factor` of each row to `sum`, in order. A block of columns stays in
// registers throughout, and fetches go out at an even pace.
template <typename Change>
void add_rows(float* sum, std::span<const Addend> addends, DType dtype, int64_t width,
              const Change& change) {
  with_floats(nullptr, dtype, [&]<typename T>(T*) {
    constexpr int kBlock = 64;
    int64_t first = 0;
    for (; first + kBlock <= width; first += kBlock) {
      float block[kBlock];
      for (int c = 0; c < kBlock; ++c) block[c] = sum[first + c];
      for (const Addend& addend : addends) {
        const T* row = reinterpret_cast<const T*>(addend.row) + first;
        fetch_row(addend.later + first * sizeof(T), kBlock * sizeof(T));
        for (int c = 0; c < kBlock; ++c) block[c] += change(row[c]) * addend.factor;
      }
      for (int c = 0; c < kBlock; ++c) sum[first + c] = block[c];
    }
    if (first == width) return;
    for (const Addend& addend : addends) {
      const T* row = reinterpret_cast<const T*>(addend.row);
      fetch_row(addend.later + first * sizeof(T), (width - first) * sizeof(T));
#pragma GCC ivdep
      for (int64_t c = first; c < width; ++c) sum[c] += change(row[c]) * addend.factor;
    }
  });
}

}  // namespace oprack
