// What the bindings of a lookup share.
#pragma once

#include "lookup/lookup.h"
#include "oprack/ops/call.h"

namespace oprack {

// The values of the Python enum.
enum BoundsMode { kFatal, kWarning, kIgnore, kNoCheck };

int64_t* checked_counter(const Call& call, const Tensor& counter, const char* name);
const Feature* checked_features(const Call& call, const Tensor& features);
const char* checked_labels(const Call& call, const Tensor& labels, int64_t features);

// With a slice for each feature. Unless the caller replaces those, it must ask
// `fixed_output_shape`.
Batch checked_batch(Call& call, const Tables& tables, const Tensor& indices, const Tensor& offsets,
                    const OptionalTensor& sample_weights, int64_t pooling_mode,
                    int64_t bounds_mode);
std::vector<int64_t> fixed_output_shape(const Call& call, const Tables& tables, const Batch& batch);

// A lookup without an output, which reports and counts bad input as `bounds_mode` asks. With
// kFatal, `call.raise_errors()` must follow the kernels.
Lookup checking_lookup(Call& call, const Tables& tables, const Batch& batch, int64_t bounds_mode,
                       const Tensor& bad_count);

// Uninitialized pinned host memory, as a tensor of the GPU and dtype of `like`. Being a CUDA
// tensor, it is read and written in stream order by every torch op. On the CPU it is an ordinary
// tensor.
Tensor pinned_empty(Call& call, const Tensor& like, Sizes sizes);

}  // namespace oprack
