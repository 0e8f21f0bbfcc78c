#include "lookup/ops/lookup.h"

#include "lookup/pinned.h"

namespace oprack {

int64_t* checked_counter(const Call& call, const Tensor& counter, const char* name) {
  call.check_dtype(counter, name, {ScalarType::Long});
  call.check_one_element(counter, name);
  return counter.mutable_data_ptr<int64_t>();
}

const Feature* checked_features(const Call& call, const Tensor& features) {
  call.check_dtype(features, "features", {ScalarType::Long});
  call.check(features.is_contiguous() && features.dim() == 2 && features.size(0) > 0 &&
                 features.size(1) * sizeof(int64_t) == sizeof(Feature),
             "features has the wrong shape ", ShapeOf{features});
  return static_cast<const Feature*>(features.const_data_ptr());
}

const char* checked_labels(const Call& call, const Tensor& labels, int64_t features) {
  call.check_dtype(labels, "labels", {ScalarType::Byte});
  call.check(labels.is_contiguous() && labels.numel() == features * kLabelBytes,
             "labels has the wrong shape ", ShapeOf{labels});
  return static_cast<const char*>(labels.const_data_ptr());
}

Batch checked_batch(Call& call, const Tables& tables, const Tensor& indices, const Tensor& offsets,
                    const OptionalTensor& sample_weights, int64_t pooling, int64_t bounds) {
  call.check_rank(indices, "indices", 1);
  call.check_rank(offsets, "offsets", 1);
  call.check(in_range(pooling, 3), "unknown pooling_mode ", pooling);
  call.check(in_range(bounds, kNoCheck + 1), "unknown bounds_mode ", bounds);
  const int64_t bags = offsets.numel() - 1, features = tables.feature_count;
  call.check(bags < UINT32_MAX, "offsets describes ", bags, " bags; the limit is 2^32 - 2");
  Batch batch{.indices = call.indices(indices, "indices"),
              .offsets = call.indices(offsets, "offsets"),
              .sample_weights = nullptr,
              .bags = bags,
              .lookups = indices.numel(),
              .size = bags / features,
              .slices = nullptr,
              .slice_count = static_cast<uint32_t>(features),
              .ranks = 1,
              .pooling = static_cast<Pooling>(pooling),
              .rest = bounds == kFatal     ? Rest::kLastBag
                      : bounds == kNoCheck ? Rest::kNoBag
                                           : Rest::kLastBagUnlessPadded};
  const bool pooled = batch.pooling != Pooling::kNone;
  call.check(pooled || tables.total_width == features * tables.max_width,
             "pooling_mode NONE needs tables of one width");
  if (sample_weights) {
    call.check(pooled, "per_sample_weights needs pooling_mode SUM or MEAN");
    call.check_float(*sample_weights, "per_sample_weights");
    call.check(sample_weights->sizes().equals({batch.lookups}), "per_sample_weights has shape ",
               ShapeOf{*sample_weights}, ", unlike indices, which has ", ShapeOf{indices});
    batch.sample_weights = call.floats(*sample_weights);
  }
  return batch;
}

std::vector<int64_t> fixed_output_shape(const Call& call, const Tables& tables,
                                        const Batch& batch) {
  call.check(batch.bags >= 0 && batch.bags % tables.feature_count == 0, "offsets must have ",
             tables.feature_count, " * batch + 1 elements, but has ", batch.bags + 1);
  if (batch.pooling == Pooling::kNone) return {batch.lookups, tables.max_width};
  return {batch.size, tables.total_width};
}

Lookup checking_lookup(Call& call, const Tables& tables, const Batch& batch, int64_t bounds_mode,
                       const Tensor& bad_count) {
  call.check(bounds_mode != kFatal || !call.capturing(),
             "bounds_check_mode FATAL waits for the GPU, so it cannot be captured in a CUDA graph");
  int64_t* const counted = checked_counter(call, bad_count, "bounds_check_warning");
  const auto sink = [&](const char* format) {
    return bounds_mode == kFatal     ? call.errors(format)
           : bounds_mode == kWarning ? call.warnings(format)
                                     : ErrorSink{};
  };
  return {
      .tables = tables,
      .batch = batch,
      .bad_id = sink(tables.labels ? "indices[{0}] is {1}, outside [0, {2}), the rows of {s}"
                                   : "indices[{0}] is {1}, outside [0, {2})"),
      .bad_offsets = sink("offsets give bag {0} the range [{1}, {2}); they must not decrease, and "
                          "must end at len(indices)"),
      .bad_padding = sink("indices[{0}] is {1}, but lies in the padding past the last offset"),
      .bad_count = bounds_mode == kWarning ? counted : nullptr};
}

Tensor pinned_empty(Call& call, const Tensor& like, Sizes sizes) {
  std::vector<int64_t> strides(sizes.size());
  int64_t count = 1, bytes = 0;
  for (size_t i = sizes.size(); i-- > 0;) {
    call.check_not_negative(sizes[i], "one of sizes");
    strides[i] = count;
    call.check(!__builtin_mul_overflow(count, sizes[i], &count) &&
                   !__builtin_mul_overflow(count, like.element_size(), &bytes),
               "the sizes come to more than 2^63 bytes");
  }
  if (!call.on_gpu() || count == 0) return call.empty(sizes, like.scalar_type());
  Tensor result;
  call.run([] {},
           [&](const auto& gpu) {
             bytes = count * like.element_size();
             void* memory = allocate_pinned(gpu, bytes);
             call.check(memory, kNoHostMemory, " Tried to pin ", bytes, " bytes");
             result = torch::stable::from_blob(memory, sizes, strides, like.device(),
                                               like.scalar_type(), &free_pinned);
           });
  return result;
}

}  // namespace oprack
