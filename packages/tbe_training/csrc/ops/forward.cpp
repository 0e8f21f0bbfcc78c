// The forward's op.
#include "forward/forward.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

template <typename... Cached>
std::tuple<Tensor, Tensor> forward(const TableArguments& tables, const BatchArguments& batch,
                                   const ForwardArguments& options, const Cached&... cache) {
  Call call(options.dense ? kDenseModule : kModule, tables.weights);
  const Inputs in(call, tables, batch, cache...);
  const Tensor& hyperparameters = options.hyperparameters;
  Lookup problem = checking_lookup(call, in.tables, in.batch, batch.bounds_mode, options.bad_count);
  call.check_dtype(hyperparameters, "hyperparameters", {ScalarType::Float});
  call.check(hyperparameters.is_contiguous() && hyperparameters.numel() <= kWarp,
             "hyperparameters has the wrong shape ", ShapeOf{hyperparameters});

  const Tensor output =
      call.empty(in.output_shape, options.output_dtype.value_or(ScalarType::Float));
  const Tensor snapshot = call.empty(hyperparameters.sizes(), ScalarType::Float);
  problem.output = static_cast<char*>(output.mutable_data_ptr());
  problem.output_dtype = call.check_float(output, "output_dtype");
  problem.snapshot = {hyperparameters.const_data_ptr<float>(), snapshot.mutable_data_ptr<float>(),
                      static_cast<int>(snapshot.numel())};
  call.run([&] { forward_cpu(problem, in.accessor()); },
           [&](const auto& gpu) { launch_forward(gpu, problem, in.accessor()); });
  if (batch.bounds_mode == kFatal) call.raise_errors();
  return {output, snapshot};
}

}  // namespace

// Exported programs hold `_tbe_forward`: extend its schema only with defaulted arguments.
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_tbe_forward(" TABLES_SCHEMA ", " BATCH_SCHEMA ", " FORWARD_SCHEMA
        ") -> (Tensor, Tensor)");
  m.def("_tbe_cached_forward(" TABLES_SCHEMA ", " BATCH_SCHEMA ", " FORWARD_SCHEMA ", " CACHE_SCHEMA
        ") -> (Tensor, Tensor)");
}
OPRACK_IMPL_GROUPS("_tbe_forward", forward<>)
OPRACK_IMPL_GROUPS("_tbe_cached_forward", forward<CacheArguments>)

}  // namespace oprack
