#include "sparse/ops/selection.h"

namespace oprack {
namespace {

constexpr const char* kBadIndex = "indices[{0}] is {1}, outside [0, {2})";
constexpr const char* kBadRows = "num_dense_output_rows is {0}, but the segments have {1} rows";

// Picks from each key's `batch_size` segments. Their lengths go to `picked_lengths`, if given.
Selection plan(Call& call, int64_t rows, const Tensor& lengths, const OptionalTensor& offsets,
               const Tensor& indices, int64_t batch_size, Tensor* picked_lengths) {
  const Lengths checked{call.indices(lengths, "lengths"), rows,
                        call.errors("lengths[{0}] is {1}, but values has {2} rows")};
  call.check_rank(lengths, "lengths", 1);
  const int64_t count = lengths.numel();
  call.check(batch_size > 0 ? count % batch_size == 0 : batch_size == 0 && count == 0,
             "lengths has ", count, " entries, which is no multiple of batch_size, ", batch_size);
  std::optional<IndexView> starts;
  if (offsets) {
    starts = call.indices(*offsets, "offsets");
    call.check(offsets->dim() == 1 && offsets->numel() == count + 1, "offsets has shape ",
               ShapeOf{*offsets}, ", but lengths has ", count, " entries");
  }
  const Picks picks = picks_of(call, indices, "indices", kBadIndex, batch_size,
                               batch_size > 0 ? count / batch_size : 1);
  if (picked_lengths) *picked_lengths = call.empty({picks.outputs()}, lengths.scalar_type());
  return make_selection(call, picks, checked, starts,
                        picked_lengths ? index_output(*picked_lengths) : IndexOutput{});
}

std::vector<Tensor> jagged_index_select(const Tensor& values, const Tensor& lengths,
                                        const Tensor& indices, std::optional<int64_t> rows) {
  Call call("jagged_index_select", values);
  Tensor picked_lengths;
  Selection selection = plan(call, call.check_rows(values, "values"), lengths, std::nullopt,
                             indices, lengths.numel(), &picked_lengths);
  size_selection(call, selection, rows, "num_dense_output_rows", kBadRows);
  return {select_rows(call, selection, values), picked_lengths};
}

std::vector<Tensor> keyed_select(const Tensor& values, const Tensor& lengths, const Tensor& offsets,
                                 const Tensor& indices, int64_t batch_size,
                                 const OptionalTensor& weights, std::optional<int64_t> sum) {
  Call call("keyed_jagged_index_select_dim1", values);
  const int64_t rows = call.check_rows(values, "values");
  check_weights(call, weights, rows, "values");
  Tensor picked_lengths;
  Selection selection = plan(call, rows, lengths, offsets, indices, batch_size, &picked_lengths);
  selection.bad_output = call.errors("lengths gives output bag {0} {1} values, but offsets {2}");
  size_selection(call, selection, sum, "selected_lengths_sum",
                 "selected_lengths_sum is {0}, but the lengths add up to {1}");
  std::vector<Tensor> results{select_rows(call, selection, values), picked_lengths};
  if (weights) results.push_back(select_rows(call, selection, *weights));
  return results;
}

Tensor select_by_offsets(const Tensor& values, const Tensor& indices, const Tensor& input_offsets,
                         const Tensor& output_offsets, std::optional<int64_t> rows) {
  Call call("jagged_index_select_2d_forward_v2", values);
  call.check_rank(input_offsets, "input_offsets", 1);
  Selection selection{
      .picks = picks_of(call, indices, "indices", kBadIndex, input_offsets.numel()),
      .input = {call.indices(input_offsets, "input_offsets"), true},
      .output = {call.indices(output_offsets, "output_offsets"), true},
      .segments = indices.numel(),
      .source_rows = call.check_rows(values, "values"),
      .bad_input =
          call.errors("input_offsets puts segment {0} at rows [{1}, {2}), which values does "
                      "not have"),
      .bad_output =
          call.errors("output_offsets gives segment {0} {1} rows, but its source has {2}")};
  call.check(output_offsets.dim() == 1 && output_offsets.numel() == indices.numel(),
             "output_offsets has shape ", ShapeOf{output_offsets}, ", but indices has ",
             ShapeOf{indices});
  size_selection(call, selection, rows, "num_dense_output_rows", kBadRows);
  return select_rows(call, selection, values);
}

Tensor select_backward(const Tensor& grad, const Tensor& lengths, const OptionalTensor& offsets,
                       const Tensor& indices, int64_t batch_size, int64_t rows) {
  Call call("_jagged_select_backward", grad);
  call.check_not_negative(rows, "rows");
  return selection_gradient(call, plan(call, rows, lengths, offsets, indices, batch_size, nullptr),
                            grad);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "jagged_index_select(Tensor values, Tensor lengths, Tensor indices, "
      "SymInt? num_dense_output_rows=None) -> Tensor[]");
  m.def(
      "jagged_index_select_2d_forward_v2(Tensor values, Tensor indices, Tensor input_offsets, "
      "Tensor output_offsets, SymInt? num_dense_output_rows=None) -> Tensor");
  m.def(
      "keyed_jagged_index_select_dim1(Tensor values, Tensor lengths, Tensor offsets, "
      "Tensor indices, SymInt batch_size, Tensor? weights=None, "
      "SymInt? selected_lengths_sum=None) -> Tensor[]");
  m.def(
      "_jagged_select_backward(Tensor grad, Tensor lengths, Tensor? offsets, Tensor indices, "
      "SymInt batch_size, SymInt rows) -> Tensor");
}
OPRACK_IMPL("jagged_index_select", jagged_index_select)
OPRACK_IMPL("jagged_index_select_2d_forward_v2", select_by_offsets)
OPRACK_IMPL("keyed_jagged_index_select_dim1", keyed_select)
OPRACK_IMPL("_jagged_select_backward", select_backward)

}  // namespace oprack
