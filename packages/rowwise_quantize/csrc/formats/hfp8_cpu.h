#pragma once

#include <span>

#include "formats/hfp8.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

template <typename From, typename To, typename Convert>
void convert_each(const Hfp8Cast& p, Convert convert) {
  parallel_ranges(p.count, 1, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      const From* from = static_cast<const From*>(p.input);
      std::transform(from + begin, from + end, static_cast<To*>(p.output) + begin, convert);
    });
  });
}

inline void encode_hfp8_cpu(const Hfp8Cast& p) {
  dispatch_float(p.dtype, [&]<typename T>() {
    convert_each<T, uint8_t>(p, [type = p.type](float value) { return type.encode(value); });
    if (!p.clamped.record) return;
    parallel_ranges(p.count, 1, [&](int64_t begin, int64_t end) {
      const std::span<const T> values(static_cast<const T*>(p.input) + begin, end - begin);
      int fit = true;
      vectorized([&] {
        for (const float value : values) fit &= p.fits(value);
      });
      if (!fit) std::ranges::for_each(values, [&](float value) { p.audit(value); });
    });
  });
}

inline void decode_hfp8_cpu(const Hfp8Cast& p) {
  convert_each<uint8_t, float>(p, [type = p.type](uint8_t code) { return type.decode(code); });
}

}  // namespace oprack
