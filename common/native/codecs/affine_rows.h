// The row formats in which a code stands for `code * scale + bias`.
#pragma once

#include <cstring>

#include "oprack/codecs/rows.h"

namespace oprack {

template <int kBits>
struct AffineEncoder {
  RowState state;
  uint64_t scale = 0;
  float bias = 0, inverse = 0;

  OPRACK_HOST_DEVICE uint32_t operator()(float value) const {
    constexpr float kMost = (1 << kBits) - 1;
    const float steps = (value - bias) * inverse, positive = steps > 0 ? steps : 0;
    return round_to_code(positive < kMost ? positive : kMost);
  }
};

struct AffineDecoder {
  float scale, bias;

  OPRACK_HOST_DEVICE float operator()(uint32_t code) const {
    // A GPU converts integers at a fraction of the rate at which it adds.
    return fmaf(std::bit_cast<float>(code | 0x4b000000) - 0x1p23f, scale, bias);
  }
};

// 8-bit codes with an fp32 scale and bias.
struct Fused8Format {
  static constexpr int kBits = 8, kScaleBytes = 8;
  float epsilon = 0;  // Added to the range, unless that would move a code by half a step.

  OPRACK_HOST_DEVICE AffineEncoder<8> encoder(const Extremes& row) const {
    if (!row.finite()) return {RowState::kNotFinite, 0x7fc00000'7fc00000};
    const float bias = row.least(), range = row.greatest() - bias;
    if (std::isinf(range)) return {RowState::kTooLarge};
    const uint64_t scale =
        uint64_t{std::bit_cast<uint32_t>(bias)} << 32 | std::bit_cast<uint32_t>(range / 255);
    const float divisor = range > 512 * epsilon ? range + epsilon : range;
    return {RowState::kCoded, scale, bias, 255 / (divisor > 0x1p-120f ? divisor : 0x1p-120f)};
  }
  OPRACK_HOST_DEVICE AffineDecoder decoder(uint64_t scale) const {
    return {std::bit_cast<float>(uint32_t(scale)), std::bit_cast<float>(uint32_t(scale >> 32))};
  }
};

// Codes of 8, 4 or 2 bits with an fp16 scale and bias.
template <int kBitRate>
struct NBitFormat {
  static constexpr int kBits = kBitRate, kScaleBytes = 4;

  OPRACK_HOST_DEVICE AffineEncoder<kBits> encoder(const Extremes& row) const {
    if (!row.finite()) return {RowState::kNotFinite, 0x7e00'7e00};
    Half stored[2];
    stored[1] = row.least();
    const float bias = stored[1];
    stored[0] = (row.greatest() - bias) / ((1 << kBits) - 1);
    if (static_cast<float>(stored[0]) == 0) stored[0] = 1.0f;
    const float scale = stored[0];
    if (std::isinf(scale)) return {RowState::kTooLarge};
    uint32_t bytes;
    memcpy(&bytes, stored, kScaleBytes);
    return {RowState::kCoded, bytes, bias, 1 / scale};
  }
  OPRACK_HOST_DEVICE static AffineDecoder decoder(uint64_t scale) {
    Half stored[2];
    memcpy(static_cast<void*>(stored), &scale, kScaleBytes);
    return {stored[0], stored[1]};
  }
};

inline constexpr const char* kRowTooLarge =
    "row {0} is too large for its scale and bias, which would not be finite";

}  // namespace oprack
