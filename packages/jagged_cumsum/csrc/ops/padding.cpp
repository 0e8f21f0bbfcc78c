#include "ops/fill.h"
#include "ops/levels.h"
#include "sparse/ops/segment_copy.h"

namespace oprack {
namespace {

template <typename Number>
Tensor pad(Call& call, const Tensor& values, const std::vector<Tensor>& offsets, Sizes max_lengths,
           Number padding_value, const char* bad_offset) {
  const int64_t rows = call.check_rows(values, "values");
  Padding layout{levels_of(call, offsets, "offsets", max_lengths, rows, bad_offset)};
  const Fill fill = fill_of(call, values.scalar_type(), padding_value);
  std::vector<int64_t> shape = values.sizes().vec();
  shape[0] = layout.level[0].nodes;
  shape.insert(shape.begin() + 1, max_lengths.begin(), max_lengths.end());
  const Tensor dense = call.empty(shape, values.scalar_type());
  layout.segments = dense.numel() == 0 ? 0 : shape[0] * layout.level[0].slots;
  copy_segments(call, dense, values, row_bytes(values), layout, fill);
  return dense;
}

Tensor jagged_to_padded_dense(const Tensor& values, const std::vector<Tensor>& offsets,
                              const std::vector<int64_t>& max_lengths, double padding_value) {
  Call call("jagged_to_padded_dense", values);
  check_depth(call, offsets, "offsets");
  call.check(max_lengths.size() == offsets.size(), "max_lengths holds ", max_lengths.size(),
             " lengths for ", offsets.size(), " offsets tensors");
  for (const int64_t length : max_lengths) call.check_not_negative(length, "one of max_lengths");
  return pad(call, values, offsets, max_lengths, padding_value,
             "offsets[{0}][{1}] is {2}, which is out of order or past the end");
}

Tensor pad_one_level(const char* op, const Tensor& values, const Tensor& offsets,
                     int64_t max_sequence_length, int64_t padding_value) {
  Call call(op, values);
  call.check_not_negative(max_sequence_length, "max_sequence_length");
  return pad(call, values, {offsets}, {max_sequence_length}, padding_value,
             "offsets[{1}] is {2}, which is out of order or past the end");
}

Tensor jagged_1d_to_dense(const Tensor& values, const Tensor& offsets, int64_t max_sequence_length,
                          int64_t padding_value) {
  return pad_one_level("jagged_1d_to_dense", values, offsets, max_sequence_length, padding_value);
}

Tensor jagged_2d_to_dense(const Tensor& values, const Tensor& offsets,
                          int64_t max_sequence_length) {
  return pad_one_level("jagged_2d_to_dense", values, offsets, max_sequence_length, 0);
}

// Unless `exact`, the offsets may end past `total`.
Tensor dense_to_jagged(const Tensor& dense, const std::vector<Tensor>& x_offsets,
                       std::optional<int64_t> total, bool exact) {
  Call call("dense_to_jagged", dense);
  check_depth(call, x_offsets, "x_offsets");
  const int64_t depth = x_offsets.size();
  call.check(dense.dim() > depth, "dense has shape ", ShapeOf{dense}, ", but x_offsets has ", depth,
             " levels");
  Unpadding layout{levels_of(call, x_offsets, "x_offsets", dense.sizes().slice(1, depth), INT64_MAX,
                             "x_offsets[{0}][{1}] is {2}, which is out of order or past the end")};
  call.check(layout.level[0].nodes == dense.size(0), "dense has shape ", ShapeOf{dense},
             ", but x_offsets[0] has ", layout.level[0].nodes, " segments");
  layout.segments = layout.last().nodes;
  layout.rows = call.given_or_read(total, "total_L", layout.last().offsets, layout.segments);
  if (exact) layout.bad_total = call.errors("total_L is {0}, but x_offsets ends at {1}");
  std::vector<int64_t> shape = dense.sizes().slice(depth).vec();
  shape[0] = layout.rows;
  const Tensor values = call.empty(shape, dense.scalar_type());
  copy_segments(call, values, dense, row_bytes(values), layout);
  return values;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
      "float padding_value=0.) -> Tensor");
  m.def(
      "jagged_1d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length, "
      "int padding_value) -> Tensor");
  m.def("jagged_2d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor");
  m.def(
      "_dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L, bool exact) -> Tensor");
}
OPRACK_IMPL("jagged_to_padded_dense", jagged_to_padded_dense)
OPRACK_IMPL("jagged_1d_to_dense", jagged_1d_to_dense)
OPRACK_IMPL("jagged_2d_to_dense", jagged_2d_to_dense)
OPRACK_IMPL("_dense_to_jagged", dense_to_jagged)

}  // namespace oprack
