// The forward's op.
#include "forward/lookup.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

std::tuple<Tensor, Tensor> forward(const TableArguments& tables, const BatchArguments& batch,
                                   const ForwardArguments& options) {
  Call call(options.dense ? kDenseModule : kModule, tables.weights);
  const Inputs in(call, tables, batch);
  const Tensor& hyperparameters = options.hyperparameters;
  const int64_t bounds_mode = batch.bounds_mode;
  const bool fatal = bounds_mode == kFatal;
  call.check(!fatal || !call.capturing(),
             "bounds_check_mode FATAL waits for the GPU, so it cannot be captured in a CUDA graph");
  call.check_dtype(hyperparameters, "hyperparameters", {ScalarType::Float});
  call.check(hyperparameters.is_contiguous() && hyperparameters.numel() <= kWarp,
             "hyperparameters has the wrong shape ", ShapeOf{hyperparameters});
  int64_t* const counted = checked_counter(call, options.bad_count, "bounds_check_warning");

  const Tensor output =
      call.empty(in.output_shape, options.output_dtype.value_or(ScalarType::Float));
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
      .bad_id = sink(tables.labels ? "indices[{0}] is {1}, outside [0, {2}), the rows of {s}"
                                   : "indices[{0}] is {1}, outside [0, {2})"),
      .bad_offsets = sink("offsets give bag {0} the range [{1}, {2}); they must not decrease, and "
                          "must end at len(indices)"),
      .bad_padding = sink("indices[{0}] is {1}, but lies in the padding past the last offset"),
      .bad_count = bounds_mode == kWarning ? counted : nullptr};
  call.run([&] { lookup_cpu(problem, in.rows); },
           [&](const auto& gpu) {
             in.batch.pooling == Pooling::kNone ? launch_sequence_lookup(gpu, problem, in.rows)
                                                : launch_pooled_lookup(gpu, problem, in.rows);
           });
  if (fatal) call.raise_errors();
  return {output, snapshot};
}

}  // namespace

// Exported programs hold this op: extend its schema only with defaulted arguments.
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_tbe_forward(" TABLES_SCHEMA ", " BATCH_SCHEMA ", " FORWARD_SCHEMA
        ") -> (Tensor, Tensor)");
}
OPRACK_IMPL_GROUPS("_tbe_forward", forward)

}  // namespace oprack
