// Sums and products of a jagged tensor x and a padded dense one y.
#include "copy/arithmetic_cpu.h"
#include "ops/levels.h"
#include "sparse/ops/segment_copy.h"

namespace oprack {
namespace {

Levels checked_levels(Call& call, const Tensor& x_values, const std::vector<Tensor>& x_offsets,
                      const Tensor& y) {
  call.check_float_or_double(x_values, "x_values");
  call.check_dtype(y, "y", {x_values.scalar_type()});
  const int64_t rows = call.check_rows(x_values, "x_values"), depth = x_offsets.size();
  check_depth(call, x_offsets, "x_offsets");
  call.check(y.dim() > depth && y.sizes().slice(depth + 1).equals(x_values.sizes().slice(1)),
             "y has shape ", ShapeOf{y}, ", but x_values has ", ShapeOf{x_values},
             " and x_offsets has ", depth, " levels");
  const Levels levels =
      levels_of(call, x_offsets, "x_offsets", y.sizes().slice(1, depth), rows,
                "x_offsets[{0}][{1}] is {2}, which is out of order or past the end");
  call.check(levels.level[0].nodes == y.size(0), "y has shape ", ShapeOf{y},
             ", but x_offsets[0] has ", levels.level[0].nodes, " segments");
  return levels;
}

template <typename Layout>
Tensor combine(Call& call, const Tensor& operand, const Tensor& source, int64_t row_bytes,
               const Layout& layout, bool multiplies) {
  const Tensor output = call.empty(operand.sizes(), operand.scalar_type());
  const SegmentArithmetic job{describe_copy(call, output, source, row_bytes), call.data(operand),
                              to_dtype(output.scalar_type()), multiplies};
  call.run(
      [&] {
        dispatch_float_or_double(job.dtype,
                                 [&]<typename T>() { segment_arithmetic_cpu<T>(job, layout); });
      },
      [&](const auto& gpu) { launch_segment_arithmetic(gpu, job, layout); });
  return output;
}

template <bool kMultiplies>
Tensor to_jagged(const Tensor& x_values, const std::vector<Tensor>& x_offsets, const Tensor& y) {
  Call call(
      kMultiplies ? "jagged_dense_elementwise_mul" : "jagged_dense_elementwise_add_jagged_output",
      x_values);
  Unpadding layout{checked_levels(call, x_values, x_offsets, y)};
  layout.segments = layout.last().nodes;
  layout.rows = x_values.size(0);
  return combine(call, x_values, y, row_bytes(x_values), layout, kMultiplies);
}

Tensor to_dense(const Tensor& x_values, const std::vector<Tensor>& x_offsets, const Tensor& y) {
  Call call("jagged_dense_elementwise_add", x_values);
  Padding layout{checked_levels(call, x_values, x_offsets, y)};
  layout.segments = y.numel() == 0 ? 0 : y.size(0) * layout.level[0].slots;
  return combine(call, y, x_values, row_bytes(x_values), layout, false);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("jagged_dense_elementwise_add(Tensor x_values, Tensor[] x_offsets, Tensor y) -> Tensor");
  m.def(
      "_jagged_dense_elementwise_add_jagged_output(Tensor x_values, Tensor[] x_offsets, Tensor y) "
      "-> Tensor");
  m.def("_jagged_dense_elementwise_mul(Tensor x_values, Tensor[] x_offsets, Tensor y) -> Tensor");
}
OPRACK_IMPL("jagged_dense_elementwise_add", to_dense)
OPRACK_IMPL("_jagged_dense_elementwise_add_jagged_output", to_jagged<false>)
OPRACK_IMPL("_jagged_dense_elementwise_mul", to_jagged<true>)

}  // namespace oprack
