#include "oprack/parallel.h"
#include "oprack/simd.h"
#include "owners_cpu.h"
#include "rows_cpu.h"
#include "sample_gradient.h"

namespace oprack {

void sample_gradient_cpu(const SampleGradient& p) {
  const Owners owners(p.batch);
  const Hyperparameters h = *p.hyperparameters;
  parallel_ranges(p.batch.lookups, p.tables.max_width, [&](int64_t begin, int64_t end) {
    std::fill(p.output + begin, p.output + end, 0.0f);
    ScratchRow scratch(p.tables.max_width);
    float* terms = scratch.data();
    const auto multiply = [&](uint32_t bag, Range range) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const auto product = p.product_of(bag, i);
        read_row(product.gradient, p.grad_dtype, product.width,
                 [&](int64_t c, float g) { terms[c] = h.clips ? h.clipped(g) : g; });
        read_row(product.weights, p.tables.dtype, product.width,
                 [&](int64_t c, float weight) { terms[c] *= weight; });
        p.output[i] = product.scale * sum_row(product.width, [&](int64_t c) { return terms[c]; });
      }
    };
    vectorized([&] { owners.each({begin, end}, multiply); });
  });
}

}  // namespace oprack
