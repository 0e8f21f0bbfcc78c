// What every backward kernel starts from: the batch, and the gradient of its output.
#pragma once

#include "lookup/batch.h"
#include "optimizers/hyperparameters.h"

namespace oprack {

// The part of the output's gradient that one lookup receives.
struct Source {
  uint32_t feature;
  const char* gradient;
  float scale;  // From the pooling; the sample weight comes on top.
};

struct Backward {
  Tables tables;
  Batch batch;
  const char* grad;  // Aligned for vectors wherever the tables are.
  DType grad_dtype;
  int64_t grad_stride;
  const Hyperparameters* hyperparameters;

  // `position` matters only without pooling.
  OPRACK_HOST_DEVICE Source source_of(uint32_t bag, int64_t position) const {
    const uint32_t slice = batch.slice_of(bag), feature = batch.feature_of(slice);
    const int64_t at = batch.pooling == Pooling::kNone
                           ? position * grad_stride
                           : batch.output_of(bag, slice, tables.features[feature], grad_stride);
    return {feature, grad + at * float_bytes(grad_dtype), batch.scale_of(bag)};
  }
};

}  // namespace oprack
