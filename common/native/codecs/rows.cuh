// Quantizes and dequantizes rows in any format of rows.h. Unless `kAligned`, the kernels move
// single values of a run-time dtype, and single bytes.
#pragma once

#include "oprack/codecs/rows.h"
#include "oprack/codecs/rows_plan.h"
#include "oprack/floats.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {

inline constexpr int kRowThreads = 256;

template <typename Format>
inline constexpr int kUnitBytes = Format::kBits * kUnit / 8;
// What the codes and the scale of an aligned row are moved in.
template <typename Format, bool kAligned = true>
inline constexpr int kAccessBytes =
    kAligned ? std::min(kUnitBytes<Format>, Format::kScaleBytes) : 1;

// These two move the first `count` of `kBytes`, `kEach` at a time.
template <int kBytes, int kEach>
__device__ __forceinline__ void store_bytes(uint8_t* to, uint64_t bits, int64_t count = kBytes) {
#pragma unroll
  for (int at = 0; at < kBytes; at += kEach) {
    if (at < count) *reinterpret_cast<Bits<kEach>*>(to + at) = bits >> 8 * at;
  }
}
template <int kBytes, int kEach>
__device__ __forceinline__ uint64_t load_bytes(const uint8_t* from, int64_t count = kBytes) {
  uint64_t bits = 0;
#pragma unroll
  for (int at = 0; at < kBytes; at += kEach) {
    if (at < count) bits |= uint64_t{*reinterpret_cast<const Bits<kEach>*>(from + at)} << 8 * at;
  }
  return bits;
}

// A group holds its row in registers between the two passes. What does not fit is read twice.
template <typename Format, typename T, int kSlots, bool kAligned>
__global__ void __launch_bounds__(kRowThreads)
    quantize_rows_kernel(const __grid_constant__ QuantizeRows p, Format format, int shift) {
  constexpr int kEach = kAccessBytes<Format, kAligned>;
  enter_kernel();
  const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
  const int width = p.layout.width, units = (width + kUnit - 1) / kUnit;
  const bool exists = global_thread() >> shift < p.input.rows;
  const int64_t row = exists ? global_thread() >> shift : 0;
  // Past the row's end it reads the last values again, which changes no extreme.
  const auto load = [&](int unit) {
    if constexpr (kAligned) {
      return Vector<T, kUnit>::load(p.input.row<T>(row) + min(unit, units - 1) * kUnit);
    } else {
      Array<float, kUnit> loaded;
#pragma unroll
      for (int i = 0; i < kUnit; ++i) {
        const int64_t at = row * p.input.stride + min(unit * kUnit + i, width - 1);
        loaded.values[i] = load_float(p.input.data, at, p.dtype);
      }
      return loaded;
    }
  };
  decltype(load(0)) held[kSlots];
#pragma unroll
  for (int s = 0; s < kSlots; ++s) held[s] = load(lane + s * lanes);
  const auto each_unit = [&](const auto& body) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) body(lane + s * lanes, held[s]);
    if constexpr (kSlots > 2) {
#pragma unroll 2
      for (int unit = lane + kSlots * lanes; unit < units; unit += lanes) body(unit, load(unit));
    }
  };

  Extremes extremes;
  each_unit([&](int, const auto& values) {
#pragma unroll
    for (int i = 0; i < kUnit; ++i) extremes.add(values[i]);
  });
  for (int step = lanes / 2; step > 0; step /= 2) {
    extremes.low = min(extremes.low, __shfl_xor_sync(~0u, extremes.low, step));
    extremes.high = max(extremes.high, __shfl_xor_sync(~0u, extremes.high, step));
  }
  if (!exists) return;

  const auto encoder = format.encoder(extremes);
  uint8_t* const to = p.output + row * p.row_bytes;
  each_unit([&](int unit, const auto& values) {
    if (unit >= units) return;
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      if (kAligned || unit * kUnit + i < width) codes |= encoder(values[i]) << i * Format::kBits;
    }
    const int at = unit * kUnitBytes<Format>;
    store_bytes<kUnitBytes<Format>, kEach>(to + p.layout.codes_at + at,
                                           encoder.state == RowState::kCoded ? codes : 0,
                                           kAligned ? kUnit : p.layout.code_bytes - at);
  });
  if (lane > 0) return;
  store_bytes<Format::kScaleBytes, kEach>(to + p.layout.scale_at, encoder.scale);
  if (encoder.state == RowState::kTooLarge) p.too_large.report(row);
}

