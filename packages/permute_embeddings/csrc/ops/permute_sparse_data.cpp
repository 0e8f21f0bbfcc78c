#include "ids/key_parts_cpu.h"
#include "sparse/ops/segment_copy.h"
#include "sparse/ops/selection.h"

namespace oprack {
namespace {

constexpr const char* kBadKey = "permute[{0}] is {1}, outside [0, {2})";

// `lengths` is [keys, batch]. `permuted` may be null.
Selection plan(Call& call, const Tensor& permute, const Tensor& lengths, int64_t keys,
               int64_t batch, int64_t rows, IndexOutput permuted) {
  const Picks picks = picks_of(call, permute, "permute", kBadKey, keys, /*keys=*/1,
                               std::max<int64_t>(ceil_div(batch, KeyParts::kBags), 1));
  const Lengths bags{call.indices(lengths, "lengths"), rows,
                     call.errors("lengths[{0}] is {1}, but values has {2} rows")};
  if (batch == 1) return make_selection(call, picks, bags, std::nullopt, permuted);

  const KeyParts parts{picks, bags, batch, call.scratch<int64_t>(picks.inputs()), permuted};
  call.run(
      [&] { with_pointer(bags.values, [&](const auto* data) { key_parts_cpu(parts, data); }); },
      [&](const auto& gpu) { launch_key_parts(gpu, parts); });
  const Lengths totals{{parts.totals, true},
                       rows,
                       call.errors("lengths add up to {1} or more, but values has {2} rows")};
  return make_selection(call, picks, totals, std::nullopt, {});
}

using Permuted = std::tuple<Tensor, Tensor, OptionalTensor>;

Permuted permute_keys(Call& call, const Tensor& permute, const Tensor& lengths, int64_t keys,
                      int64_t batch, Sizes lengths_shape, const Tensor& values,
                      const OptionalTensor& weights, std::optional<int64_t> sum) {
  const int64_t rows = call.check_rows(values, "values");
  check_weights(call, weights, rows, "values");
  const Tensor permuted = call.empty(lengths_shape, lengths.scalar_type());
  Selection selection = plan(call, permute, lengths, keys, batch, rows, index_output(permuted));
  size_selection(call, selection, sum, "permuted_lengths_sum",
                 "permuted_lengths_sum is {0}, but the lengths add up to {1}");
  return {permuted, select_rows(call, selection, values),
          weights ? std::optional(select_rows(call, selection, *weights)) : std::nullopt};
}

Permuted permute_1d(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                    const OptionalTensor& weights, std::optional<int64_t> sum) {
  Call call("permute_1D_sparse_data", values);
  return permute_keys(call, permute, lengths, lengths.numel(), 1, {permute.numel()}, values,
                      weights, sum);
}

Permuted permute_2d(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                    const OptionalTensor& weights, std::optional<int64_t> sum) {
  Call call("permute_2D_sparse_data", values);
  call.check_rank(lengths, "lengths", 2);
  const int64_t batch = lengths.size(1);
  return permute_keys(call, permute, lengths, lengths.size(0), batch, {permute.numel(), batch},
                      values, weights, sum);
}

Permuted permute_2d_flat(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                         int64_t stride, const OptionalTensor& weights,
                         std::optional<int64_t> sum) {
  Call call("permute_2D_sparse_data_input1D", values);
  const int64_t bags = lengths.numel();
  call.check(stride > 0 ? bags % stride == 0 : stride == 0 && bags == 0, "lengths has ", bags,
             " entries, which is no multiple of stride, ", stride);
  // An empty batch does not tell how many keys there are. Whichever are picked, they are empty.
  if (stride == 0) {
    call.check_dtype(permute, "permute", {ScalarType::Int, ScalarType::Long});
    return permute_keys(call, call.empty({0}, ScalarType::Int), lengths, 0, 0, {0}, values, weights,
                        sum);
  }
  return permute_keys(call, permute, lengths, bags / stride, stride, {permute.numel() * stride},
                      values, weights, sum);
}

Tensor backward(const Tensor& grad, const Tensor& permute, const Tensor& lengths, int64_t rows) {
  Call call("_permute_sparse_data_backward", grad);
  call.check_rank(lengths, "lengths", 2);
  call.check_not_negative(rows, "rows");
  return selection_gradient(
      call, plan(call, permute, lengths, lengths.size(0), lengths.size(1), rows, {}), grad);
}

Tensor expand_into_jagged_permute(const Tensor& permute, const Tensor& input_offset,
                                  const Tensor& output_offset, int64_t output_size) {
  Call call("expand_into_jagged_permute", permute);
  const IndexView input = call.offsets(input_offset, "input_offset");
  const Picks picks = picks_of(call, permute, "permute", kBadKey, input_offset.numel() - 1);
  call.check(output_offset.dim() == 1 && output_offset.numel() == picks.count + 1,
             "output_offset has shape ", ShapeOf{output_offset}, ", but permute has ", picks.count,
             " entries");
  call.check_not_negative(output_size, "output_size");
  const Selection selection{
      .picks = picks,
      .input = {input},
      .output = {call.indices(output_offset, "output_offset")},
      .segments = picks.count,
      .source_rows = picks.indices.wide ? INT64_MAX : int64_t{INT32_MAX} + 1,
      .rows = output_size,
      .bad_input =
          call.errors("input_offset puts segment {0} at [{1}, {2}), which is out of order or "
                      "beyond the dtype of permute"),
      .bad_output =
          call.errors("output_offset gives segment {0} {1} elements, but its source has {2}"),
      .bad_total = call.errors("output_offset must run from 0 to output_size, {0}, but spans {1}")};
  const Tensor output = call.empty({output_size}, permute.scalar_type());
  number_segments(call, output, selection);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "permute_1D_sparse_data(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, "
      "SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)");
  m.def(
      "permute_2D_sparse_data(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, "
      "SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)");
  m.def(
      "permute_2D_sparse_data_input1D(Tensor permute, Tensor lengths, Tensor values, SymInt "
      "stride, "
      "Tensor? weights=None, SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)");
  m.def(
      "_permute_sparse_data_backward(Tensor grad, Tensor permute, Tensor lengths, SymInt rows) "
      "-> Tensor");
  m.def(
      "expand_into_jagged_permute(Tensor permute, Tensor input_offset, Tensor output_offset, "
      "SymInt output_size) -> Tensor");
}
OPRACK_IMPL("permute_1D_sparse_data", permute_1d)
OPRACK_IMPL("permute_2D_sparse_data", permute_2d)
OPRACK_IMPL("permute_2D_sparse_data_input1D", permute_2d_flat)
OPRACK_IMPL("_permute_sparse_data_backward", backward)
OPRACK_IMPL("expand_into_jagged_permute", expand_into_jagged_permute)

}  // namespace oprack
