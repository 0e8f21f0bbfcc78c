// Rows of small codes that carry their own scale, as embedding tables and quantized comms store
// them. A format is a policy that both devices run:
//
//   kBits, kScaleBytes     of a code, and of what a row holds beside its codes;
//   encoder(extremes)      has `state`, the `scale` bytes, and `operator()(value)` for a code;
//   decoder(scale bytes)   has `operator()(code)` for a value.
//
// All is little-endian, and the first value of a byte is in its lowest bits.
#pragma once

#include <cmath>

#include "oprack/dispatch.h"
#include "oprack/gpu.h"

namespace oprack {

// The least and the greatest of some floats. They are held as integers of the same order, in which
// NaN lies beyond the infinities and so is never lost.
struct Extremes {
  int32_t low = INT32_MAX, high = INT32_MIN;

  OPRACK_HOST_DEVICE static int32_t ordered(int32_t bits) {
    return bits ^ (bits >> 31 & INT32_MAX);
  }

  OPRACK_HOST_DEVICE void add(float value) {
    const int32_t key = ordered(std::bit_cast<int32_t>(value));
    low = key < low ? key : low;
    high = key > high ? key : high;
  }
  OPRACK_HOST_DEVICE float least() const { return std::bit_cast<float>(ordered(low)); }
  OPRACK_HOST_DEVICE float greatest() const { return std::bit_cast<float>(ordered(high)); }
  OPRACK_HOST_DEVICE int32_t magnitude_bits() const { return ~low > high ? ~low : high; }
  OPRACK_HOST_DEVICE bool finite() const { return magnitude_bits() < 0x7f800000; }
};

// Only a row that is `kCoded` has codes other than 0. One that is not finite gets a scale of NaN.
enum class RowState { kCoded, kNotFinite, kTooLarge };

// The nearest integer, and of two the even one, for 0 <= value < 2^22.
OPRACK_HOST_DEVICE uint32_t round_to_code(float value) {
  return std::bit_cast<uint32_t>(value + 0x1p23f) & 0x3fffff;
}

// Where the parts of a row lie, in bytes.
struct RowLayout {
  int64_t width;       // In values.
  int64_t code_bytes;  // With any padding.
  int64_t codes_at, scale_at;
};

struct QuantizeRows {
  Matrix input;
  DType dtype;
  uint8_t* output;
  int64_t row_bytes;
  RowLayout layout;
  ErrorSink too_large;
};

struct DequantizeRows {
  Matrix input;  // Of bytes.
  RowLayout layout;
  void* output;
  DType dtype;
};

// A wheel instantiates these from rows.cuh, for the formats that it uses.
template <typename Format>
void launch_quantize_rows(const Gpu& gpu, const QuantizeRows& p, const Format& format);
template <typename Format>
void launch_dequantize_rows(const Gpu& gpu, const DequantizeRows& p, const Format& format);

}  // namespace oprack
