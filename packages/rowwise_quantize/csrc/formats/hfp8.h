// HFP8: a sign, and seven bits shared between exponent and mantissa. It has subnormals and -0, and
// every code is finite.
#pragma once

#include "oprack/codecs/rows.h"

namespace oprack {

class Hfp8 {
 public:
  // All its values must be normal in fp32. Magnitudes above `max_pos`, and NaN, become that.
  Hfp8(int exponent_bits, int bias, float max_pos)
      : shift_(16 + exponent_bits),
        rebias_((127 - bias) << 23),
        least_normal_(std::ldexp(1.0f, 1 - bias)),
        step_(std::ldexp(least_normal_, exponent_bits - 7)),
        inverse_step_(1 / step_),
        limit_(std::min(max_pos, decode(127))) {}

  OPRACK_HOST_DEVICE uint32_t encode(float value) const {
    const float magnitude = fabsf(value) < limit_ ? fabsf(value) : limit_;
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude);
    const uint32_t normal =
        (bits - rebias_ + (1 << (shift_ - 1)) - 1 + (bits >> shift_ & 1)) >> shift_;
    const uint32_t subnormal = round_to_code(magnitude * inverse_step_);
    return (magnitude < least_normal_ ? subnormal : normal) |
           (std::bit_cast<uint32_t>(value) >> 24 & 0x80);
  }

  OPRACK_HOST_DEVICE float decode(uint32_t code) const {
    const uint32_t bits = (code & 0x7f) << shift_;
    const float subnormal = (std::bit_cast<float>((code & 0x7f) | 0x4b000000) - 0x1p23f) * step_;
    const uint32_t magnitude = bits < 1 << 23 ? std::bit_cast<uint32_t>(subnormal) : bits + rebias_;
    return std::bit_cast<float>(magnitude | (code & 0x80) << 24);
  }

  OPRACK_HOST_DEVICE float limit() const { return limit_; }

 private:
  int shift_;  // From a code's bits to an fp32's.
  uint32_t rebias_;
  float least_normal_, step_, inverse_step_, limit_;
};

// Each value on its own, without a scale. `dtype` is that of the floats.
struct Hfp8Cast {
  Hfp8 type;
  const void* input;
  void* output;
  DType dtype;
  int64_t count;
  ErrorSink clamped;  // For a value that is further than a step past the limit, or NaN.

  OPRACK_HOST_DEVICE bool fits(float value) const { return fabsf(value) * 15 <= type.limit() * 16; }
  OPRACK_HOST_DEVICE void audit(float value) const {
    if (!fits(value)) clamped.report(std::bit_cast<uint32_t>(value));
  }
};

void launch_encode_hfp8(const Gpu& gpu, const Hfp8Cast& cast);
void launch_decode_hfp8(const Gpu& gpu, const Hfp8Cast& cast);

// Rows of HFP8, each multiplied by an fp32 factor that four bytes of zeros follow.
struct Hfp8RowFormat {
  static constexpr int kBits = 8, kScaleBytes = 8;
  Hfp8 type;

  struct Encoder {
    RowState state;
    uint64_t scale;
    Hfp8 type;

    OPRACK_HOST_DEVICE uint32_t operator()(float value) const {
      return type.encode(value * std::bit_cast<float>(uint32_t(scale)));
    }
  };
  struct Decoder {
    float factor;
    Hfp8 type;

    OPRACK_HOST_DEVICE float operator()(uint32_t code) const { return type.decode(code) / factor; }
  };

  OPRACK_HOST_DEVICE Encoder encoder(const Extremes& row) const {
    if (!row.finite()) return {RowState::kNotFinite, 0x7fc00000, type};
    const float factor = type.limit() / (1e-20f + std::bit_cast<float>(row.magnitude_bits()));
    return {RowState::kCoded, std::bit_cast<uint32_t>(factor), type};
  }
  OPRACK_HOST_DEVICE Decoder decoder(uint64_t scale) const {
    return {std::bit_cast<float>(uint32_t(scale)), type};
  }
};

}  // namespace oprack