template <typename Format, typename T, bool kAligned>
__global__ void __launch_bounds__(kRowThreads)
    dequantize_rows_kernel(const __grid_constant__ DequantizeRows p, Format format, int shift) {
  constexpr int kEach = kAccessBytes<Format, kAligned>, kSlots = 4;
  enter_kernel();
  const int lanes = 1 << shift, width = p.layout.width, units = (width + kUnit - 1) / kUnit;
  const int64_t row = global_thread() >> shift;
  if (row >= p.input.rows) return;
  const uint8_t* const from = p.input.row<uint8_t>(row);
  const uint64_t scale = load_bytes<Format::kScaleBytes, kEach>(from + p.layout.scale_at);
  for (int first = threadIdx.x & (lanes - 1); first < units; first += kSlots * lanes) {
    uint32_t codes[kSlots] = {};
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const int unit = first + s * lanes, at = unit * kUnitBytes<Format>;
      if (unit >= units) continue;
      codes[s] = load_bytes<kUnitBytes<Format>, kEach>(from + p.layout.codes_at + at,
                                                       kAligned ? kUnit : p.layout.code_bytes - at);
    }
    const auto decoder = format.decoder(scale);
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const int column = (first + s * lanes) * kUnit;
      if (column >= width) break;
      Vector<T, kUnit> values;
#pragma unroll
      for (int i = 0; i < kUnit; ++i) {
        values[i] = decoder(codes[s] >> i * Format::kBits & ((1 << Format::kBits) - 1));
        if (!kAligned && column + i < width) {
          store_float(p.output, row * width + column + i, p.dtype, values[i]);
        }
      }
      if (kAligned) values.store_streaming(static_cast<T*>(p.output) + row * width + column);
    }
  }
}

template <typename Format>
void launch_quantize_rows(const Gpu& gpu, const QuantizeRows& p, const Format& format) {
  const RowPlan plan = plan_rows(p.layout.width);
  dispatch_float(p.dtype, [&]<typename T>() {
    const bool aligned = p.layout.width % kUnit == 0 &&
                         aligned_to(kUnit * sizeof(T), p.input.data, p.input.stride * sizeof(T)) &&
                         aligned_to(kAccessBytes<Format>, p.output, p.row_bytes);
    launch(gpu,
           !aligned          ? quantize_rows_kernel<Format, float, 4, false>
           : plan.slots == 2 ? quantize_rows_kernel<Format, T, 2, true>
                             : quantize_rows_kernel<Format, T, 4, true>,
           ceil_div(p.input.rows << plan.shift, kRowThreads), kRowThreads, p, format, plan.shift);
  });
}

template <typename Format>
void launch_dequantize_rows(const Gpu& gpu, const DequantizeRows& p, const Format& format) {
  const RowPlan plan = plan_rows(p.layout.width);
  const bool aligned =
      p.layout.width % kUnit == 0 && aligned_to(kAccessBytes<Format>, p.input.data, p.input.stride);
  dispatch_float(p.dtype, [&]<typename T>() {
    launch(gpu,
           aligned ? dequantize_rows_kernel<Format, T, true>
                   : dequantize_rows_kernel<Format, float, false>,
           ceil_div(p.input.rows << plan.shift, kRowThreads), kRowThreads, p, format, plan.shift);
  });
}

}  // namespace oprack
