// The forward's op.
#include "arguments.h"
#include "lookup.h"

namespace oprack {
namespace {

std::tuple<Tensor, Tensor> lookup(
    const Tensor& weights, const Tensor& features, const Numbers& layout, const Tensor& indices,
    const Tensor& offsets, int64_t pooling_mode, int64_t bounds_mode, const Tensor& hyperparameters,
    const Tensor& bad_count, std::optional<ScalarType> output_dtype, const OptionalTensor& managed,
    const OptionalTensor& sample_weights, const std::optional<Numbers>& batch_sizes,
    const std::optional<Numbers>& widths, const OptionalTensor&, const OptionalTensor&, bool dense,
    const OptionalTensor& labels) {
  Call call(dense ? kDenseModule : kModule, weights);
  const Numbers none;
  const Inputs in(call, {weights, features, layout, managed, labels},
                  {indices, offsets, pooling_mode, bounds_mode, sample_weights,
                   batch_sizes ? *batch_sizes : none, widths ? *widths : none});
  const bool fatal = bounds_mode == kFatal;
  call.check(!fatal || !call.capturing(),
             "bounds_check_mode FATAL waits for the GPU, so it cannot be captured in a CUDA graph");
  call.check_dtype(hyperparameters, "hyperparameters", {ScalarType::Float});
  call.check(hyperparameters.is_contiguous() && hyperparameters.numel() <= kWarp,
             "hyperparameters has the wrong shape ", ShapeOf{hyperparameters});
  int64_t* const counted = checked_counter(call, bad_count, "bounds_check_warning");

  const Tensor output = call.empty(in.output_shape, output_dtype.value_or(ScalarType::Float));
  const Tensor snapshot = call.empty(hyperparameters.sizes(), ScalarType::Float);
  const auto sink = [&](const char* format) {
    return fatal                     ? call.errors(format)
           : bounds_mode == kWarning ? call.warnings(format)
                                     : ErrorSink{};
  };
  const Lookup problem{
      .tables = in.tables,
      .batch = in.batch,
      .output = static_cast<char*>(output.mutable_data_ptr()),
      .output_dtype = call.check_float(output, "output_dtype"),
      .snapshot = {hyperparameters.const_data_ptr<float>(), snapshot.mutable_data_ptr<float>(),
                   static_cast<int>(snapshot.numel())},
      .bad_id = sink(labels ? "indices[{0}] is {1}, outside [0, {2}), the rows of {s}"
                            : "indices[{0}] is {1}, outside [0, {2})"),
      .bad_offsets = sink("offsets give bag {0} the range [{1}, {2}); they must not decrease, and "
                          "must end at len(indices)"),
      .bad_count = bounds_mode == kWarning ? counted : nullptr};
  call.run([&] { lookup_cpu(problem); },
           [&](const auto& gpu) {
             in.batch.pooling == Pooling::kNone ? launch_sequence_lookup(gpu, problem)
                                                : launch_pooled_lookup(gpu, problem);
           });
  if (fatal) call.raise_findings();
  return {output, snapshot};
}

}  // namespace

// Exported programs hold this op: extend its schema only with defaulted arguments.
// Some of them pass `step` and `rounding_state`, which a lookup has no use for.
// The lists are optional because AOTInductor passes an empty one as None.
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_tbe_lookup(Tensor weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor(a!) bad_count, ScalarType? output_dtype, Tensor? managed=None, "
      "Tensor? sample_weights=None, SymInt[]? batch_sizes=None, SymInt[]? widths=None, "
      "Tensor(b!)? step=None, Tensor(c!)? rounding_state=None, bool dense=False, "
      "Tensor? labels=None) -> (Tensor, Tensor)");
}
OPRACK_IMPL("_tbe_lookup", lookup)

}  // namespace oprack
