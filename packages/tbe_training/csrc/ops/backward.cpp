// The backward's ops: the fused update, and the gradients that are handed to autograd instead.
#include "backward/sample_gradient.h"
#include "backward/update.h"
#include "ops/arguments.h"
#include "sort/distinct_rows_cpu.h"

namespace oprack {
namespace {

// Sorts the lookups by row and updates their rows. With a `list`, into the rows' places in that
// list.
void run_update(Call& call, const Inputs& in, const Update& p, const StepStart& start,
                const DistinctRows* list = nullptr) {
  if (p.batch.lookups == 0) {
    return call.run([&] { start.advance(); }, [&](const auto& gpu) { launch_advance(gpu, start); });
  }
  call.check(SortedLookups(p.tables, p.batch).fits(), "a backward cannot take ", p.batch.lookups,
             " ids in ", p.batch.bags, " bags over ", p.tables.total_rows,
             " rows; split the batch");
  call.run(
      [&] {
        const HostSortedLookups sorted(p.tables, p.batch);
        if (list) list_rows_cpu(sorted, *list);
        update_cpu(p, in.accessor(), sorted, start.next());
        start.advance();  // Last, so that a call without memory does not count.
      },
      [&](const auto& gpu) {
        const UpdateSchedule schedule(in.rising_widths, p.vectorizable(in.rows), p.batch.lookups);
        const GpuSortedLookups sorted(gpu, p.tables, p.batch, schedule.partial_bytes, start);
        if (list) launch_list_rows(gpu, sorted, *list);
        for (const Sweep& sweep : schedule.sweeps)
          launch_sweep(gpu, p, in.accessor(), sorted, sweep);
      });
}

template <typename... Cached>
void update(const TableArguments& tables, const BatchArguments& batch,
            const GradientArguments& gradient, const OptimizerArguments& state,
            const Cached&... cache) {
  Call call(kModule, tables.weights);
  Inputs in(call, tables, batch, cache...);
  Update p{in.backward(gradient), static_cast<int>(state.optimizer)};
  const auto read_state = [&](State kind, const char* name, const OptionalTensor& on_device,
                              const OptionalTensor& managed) -> Store {
    if (kind == State::kNone) return {};
    call.check(on_device.has_value(), "the optimizer needs ", name);
    return kind == State::kPerRow
               ? checked_store(call, name, *on_device, {}, ScalarType::Float, in.tables.total_rows)
               : checked_store(call, name, *on_device, managed, ScalarType::Float,
                               in.total_weights);
  };
  dispatch_optimizer(state.optimizer, [&]<typename Optimizer>() {
    in.rows.first =
        read_state(Optimizer::kFirst, "momentum1", state.momentum1, state.managed_momentum1);
    in.rows.second =
        read_state(Optimizer::kSecond, "momentum2", state.momentum2, state.managed_momentum2);
  });
  if (tables.labels) {
    p.not_finite = call.warnings(
        "the gradient of row {0} of {s} is not finite; all such rows were left as they were");
  }
  const auto counter = [&](const OptionalTensor& tensor, const char* name) {
    return tensor ? checked_counter(call, *tensor, name) : nullptr;
  };
  run_update(call, in, p,
             {p.hyperparameters, counter(state.step, "iter"),
              reinterpret_cast<uint64_t*>(counter(state.rounding_state, "rounding_state"))});
}

struct Capacity : ArgumentGroup {
  int64_t rows = next<int64_t>();
};

// What SGD would add to each row: its gradient, at the learning rate of -1 that the module passes.
std::tuple<Tensor, Tensor> sparse_gradient(const TableArguments& tables,
                                           const BatchArguments& batch,
                                           const GradientArguments& gradient,
                                           const Capacity& most) {
  Call call(kModule, tables.weights);
  Inputs in(call, tables, batch);
  const int64_t capacity = most.rows;
  const int64_t width = in.tables.max_width;
  call.check(in.total_weights == in.tables.total_rows * width,
             "a sparse gradient needs tables of one width");
  call.check(in_range(capacity, std::min(in.batch.lookups, in.tables.total_rows) + 1),
             "total_unique_indices is ", capacity, ", outside the possible range");
  Update p{in.backward(gradient)};
  const Tensor rows = call.empty({capacity}, ScalarType::Long);
  Tensor values = call.empty({capacity, width}, tables.weights.scalar_type());
  torch::stable::zero_(values);
  in.rows.weights = {static_cast<char*>(values.mutable_data_ptr()), nullptr, INT64_MAX};
  const DistinctRows list{rows.mutable_data_ptr<int64_t>(), capacity,
                          call.errors("total_unique_indices is {0}, but {1} rows were looked up")};
  run_update(call, in, p, {p.hyperparameters}, &list);
  return {rows, values};
}

struct WantedFeatures : ArgumentGroup {
  OptionalTensor flags = next<OptionalTensor>();
};

template <typename... Cached>
std::tuple<Tensor> sample_gradient(const TableArguments& tables, const BatchArguments& batch,
                                   const GradientArguments& gradient, const WantedFeatures& wanted,
                                   const Cached&... cache) {
  Call call(kModule, tables.weights);
  Inputs in(call, tables, batch, cache...);
  const Tensor output = call.empty({in.batch.lookups}, ScalarType::Float);
  SampleGradient p{in.backward(gradient), {}, output.mutable_data_ptr<float>()};
  if (const OptionalTensor& feature_requires_grad = wanted.flags) {
    p.wanted = call.indices(*feature_requires_grad, "feature_requires_grad");
    call.check(feature_requires_grad->sizes().equals({in.tables.feature_count}),
               "feature_requires_grad must have shape [", in.tables.feature_count, "], but has ",
               ShapeOf{*feature_requires_grad});
  }
  call.run([&] { sample_gradient_cpu(p, in.accessor()); },
           [&](const auto& gpu) { launch_sample_gradient(gpu, p, in.accessor()); });
  return output;
}

}  // namespace

#define BACKWARD_SCHEMA BATCH_SCHEMA ", " GRADIENT_SCHEMA
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_tbe_update(" CHANGED_TABLES_SCHEMA ", " BACKWARD_SCHEMA ", " OPTIMIZER_SCHEMA ") -> ()");
  m.def("_tbe_sparse_gradient(" TABLES_SCHEMA ", " BACKWARD_SCHEMA
        ", SymInt capacity) -> (Tensor, Tensor)");
  m.def("_tbe_sample_gradient(" TABLES_SCHEMA ", " BACKWARD_SCHEMA
        ", Tensor? feature_requires_grad) -> Tensor");
  m.def("_tbe_cached_update(" CHANGED_TABLES_SCHEMA ", " BACKWARD_SCHEMA ", " OPTIMIZER_SCHEMA
        ", " CACHE_SCHEMA ") -> ()");
  m.def("_tbe_cached_sample_gradient(" TABLES_SCHEMA ", " BACKWARD_SCHEMA
        ", Tensor? feature_requires_grad, " CACHE_SCHEMA ") -> Tensor");
}
OPRACK_IMPL_GROUPS("_tbe_update", update<>)
OPRACK_IMPL_GROUPS("_tbe_cached_update", update<CacheArguments>)
OPRACK_IMPL_GROUPS("_tbe_sparse_gradient", sparse_gradient)
OPRACK_IMPL_GROUPS("_tbe_sample_gradient", sample_gradient<>)
OPRACK_IMPL_GROUPS("_tbe_cached_sample_gradient", sample_gradient<CacheArguments>)

}  // namespace oprack
