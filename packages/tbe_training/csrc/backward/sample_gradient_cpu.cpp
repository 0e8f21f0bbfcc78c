#include "backward/sample_gradient.h"
#include "lookup/owners_cpu.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"
#include "tables/row_accessor_cpu.h"

namespace oprack {
namespace {

template <typename Rows>
void multiply_rows(const SampleGradient& p, const Rows& rows) {
  constexpr int64_t kTask = 512;  // Positions.
  const Owners owners(p.batch);
  const Hyperparameters h = *p.hyperparameters;
  const int64_t width = p.tables.max_width;
  parallel_with_scratch<float>(
      p.batch.lookups, kTask, width, width, [&](Range positions, float* terms) {
        std::fill(p.output + positions.begin, p.output + positions.end, 0.0f);
        const auto multiply = [&](uint32_t bag, Range range) {
          for (int64_t i = range.begin; i < range.end; ++i) {
            const auto product = p.product_of(rows, bag, i);
            read_row(product.gradient, p.grad_dtype, product.width,
                     [&](int64_t c, float g) { terms[c] = h.clips ? h.clipped(g) : g; });
            read_row(rows, product.weights, product.width,
                     [&](int64_t c, float weight) { terms[c] *= weight; });
            p.output[i] =
                product.scale * sum_row(product.width, [&](int64_t c) { return terms[c]; });
          }
        };
        vectorized([&] { owners.each(positions, multiply); });
      });
}

}  // namespace

void sample_gradient_cpu(const SampleGradient& p, const RowAccessor& accessor) {
  dispatch_rows(accessor, [&](const auto& rows) { multiply_rows(p, rows); });
}

}  // namespace oprack
