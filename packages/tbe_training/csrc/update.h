// The fused backward: sum each row's gradients in the order of its lookups, then update it once.
#pragma once

#include "batch.h"
#include "oprack/gpu.h"
#include "optimizers.h"

namespace oprack {

struct Update {
  Tables tables;
  Batch batch;
  Matrix grad;  // fp32 [batch.size, tables.total_width]
  float* weights;
  float* state;  // One value per row, if the optimizer has state.
  int64_t total_rows;
  const Hyperparameters* hyperparameters;
  OptimizerKind optimizer;

  // The row, counted over all tables, that a lookup trains: `total_rows` if none.
  OPRACK_HOST_DEVICE int64_t row_of(int64_t position, int64_t bag) const {
    if (bag < 0) return total_rows;
    const Feature& feature = feature_of(bag);
    if (feature.rows == 0) return total_rows;
    return feature.first_row + row_for(batch.indices[position], feature.rows);
  }
  OPRACK_HOST_DEVICE const Feature& feature_of(uint32_t bag) const {
    return tables.features[bag / static_cast<uint32_t>(batch.size)];
  }
  OPRACK_HOST_DEVICE const float* gradient_of(uint32_t bag) const {
    return grad.row<float>(bag % static_cast<uint32_t>(batch.size)) + feature_of(bag).first_column;
  }
  OPRACK_HOST_DEVICE float scale_of(uint32_t bag) const {
    return batch.mean ? batch.scale(batch.bag(bag)) : 1.0f;
  }
  OPRACK_HOST_DEVICE float* weights_of(const Feature& feature, int64_t row) const {
    return weights + feature.first_weight + (row - feature.first_row) * feature.width;
  }
};

// `lanes` threads hold a row, `slots` vectors each. A wider row is taken in several slabs.
struct UpdatePlan {
  int lanes, slots;
  int64_t slabs;
};

inline UpdatePlan plan_update(int64_t max_width, bool vectorized) {
  constexpr int kMaxSlots = 4;
  if (!vectorized) return {kWarp, kMaxSlots, ceil_div(max_width, kWarp * kMaxSlots)};
  const int64_t vectors = max_width / 4;
  const int slots = power_of_two_within(ceil_div(vectors, kWarp), 1, kMaxSlots);
  const int lanes = power_of_two_within(vectors, 4, kWarp);
  return {lanes, slots, ceil_div(vectors, lanes * slots)};
}

void update_cpu(const Update& update);
void launch_update(const Gpu& gpu, const Update& update);

}  // namespace oprack
