// The gradient of the per-sample weights: each lookup's row times its bag's gradient.
#pragma once

#include "backward.h"
#include "oprack/gpu.h"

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

  OPRACK_HOST_DEVICE Product product_of(uint32_t bag, int64_t position) const {
    const Source source = source_of(bag, position);
    const Feature& feature = tables.features[source.feature];
    const int64_t row = batch.indices[position];
    if (!in_range(row, feature.rows) || (wanted.data && wanted[source.feature] == 0)) return {};
    return {tables.first_row_of(feature) + row * feature.width * float_bytes(tables.dtype),
            source.gradient, static_cast<int>(feature.width), source.scale};
  }
};

void sample_gradient_cpu(const SampleGradient& problem);
void launch_sample_gradient(const Gpu& gpu, const SampleGradient& problem);

}  // namespace oprack
