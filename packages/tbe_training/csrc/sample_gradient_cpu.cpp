#include "oprack/parallel.h"
#include "oprack/simd.h"
#include "owners_cpu.h"
#include "rows_cpu.h"
#include "sample_gradient.h"

namespace oprack {

void sample_gradient_cpu(const SampleGradient& p) {
  constexpr int64_t kTask = 512;  // Positions.
  const Owners owners(p.batch);
  const Hyperparameters h = *p.hyperparameters;
  const int64_t width = p.tables.max_width;
  parallel_with_scratch<float>(
      p.batch.lookups, kTask, width, width, [&](Range positions, float* terms) {
        std::fill(p.output + positions.begin, p.output + positions.end, 0.0f);
        const auto multiply = [&](uint32_t bag, Range range) {
          for (int64_t i = range.begin; i < range.end; ++i) {
            const auto product = p.product_of(bag, i);
            read_row(product.gradient, p.grad_dtype, product.width,
                     [&](int64_t c, float g) { terms[c] = h.clips ? h.clipped(g) : g; });
            read_row(product.weights, p.tables.dtype, product.width,
                     [&](int64_t c, float weight) { terms[c] *= weight; });
            p.output[i] =
                product.scale * sum_row(product.width, [&](int64_t c) { return terms[c]; });
          }
        };
        vectorized([&] { owners.each(positions, multiply); });
      });
}

}  // namespace oprack
