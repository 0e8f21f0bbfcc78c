// The gradient of the per-sample weights: each lookup's row times its bag's gradient.
#pragma once

#include "backward/backward.h"
#include "oprack/gpu.h"
#include "tables/row_accessor.h"

namespace oprack {

struct SampleGradient : Backward {
  IndexView wanted;  // Per feature, if given.
  float* output;

  // The two rows of a dot product.
  struct Product {
    const char* weights = nullptr;
    const char* gradient = nullptr;
    int width = 0;  // 0 where the result is 0.
    float scale = 0;
  };

  template <typename Rows>
  OPRACK_HOST_DEVICE Product product_of(const Rows& rows, uint32_t bag, int64_t position) const {
    const Source source = source_of(bag, position);
    const Feature& feature = tables.features[source.feature];
    const int64_t id = batch.indices[position];
    if (!in_range(id, feature.rows) || (wanted.data && wanted[source.feature] == 0)) return {};
    return {rows.table(feature).find(id, position), source.gradient,
            static_cast<int>(feature.width), source.scale};
  }
};

void sample_gradient_cpu(const SampleGradient& problem, const RowAccessor& rows);
void launch_sample_gradient(const Gpu& gpu, const SampleGradient& problem, const RowAccessor& rows);

}  // namespace oprack
