#include "quantize/dequantize_int4.h"

#include "gemm/upconvert.cuh"
#include "oprack/arithmetic.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

// A thread writes a byte's two values.
template <typename T>
struct DequantizeByte {
  DequantizeInt4 p;
  Divisor across;

  __device__ void operator()(int64_t i) const {
    const auto [row, byte] = across.divide(i);
    const int column = 2 * byte;
    T* to = static_cast<T*>(p.output) + row * p.width + column;
    p.read(row, column, min(p.width - column, int64_t{2}), [&](int j, float x) { to[j] = x; });
  }
};

// A thread has the same word of several rows, which lies within one group.
template <typename T>
struct DequantizeWords {
  static constexpr int kRows = 4, kColumns = 8;
  DequantizeInt4 p;
  Divisor across, words_of_group;

  __device__ void operator()(int64_t job) const {
    constexpr int kWidth = kVectorBytes / sizeof(T);
    const auto [down, word] = across.divide(job);
    const Int4Groups& g = p.groups;
    const int64_t first = down * kRows, group = words_of_group.divide(word).quotient;
    uint32_t words[kRows];
    float scales[kRows], zeros[kRows];
    const auto read = [&]<typename Scale>(Scale) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int64_t row = min(first + i, p.packed.rows - 1);
        words[i] = __ldcs(reinterpret_cast<const uint32_t*>(p.packed.row<uint8_t>(row)) + word);
        scales[i] = g.scales.row<Scale>(group)[row], zeros[i] = g.zeros.row<Scale>(group)[row];
      }
    };
    g.dtype == DType::kFloat32 ? read(float{}) : read(BFloat16{});
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Vector<T, kWidth> values[kColumns / kWidth];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const __nv_bfloat162 pair = nibbles_to_bf16(words[i] >> j % 4 * 4);
        values[j / kWidth][j % kWidth] = fmaf(j < 4 ? pair.x : pair.y, scales[i], zeros[i]);
      }
      T* to = static_cast<T*>(p.output) + (first + i) * p.width + word * kColumns;
#pragma unroll
      for (int j = 0; j < kColumns / kWidth; ++j) {
        if (first + i < p.packed.rows) values[j].store_streaming(to + j * kWidth);
      }
    }
  }
};

}  // namespace

void launch_dequantize_int4(const Gpu& gpu, const DequantizeInt4& p) {
  const bool in_words =
      aligned_to(4, p.packed.data, p.packed.stride) && aligned_to(8, p.width, p.groups.size);
  dispatch_float(p.output_dtype, [&]<typename T>() {
    using Words = DequantizeWords<T>;
    const int64_t across = ceil_div(p.width, in_words ? Words::kColumns : 2);
    if (!in_words)
      return launch_each(gpu, p.packed.rows * across, DequantizeByte<T>{p, Divisor(across)});
    launch_each(gpu, ceil_div(p.packed.rows, Words::kRows) * across,
                Words{p, Divisor(across), Divisor(p.groups.size / Words::kColumns)});
  });
}

}  // namespace oprack
