#include "quantize/cast.h"

#include "oprack/codecs/fp8_cpu.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"
#include "quantize/int8_cpu.h"

namespace oprack {
namespace {

template <CastRule kRule, typename T>
void cast_span(const Cast& p, int64_t row, int64_t begin, int64_t end) {
  const T* input = p.input.row<T>(row);
  const T* other = kRule == kInt8OfSiluMul ? p.other.row<T>(row) : input;
  uint8_t* output = p.output + row * p.input.width;
  const float first = p.factor<kRule>(0);
  for (int64_t i = begin; i < end; ++i) {
    const float factor = kRule == kFp8ByColumn ? p.factor<kRule>(i) : first;
    const float value = Cast::rescale<kRule>(input[i], other[i], factor);
    output[i] = gives_int8(kRule) ? to_int8(value) : to_fp8(value);
  }
}

}  // namespace

void cast_cpu(const Cast& p) {
  const int64_t width = p.input.width;
  dispatch_float(p.input_dtype, [&]<typename T>() {
    dispatch_rule(p.rule, [&]<CastRule kRule>() {
      parallel_ranges(p.input.rows * width, 1, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin / width; row * width < end; ++row) {
          const int64_t first = row * width;
          vectorized([&] {
            cast_span<kRule, T>(p, row, clamp(begin - first, 0, width),
                                clamp(end - first, 0, width));
          });
        }
      });
    });
  });
}

}  // namespace oprack
