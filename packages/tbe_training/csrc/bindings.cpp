// The two ops behind the Python module. They check all that the module's caller supplies, and
// trust the `features` table, which the module derives from its specs.
#include "lookup.h"
#include "oprack/call.h"
#include "update.h"

namespace oprack {
namespace {

constexpr const char* kModule = "SplitTableBatchedEmbeddingBagsCodegen";

// The values of the Python enums.
enum BoundsMode { kFatal, kWarning, kIgnore, kNoCheck };
enum PoolingMode { kSum, kMean };

// The positions in the `layout` argument.
enum Layout { kTotalWeights, kTotalRows, kTotalWidth, kMaxWidth, kWidthDivisor, kLayoutSize };

Tables checked_tables(const Call& call, const Tensor& weights, const Tensor& features,
                      const std::vector<int64_t>& layout) {
  call.check(layout.size() == kLayoutSize, "layout must hold ", int{kLayoutSize}, " numbers");
  call.check_dtype(weights, "weights", {ScalarType::Float});
  call.check(weights.is_contiguous() && weights.numel() == layout[kTotalWeights],
             "weights must be ", layout[kTotalWeights], " contiguous values, but have shape ",
             ShapeOf{weights});
  call.check_dtype(features, "features", {ScalarType::Long});
  call.check(features.is_contiguous() && features.dim() == 2 && features.size(0) > 0 &&
                 features.size(1) * sizeof(int64_t) == sizeof(Feature),
             "features has the wrong shape ", ShapeOf{features});
  return {static_cast<const Feature*>(features.const_data_ptr()), features.size(0),
          layout[kTotalWidth], layout[kMaxWidth],
          layout[kWidthDivisor] % 4 == 0 && aligned_to(kVectorBytes, weights.const_data_ptr())};
}

Batch checked_batch(Call& call, const Tables& tables, const Tensor& indices, const Tensor& offsets,
                    int64_t pooling_mode, int64_t bounds_mode) {
  call.check_rank(indices, "indices", 1);
  call.check_rank(offsets, "offsets", 1);
  const int64_t bags = offsets.numel() - 1;
  call.check(bags >= 0 && bags % tables.feature_count == 0, "offsets must have ",
             tables.feature_count, " * batch + 1 elements, but has ", offsets.numel());
  call.check(bags < UINT32_MAX, "offsets describes ", bags, " bags; the limit is 2^32 - 2");
  call.check(pooling_mode == kSum || pooling_mode == kMean, "unknown pooling_mode ", pooling_mode);
  call.check(in_range(bounds_mode, kNoCheck + 1), "unknown bounds_mode ", bounds_mode);
  return {.indices = call.indices(indices, "indices"),
          .offsets = call.indices(offsets, "offsets"),
          .size = bags / tables.feature_count,
          .bags = bags,
          .lookups = indices.numel(),
          .mean = pooling_mode == kMean,
          .last_bag_takes_rest = bounds_mode != kNoCheck};
}

const Hyperparameters* checked_hyperparameters(const Call& call, const Tensor& values) {
  call.check_dtype(values, "hyperparameters", {ScalarType::Float});
  call.check(values.is_contiguous() && values.numel() * sizeof(float) == sizeof(Hyperparameters),
             "hyperparameters has the wrong shape ", ShapeOf{values});
  return static_cast<const Hyperparameters*>(values.const_data_ptr());
}

std::tuple<Tensor, Tensor> lookup(const Tensor& weights, const Tensor& features,
                                  const std::vector<int64_t>& layout, const Tensor& indices,
                                  const Tensor& offsets, int64_t pooling_mode, int64_t bounds_mode,
                                  const Tensor& hyperparameters, const Tensor& bad_count,
                                  std::optional<ScalarType> output_dtype) {
  Call call(kModule, weights);
  const Tables tables = checked_tables(call, weights, features, layout);
  const Batch batch = checked_batch(call, tables, indices, offsets, pooling_mode, bounds_mode);
  call.check_dtype(bad_count, "bounds_check_warning", {ScalarType::Long});
  call.check(bad_count.numel() == 1, "bounds_check_warning must have one element");
  call.check(bounds_mode != kFatal || !call.capturing(),
             "bounds_check_mode FATAL waits for the GPU, so it cannot be captured in a CUDA graph");

  const auto sink = [&](const char* format) {
    return bounds_mode == kFatal     ? call.errors(format)
           : bounds_mode == kWarning ? call.warnings(format)
                                     : ErrorSink{};
  };
  const Tensor output =
      call.empty({batch.size, tables.total_width}, output_dtype.value_or(ScalarType::Float));
  const Tensor snapshot = call.empty(hyperparameters.sizes(), ScalarType::Float);
  const Lookup problem{
      .tables = tables,
      .batch = batch,
      .weights = weights.const_data_ptr<float>(),
      .output = output.mutable_data_ptr(),
      .output_dtype = call.check_float(output, "output_dtype"),
      .hyperparameters = checked_hyperparameters(call, hyperparameters),
      .snapshot = static_cast<Hyperparameters*>(snapshot.mutable_data_ptr()),
      .bad_id = sink("indices[{0}] is {1}, outside [0, {2})"),
      .bad_offsets = sink("offsets give bag {0} the range [{1}, {2}); they must not decrease, and "
                          "must end at len(indices)"),
      .bad_count = bounds_mode == kWarning ? bad_count.mutable_data_ptr<int64_t>() : nullptr};
  call.run([&] { lookup_cpu(problem); }, [&](const auto& gpu) { launch_lookup(gpu, problem); });
  if (bounds_mode == kFatal) call.raise_findings();
  return {output, snapshot};
}

void update(const Tensor& weights, const Tensor& features, const std::vector<int64_t>& layout,
            const Tensor& indices, const Tensor& offsets, int64_t pooling_mode, int64_t bounds_mode,
            const Tensor& hyperparameters, const Tensor& grad_output, int64_t optimizer,
            const std::optional<Tensor>& state) {
  Call call(kModule, weights);
  const Tables tables = checked_tables(call, weights, features, layout);
  const Batch batch = checked_batch(call, tables, indices, offsets, pooling_mode, bounds_mode);
  call.check_float(grad_output, "grad_output");
  call.check(grad_output.sizes().equals({batch.size, tables.total_width}), "grad_output has shape ",
             ShapeOf{grad_output}, ", unlike the output");
  const auto kind = static_cast<OptimizerKind>(optimizer);
  dispatch_optimizer(kind, [&]<typename Optimizer>() {
    if (!Optimizer::kHasState) return;
    call.check(state && state->is_contiguous() && state->numel() == layout[kTotalRows],
               "the optimizer state must be ", layout[kTotalRows], " contiguous values");
    call.check_dtype(*state, "the optimizer state", {ScalarType::Float});
  });
  if (batch.bags == 0 || batch.lookups == 0) return;

  const bool fp32 = grad_output.scalar_type() == ScalarType::Float;
  const Update problem{
      .tables = tables,
      .batch = batch,
      .grad = call.matrix(fp32 ? grad_output : call.converted(grad_output, ScalarType::Float)),
      .weights = weights.mutable_data_ptr<float>(),
      .state = state ? static_cast<float*>(state->mutable_data_ptr()) : nullptr,
      .total_rows = layout[kTotalRows],
      .hyperparameters = checked_hyperparameters(call, hyperparameters),
      .optimizer = kind};
  call.run([&] { update_cpu(problem); }, [&](const auto& gpu) { launch_update(gpu, problem); });
}

}  // namespace

// Exported programs hold `_tbe_lookup`: extend its schema only with defaulted arguments.
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_tbe_lookup(Tensor weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor(a!) bad_count, ScalarType? output_dtype) -> (Tensor, Tensor)");
  m.def(
      "_tbe_update(Tensor(a!) weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor grad_output, int optimizer, Tensor(b!)? state) -> ()");
}
OPRACK_IMPL("_tbe_lookup", lookup)
OPRACK_IMPL("_tbe_update", update)

}  // namespace oprack
