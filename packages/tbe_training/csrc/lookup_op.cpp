// The forward's op.
#include "arguments.h"
#include "lookup.h"

namespace oprack {
namespace {

int64_t* checked_counter(const Call& call, const Tensor& counter, const char* name) {
  call.check_dtype(counter, name, {ScalarType::Long});
  call.check_one_element(counter, name);
  return counter.mutable_data_ptr<int64_t>();
}

std::tuple<Tensor, Tensor> lookup(
    const Tensor& weights, const Tensor& features, const Numbers& layout, const Tensor& indices,
    const Tensor& offsets, int64_t pooling_mode, int64_t bounds_mode, const Tensor& hyperparameters,
    const Tensor& bad_count, std::optional<ScalarType> output_dtype, const OptionalTensor& managed,
    const OptionalTensor& sample_weights, const std::optional<Numbers>& batch_sizes,
    const std::optional<Numbers>& widths, const OptionalTensor& step,
    const OptionalTensor& rounding_state, bool dense) {
  Call call(dense ? kDenseModule : kModule, weights);
  const Numbers none;
  const Inputs in(call, {weights, features, layout, managed},
                  {indices, offsets, pooling_mode, bounds_mode, sample_weights,
                   batch_sizes ? *batch_sizes : none, widths ? *widths : none});
  const bool fatal = bounds_mode == kFatal;
  call.check(!fatal || !call.capturing(),
             "bounds_check_mode FATAL waits for the GPU, so it cannot be captured in a CUDA graph");
  call.check_dtype(hyperparameters, "hyperparameters", {ScalarType::Float});
  const int64_t count = hyperparameters.numel();
  call.check(hyperparameters.is_contiguous() &&
                 (step || rounding_state ? count == kHyperparameters : count <= kHyperparameters),
             "hyperparameters has the wrong shape ", ShapeOf{hyperparameters});
  int64_t* const counted = checked_counter(call, bad_count, "bounds_check_warning");

  const Tensor output = call.empty(in.output_shape, output_dtype.value_or(ScalarType::Float));
  const Tensor snapshot = call.empty(hyperparameters.sizes(), ScalarType::Float);
  const StepStart start{
      hyperparameters.const_data_ptr<float>(), snapshot.mutable_data_ptr<float>(),
      static_cast<int>(count), step ? checked_counter(call, *step, "iter") : nullptr,
      reinterpret_cast<uint64_t*>(
          rounding_state ? checked_counter(call, *rounding_state, "rounding_state") : nullptr)};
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
      .start = fatal ? StepStart{} : start,  // A refused step must not count.
      .bad_id = sink("indices[{0}] is {1}, outside [0, {2})"),
      .bad_offsets = sink("offsets give bag {0} the range [{1}, {2}); they must not decrease, and "
                          "must end at len(indices)"),
      .bad_count = bounds_mode == kWarning ? counted : nullptr};
  call.run([&] { lookup_cpu(problem); },
           [&](const auto& gpu) {
             in.batch.pooling == Pooling::kNone ? launch_sequence_lookup(gpu, problem)
                                                : launch_pooled_lookup(gpu, problem);
           });
  if (fatal) {
    call.raise_findings();
    call.run([&] { start.run(); }, [&](const auto& gpu) { launch_step_start(gpu, start); });
  }
  return {output, snapshot};
}

}  // namespace

// Exported programs hold this op: extend its schema only with defaulted arguments.
// The lists are optional because AOTInductor passes an empty one as None.
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_tbe_lookup(Tensor weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor(a!) bad_count, ScalarType? output_dtype, Tensor? managed=None, "
      "Tensor? sample_weights=None, SymInt[]? batch_sizes=None, SymInt[]? widths=None, "
      "Tensor(b!)? step=None, Tensor(c!)? rounding_state=None, bool dense=False) "
      "-> (Tensor, Tensor)");
}
OPRACK_IMPL("_tbe_lookup", lookup)

}  // namespace oprack
