#pragma once

#include <cstring>

#include "oprack/codecs/rows.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

template <typename Format, typename T>
RowState quantize_row(const Format& format, const T* values, uint8_t* to, RowLayout layout) {
  constexpr int kPerByte = 8 / Format::kBits;
  Extremes extremes;
  for (int64_t c = 0; c < layout.width; ++c) extremes.add(values[c]);
  const auto encoder = format.encoder(extremes);
  const int64_t coded = encoder.state == RowState::kCoded ? layout.width / kPerByte : 0;
  uint8_t* const codes = to + layout.codes_at;
#pragma GCC ivdep
  for (int64_t at = 0; at < coded; ++at) {
    uint32_t byte = 0;
    for (int i = 0; i < kPerByte; ++i)
      byte |= encoder(values[at * kPerByte + i]) << i * Format::kBits;
    codes[at] = byte;
  }
  std::fill(codes + coded, codes + layout.code_bytes, 0);
  const uint64_t scale = encoder.scale;
  std::memcpy(to + layout.scale_at, &scale, Format::kScaleBytes);
  return encoder.state;
}

template <typename Format, typename T>
void dequantize_row(const Format& format, const uint8_t* from, T* values, RowLayout layout) {
  constexpr int kPerByte = 8 / Format::kBits;
  uint64_t scale = 0;
  std::memcpy(&scale, from + layout.scale_at, Format::kScaleBytes);
  const auto decoder = format.decoder(scale);
  const uint8_t* const codes = from + layout.codes_at;
#pragma GCC ivdep
  for (int64_t at = 0; at < layout.width / kPerByte; ++at) {
    for (int i = 0; i < kPerByte; ++i) {
      values[at * kPerByte + i] =
          decoder(codes[at] >> i * Format::kBits & ((1 << Format::kBits) - 1));
    }
  }
}

template <typename Format>
void quantize_rows_cpu(const QuantizeRows& p, const Format& format) {
  dispatch_float(p.dtype, [&]<typename T>() {
    parallel_ranges(p.input.rows, p.layout.width, [&](int64_t begin, int64_t end) {
      vectorized([&] {
        for (int64_t row = begin; row < end; ++row) {
          const RowState state =
              quantize_row(format, p.input.row<T>(row), p.output + row * p.row_bytes, p.layout);
          if (state == RowState::kTooLarge) p.too_large.report(row);
        }
      });
    });
  });
}

template <typename Format>
void dequantize_rows_cpu(const DequantizeRows& p, const Format& format) {
  dispatch_float(p.dtype, [&]<typename T>() {
    parallel_ranges(p.input.rows, p.layout.width, [&](int64_t begin, int64_t end) {
      vectorized([&] {
        for (int64_t row = begin; row < end; ++row) {
          dequantize_row(format, p.input.row<uint8_t>(row),
                         static_cast<T*>(p.output) + row * p.layout.width, p.layout);
        }
      });
    });
  });
}

}  // namespace oprack
