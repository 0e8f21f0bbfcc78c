#include "quantize/scales.h"

#include "oprack/codecs/fp8_cpu.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

void find_scales_cpu(const FindScales& p) {
  const int64_t rows = p.counted_rows(), width = p.input.width;
  std::vector<float> amax(p.by_column ? width : 1);
  std::mutex mutex;
  dispatch_float(p.input_dtype, [&]<typename T>() {
    const T* values = p.input.row<T>(0);
    parallel_ranges(
        p.by_column ? rows : rows * width, amax.size(), [&](int64_t begin, int64_t end) {
          std::vector<float> own(amax.size());
          vectorized([&] {
            if (!p.by_column) own[0] = largest_magnitude(values + begin, end - begin);
            for (int64_t row = begin; p.by_column && row < end; ++row) {
              std::transform(own.begin(), own.end(), values + row * width, own.begin(),
                             [](float most, float x) { return std::max(most, std::abs(x)); });
            }
          });
          const std::lock_guard lock(mutex);
          std::ranges::transform(amax, own, amax.begin(), std::ranges::max);
        });
  });
  for (size_t i = 0; i < amax.size(); ++i) p.set(i, amax[i]);
}

}  // namespace oprack
