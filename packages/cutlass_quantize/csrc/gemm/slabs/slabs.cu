#include "gemm/slabs/slabs.h"

#include "gemm/upconvert.cuh"
#include "oprack/arithmetic.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kRows = 4;  // That a thread has, so that it has several loads in flight.

struct UpconvertFp8 {
  static constexpr int kWidth = 8;
  Matrix codes;
  Divisor across;
  bool e5m2;
  RowScales scales;
  BFloat16* out;

  __device__ void operator()(int64_t job) const {
    const auto [down, vector] = across.divide(job);
    const int64_t first = down * kRows, column = vector * kWidth;
    uint2 words[kRows];
    float factors[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = min(first + i, codes.rows - 1);
      words[i] = __ldcs(reinterpret_cast<const uint2*>(codes.row<uint8_t>(row) + column));
      factors[i] = scales[row] * (e5m2 ? 1 : kE4M3Upconverted);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Vector<BFloat16, kWidth> values;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const uint32_t pair = upconvert_fp8(j < 4 ? words[i].x : words[i].y, j % 2, e5m2);
        values[j] = __half2float(__ushort_as_half(pair >> j % 4 / 2 * 16)) * factors[i];
      }
      if (first + i < codes.rows) values.store(out + (first + i) * codes.width + column);
    }
  }
};

template <int kWidth>
struct FinishSlab {
  Gemm p;
  const float* product;
  Range tokens, channels;
  Divisor across;

  __device__ void operator()(int64_t job) const {
    const auto [down, vector] = across.divide(job);
    const int64_t first = down * kRows, column = vector * kWidth;
    Vector<BFloat16, kWidth> results[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = min(first + i, tokens.size() - 1);
      const auto sums = Vector<float, kWidth>::load(product + row * channels.size() + column);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        results[i][j] = p.result(sums[j], tokens.begin + row, channels.begin + column + j);
      }
    }
    BFloat16* out = static_cast<BFloat16*>(p.out) + channels.begin + column;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i < tokens.size())
        results[i].store_streaming(out + (tokens.begin + first + i) * p.n);
    }
  }
};

}  // namespace

void launch_upconvert_fp8(const Gpu& gpu, const Matrix& codes, bool e5m2, RowScales scales,
                          void* out) {
  const int64_t across = codes.width / UpconvertFp8::kWidth;
  launch_each(gpu, ceil_div(codes.rows, kRows) * across,
              UpconvertFp8{codes, Divisor(across), e5m2, scales, static_cast<BFloat16*>(out)});
}

void launch_finish_slab(const Gpu& gpu, const Gemm& p, const float* product, Range tokens,
                        Range channels) {
  dispatch_vector<float>(p.output_is_aligned(), [&]<int kWidth>() {
    const int64_t across = channels.size() / kWidth;
    launch_each(gpu, ceil_div(tokens.size(), kRows) * across,
                FinishSlab<kWidth>{p, product, tokens, channels, Divisor(across)});
  });
}

}  // namespace oprack
