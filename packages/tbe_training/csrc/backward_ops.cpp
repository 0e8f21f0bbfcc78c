// The backward's ops: the fused update, and the gradients that are handed to autograd instead.
#include "arguments.h"
#include "distinct_rows.h"
#include "sample_gradient.h"
#include "update.h"

namespace oprack {
namespace {

// Groups the lookups and updates their rows. With a `list`, into the rows' places in that list.
void run_update(Call& call, const Inputs& in, const Update& p, const StepStart& start,
                const DistinctRows* list = nullptr) {
  if (p.batch.lookups == 0) {
    return call.run([&] { start.advance(); }, [&](const auto& gpu) { launch_advance(gpu, start); });
  }
  call.check(GroupedLookups(p.tables, p.batch).fits(), "a backward cannot take ", p.batch.lookups,
             " ids in ", p.batch.bags, " bags over ", p.tables.total_rows,
             " rows; split the batch");
  call.run(
      [&] {
        const HostGroupedLookups grouped(p.tables, p.batch);
        if (list) list_rows_cpu(grouped, *list);
        update_cpu(p, grouped, start.next());
        start.advance();  // Last, so that a call without memory does not count.
      },
      [&](const auto& gpu) {
        const UpdateSchedule schedule(p, in.rising_widths);
        const GpuGroupedLookups grouped(gpu, p.tables, p.batch, schedule.partial_bytes, start);
        if (list) launch_list_rows(gpu, grouped, *list);
        for (const Sweep& sweep : schedule.sweeps) launch_sweep(gpu, p, grouped, sweep);
      });
}

void update(const Tensor& weights, const Tensor& features, const Numbers& layout,
            const Tensor& indices, const Tensor& offsets, int64_t pooling_mode, int64_t bounds_mode,
            const Tensor& hyperparameters, const Tensor& grad_output, int64_t optimizer,
            const OptionalTensor& state, const OptionalTensor& managed,
            const OptionalTensor& sample_weights, const Numbers& batch_sizes, const Numbers& widths,
            const OptionalTensor& managed_state, const OptionalTensor& state2,
            const OptionalTensor& managed_state2, const OptionalTensor& step,
            const OptionalTensor& rounding_state, const OptionalTensor& labels) {
  Call call(kModule, weights);
  Inputs in(call, {weights, features, layout, managed, labels},
            {indices, offsets, pooling_mode, bounds_mode, sample_weights, batch_sizes, widths});
  Update p{in.backward(grad_output, hyperparameters), static_cast<int>(optimizer)};
  const auto read_state = [&](State kind, const char* name, const OptionalTensor& near,
                              const OptionalTensor& rest) -> Store {
    if (kind == State::kNone) return {};
    call.check(near.has_value(), "the optimizer needs ", name);
    return kind == State::kPerRow
               ? checked_store(call, name, *near, {}, ScalarType::Float, in.tables.total_rows)
               : checked_store(call, name, *near, rest, ScalarType::Float, in.total_weights);
  };
  dispatch_optimizer(optimizer, [&]<typename Optimizer>() {
    p.first = read_state(Optimizer::kFirst, "momentum1", state, managed_state);
    p.second = read_state(Optimizer::kSecond, "momentum2", state2, managed_state2);
  });
  if (labels) {
    p.not_finite = call.warnings(
        "the gradient of row {0} of {s} is not finite; all such rows were left as they were");
  }
  const auto counter = [&](const OptionalTensor& tensor, const char* name) {
    return tensor ? checked_counter(call, *tensor, name) : nullptr;
  };
  run_update(call, in, p,
             {p.hyperparameters, counter(step, "iter"),
              reinterpret_cast<uint64_t*>(counter(rounding_state, "rounding_state"))});
}

// What SGD would add to each row: its gradient, at the learning rate of -1 that the module passes.
std::tuple<Tensor, Tensor> sparse_gradient(const Tensor& weights, const Tensor& features,
                                           const Numbers& layout, const Tensor& indices,
                                           const Tensor& offsets, int64_t pooling_mode,
                                           int64_t bounds_mode, const Tensor& hyperparameters,
                                           const Tensor& grad_output, int64_t capacity,
                                           const OptionalTensor& sample_weights,
                                           const Numbers& batch_sizes, const Numbers& widths) {
  Call call(kModule, weights);
  Inputs in(call, {weights, features, layout, std::nullopt, std::nullopt},
            {indices, offsets, pooling_mode, bounds_mode, sample_weights, batch_sizes, widths});
  const int64_t width = in.tables.max_width;
  call.check(in.total_weights == in.tables.total_rows * width,
             "a sparse gradient needs tables of one width");
  call.check(in_range(capacity, std::min(in.batch.lookups, in.tables.total_rows) + 1),
             "total_unique_indices is ", capacity, ", outside the possible range");
  Update p{in.backward(grad_output, hyperparameters)};
  const Tensor rows = call.empty({capacity}, ScalarType::Long);
  Tensor values = call.empty({capacity, width}, weights.scalar_type());
  torch::stable::zero_(values);
  p.tables.weights = {static_cast<char*>(values.mutable_data_ptr()), nullptr, INT64_MAX};
  const DistinctRows list{rows.mutable_data_ptr<int64_t>(), capacity,
                          call.errors("total_unique_indices is {0}, but {1} rows were looked up")};
  run_update(call, in, p, {p.hyperparameters}, &list);
  return {rows, values};
}

Tensor sample_gradient(const Tensor& weights, const Tensor& features, const Numbers& layout,
                       const Tensor& indices, const Tensor& offsets, int64_t pooling_mode,
                       int64_t bounds_mode, const Tensor& hyperparameters,
                       const Tensor& grad_output, const OptionalTensor& feature_requires_grad,
                       const OptionalTensor& managed, const Numbers& batch_sizes,
                       const Numbers& widths) {
  Call call(kModule, weights);
  Inputs in(call, {weights, features, layout, managed, std::nullopt},
            {indices, offsets, pooling_mode, bounds_mode, std::nullopt, batch_sizes, widths});
  const Tensor output = call.empty({in.batch.lookups}, ScalarType::Float);
  SampleGradient p{in.backward(grad_output, hyperparameters), {}, output.mutable_data_ptr<float>()};
  if (feature_requires_grad) {
    p.wanted = call.indices(*feature_requires_grad, "feature_requires_grad");
    call.check(feature_requires_grad->sizes().equals({in.tables.feature_count}),
               "feature_requires_grad must have shape [", in.tables.feature_count, "], but has ",
               ShapeOf{*feature_requires_grad});
  }
  call.run([&] { sample_gradient_cpu(p); },
           [&](const auto& gpu) { launch_sample_gradient(gpu, p); });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_tbe_update(Tensor(a!) weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor grad_output, int optimizer, Tensor(b!)? state, Tensor(c!)? managed=None, "
      "Tensor? sample_weights=None, SymInt[] batch_sizes=[], SymInt[] widths=[], "
      "Tensor(d!)? managed_state=None, Tensor(e!)? state2=None, Tensor(f!)? managed_state2=None, "
      "Tensor(g!)? step=None, Tensor(h!)? rounding_state=None, Tensor? labels=None) -> ()");
  m.def(
      "_tbe_sparse_gradient(Tensor weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor grad_output, SymInt capacity, Tensor? sample_weights, SymInt[] batch_sizes, "
      "SymInt[] widths) -> (Tensor, Tensor)");
  m.def(
      "_tbe_sample_gradient(Tensor weights, Tensor features, SymInt[] layout, Tensor indices, "
      "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
      "Tensor grad_output, Tensor? feature_requires_grad, Tensor? managed, SymInt[] batch_sizes, "
      "SymInt[] widths) -> Tensor");
}
OPRACK_IMPL("_tbe_update", update)
OPRACK_IMPL("_tbe_sparse_gradient", sparse_gradient)
OPRACK_IMPL("_tbe_sample_gradient", sample_gradient)

}  // namespace oprack
