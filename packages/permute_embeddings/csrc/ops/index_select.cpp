#include "oprack/ops/call.h"
#include "rows/row_select.h"
#include "sparse/inverse_index.h"

namespace oprack {
namespace {

using Counts = std::vector<int64_t>;

void run_forward(Call& call, const std::vector<RowSelect>& selects, const char* bad_index) {
  const ErrorSink sink = call.errors(bad_index);
  call.run([&] { select_rows_cpu(selects, sink); },
           [&](const auto& gpu) { launch_select_rows(gpu, selects, sink); });
}

void run_backward(Call& call, const std::vector<RowSelect>& selects) {
  int64_t picks = 0, rows = 0;
  for (const RowSelect& select : selects) picks += select.picks, rows += select.rows;
  call.check(std::max(picks, rows) < kMaxPicks,
             "a gradient needs fewer than 2^32 - 1 rows and indices");
  call.run([&] { add_selected_rows_cpu(selects); },
           [&](const auto& gpu) { launch_add_selected_rows(gpu, selects); });
}

// Takes the flat matrices to their flat selections, or with `backward`, the latter's gradient to
// the former's.
Tensor batch_select(Call& call, const Tensor& source, const Tensor& indices, const Counts& picks,
                    const Counts& rows, const Counts& columns, bool side_by_side, bool backward) {
  call.check(picks.size() == rows.size() && rows.size() == columns.size(),
             "input_num_indices, input_rows and input_columns hold ", picks.size(), ", ",
             rows.size(), " and ", columns.size(), " numbers");
  __int128 all_picks = 0, all_columns = 0, matrices = 0, selections = 0;
  for (size_t i = 0; i < picks.size(); ++i) {
    call.check(std::min({picks[i], rows[i], columns[i]}) >= 0, "input ", i,
               " has a negative size: ", picks[i], " indices, ", rows[i], " rows and ", columns[i],
               " columns");
    call.check(!side_by_side || picks[i] == picks[0],
               "with permute_output_dim_0_1, input_num_indices[", i, "] must be ", picks[0],
               " like the first, but is ", picks[i]);
    all_picks += picks[i];
    all_columns += columns[i];
    matrices += __int128{rows[i]} * columns[i];
    selections += __int128{picks[i]} * columns[i];
    call.check(std::max({all_picks, all_columns, matrices, selections}) <= INT64_MAX,
               "the sizes add up to more than int64 holds");
  }
  const int64_t expected = backward ? selections : matrices;
  call.check(source.numel() == expected, backward ? "grad" : "inputs", " has ", source.numel(),
             " elements, but its sizes add up to ", expected);
  IndexView next = call.indices(indices, "indices");
  call.check(indices.numel() == all_picks, "indices has ", indices.numel(),
             " entries, but input_num_indices adds up to ", static_cast<int64_t>(all_picks));
  const DType dtype = backward ? call.check_float_or_double(source, "grad") : DType::kOther;

  const Tensor result =
      call.empty({static_cast<int64_t>(backward ? matrices : selections)}, source.scalar_type());
  const char* from = static_cast<const char*>(call.data(source));
  char* to = static_cast<char*>(result.mutable_data_ptr());
  const int64_t size = source.element_size();
  std::vector<RowSelect> selects;
  for (size_t i = 0; i < picks.size(); ++i) {
    const int64_t width = columns[i] * size, stride = side_by_side ? all_columns * size : width;
    selects.push_back({from, to, backward ? stride : width, backward ? width : stride, width, next,
                       picks[i], rows[i], dtype});
    const int64_t matrix = rows[i] * width, selection = side_by_side ? width : picks[i] * width;
    from += backward ? selection : matrix;
    to += backward ? matrix : selection;
    next.data = static_cast<const char*>(next.data) + picks[i] * (next.wide ? 8 : 4);
  }
  backward
      ? run_backward(call, selects)
      : run_forward(call, selects, "index {1} of input {0} is {2}, a row that it does not have");
  return result;
}

Tensor batch_forward(const Tensor& inputs, const Tensor& indices, const Counts& picks,
                     const Counts& rows, const Counts& columns, bool side_by_side) {
  Call call("batch_index_select_dim0", inputs);
  return batch_select(call, inputs, indices, picks, rows, columns, side_by_side, false);
}

Tensor batch_backward(const Tensor& grad, const Tensor& indices, const Counts& picks,
                      const Counts& rows, const Counts& columns, bool side_by_side) {
  Call call("_batch_index_select_backward", grad);
  return batch_select(call, grad, indices, picks, rows, columns, side_by_side, true);
}

// With `rows`, this is the backward, and `sources` are the gradients of the selections.
std::vector<Tensor> group_select(const char* op, const std::vector<Tensor>& sources,
                                 const std::vector<Tensor>& indices, const Counts* rows) {
  if (sources.empty() && indices.empty()) return {};
  Call call(op, sources.empty() ? indices[0] : sources[0]);
  call.check(sources.size() == indices.size() && (!rows || rows->size() == indices.size()),
             "input_group holds ", sources.size(), " tensors, but indices_group ", indices.size());
  std::vector<Tensor> results;
  std::vector<RowSelect> selects;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Tensor& source = sources[i];
    const std::string at = "_group[" + std::to_string(i) + "]", name = "indices" + at;
    const int64_t source_rows = call.check_rows(source, ("input" + at).c_str());
    const IndexView view = call.indices(indices[i], name.c_str());
    call.check_rank(indices[i], name.c_str(), 1);
    const int64_t picks = indices[i].numel();
    call.check(!rows || (source_rows == picks && (*rows)[i] >= 0), "grad has shape ",
               ShapeOf{source}, ", but ", name, " has ", picks, " entries");
    const Matrix matrix = call.byte_rows(source);
    results.push_back(call.empty_rows(rows ? (*rows)[i] : picks, source));
    selects.push_back({static_cast<const char*>(matrix.data),
                       static_cast<char*>(results.back().mutable_data_ptr()), matrix.stride,
                       matrix.width, matrix.width, view, picks, rows ? (*rows)[i] : source_rows,
                       rows ? call.check_float_or_double(source, "grad") : DType::kOther});
  }
  rows ? run_backward(call, selects)
       : run_forward(call, selects,
                     "indices_group[{0}][{1}] is {2}, a row that its input does not have");
  return results;
}

std::vector<Tensor> group_forward(const std::vector<Tensor>& inputs,
                                  const std::vector<Tensor>& indices) {
  return group_select("group_index_select_dim0", inputs, indices, nullptr);
}

std::vector<Tensor> group_backward(const std::vector<Tensor>& grads,
                                   const std::vector<Tensor>& indices, const Counts& rows) {
  return group_select("_group_index_select_backward", grads, indices, &rows);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "batch_index_select_dim0(Tensor inputs, Tensor indices, SymInt[] input_num_indices, "
      "SymInt[] input_rows, SymInt[] input_columns, bool permute_output_dim_0_1=False) -> Tensor");
  m.def(
      "_batch_index_select_backward(Tensor grad, Tensor indices, SymInt[] input_num_indices, "
      "SymInt[] input_rows, SymInt[] input_columns, bool permute_output_dim_0_1) -> Tensor");
  m.def("group_index_select_dim0(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]");
  m.def(
      "_group_index_select_backward(Tensor[] grads, Tensor[] indices_group, SymInt[] rows) -> "
      "Tensor[]");
}
OPRACK_IMPL("batch_index_select_dim0", batch_forward)
OPRACK_IMPL("_batch_index_select_backward", batch_backward)
OPRACK_IMPL("group_index_select_dim0", group_forward)
OPRACK_IMPL("_group_index_select_backward", group_backward)

}  // namespace oprack
