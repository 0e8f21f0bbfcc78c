// MXFP4 of the OCP's Microscaling Formats: E2M1 codes, and a power of two as the group's scale.
#pragma once

#include "oprack/codecs/rows.h"

namespace oprack {

struct Mx4Format {
  static constexpr int kBits = 4, kScaleBytes = 1;
  static constexpr uint32_t kNan = 255;
  // Added to the bits of the largest magnitude, before its exponent is taken.
  uint32_t rounding = 0;

  struct Encoder {
    RowState state;
    uint64_t scale;
    float inverse = 0;

    // Ties go away from zero.
    OPRACK_HOST_DEVICE uint32_t operator()(float value) const {
      const float scaled = fabsf(value) * inverse;
      const uint32_t normal = (std::bit_cast<uint32_t>(scaled) - (126 << 23) + (1 << 21)) >> 22;
      const uint32_t small = (scaled >= 0.25f) + (scaled >= 0.75f);
      return (scaled < 1   ? small
              : normal < 7 ? normal
                           : 7) |
             (std::bit_cast<uint32_t>(value) >> 28 & 8);
    }
  };
  struct Decoder {
    float factor;

    OPRACK_HOST_DEVICE float operator()(uint32_t code) const {
      const uint32_t index = code & 7;
      const uint32_t bits = index < 2 ? index * (126 << 23) : (index << 22) + (126 << 23);
      return std::bit_cast<float>(bits | (code & 8) << 28) * factor;
    }
  };

  OPRACK_HOST_DEVICE Encoder encoder(const Extremes& group) const {
    if (!group.finite()) return {RowState::kNotFinite, kNan};
    const int exponent = (group.magnitude_bits() + rounding) >> 23;
    const uint32_t scale = exponent < 2 ? 0 : exponent > 254 ? 252 : exponent - 2;
    return {RowState::kCoded, scale, std::bit_cast<float>((254 - scale) << 23)};
  }
  OPRACK_HOST_DEVICE Decoder decoder(uint64_t scale) const {
    // The half bit makes NaN of the greatest exponent, and 2^-127 of the least.
    const uint32_t half = scale == 0 || scale == kNan ? 1 << 22 : 0;
    return {std::bit_cast<float>(uint32_t(scale) << 23 | half)};
  }
};

}  // namespace oprack
