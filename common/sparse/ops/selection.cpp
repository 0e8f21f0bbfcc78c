#include "sparse/ops/selection.h"

#include "sparse/ops/segment_copy.h"
#include "sparse/selection_cpu.h"

namespace oprack {

Picks picks_of(Call& call, const Tensor& indices, const char* name, const char* bad_index,
               int64_t limit, int64_t keys, int64_t parts) {
  const IndexView view = call.indices(indices, name);
  call.check_rank(indices, name, 1);
  return {view, indices.numel(), limit, call.errors(bad_index), keys, parts};
}

Selection make_selection(Call& call, const Picks& picks, const Lengths& lengths,
                         std::optional<IndexView> offsets, IndexOutput picked_lengths) {
  const int64_t inputs = picks.inputs(), outputs = picks.outputs();
  int64_t* sums = call.scratch<int64_t>(outputs + 1 + (offsets ? 0 : inputs + 1));
  const PrefixSum<Lengths> input{lengths, inputs, offsets ? nullptr : sums + outputs + 1};
  PrefixSum<PickedLengths> output{{picks, lengths, picked_lengths}, outputs, sums};
  if (inputs == 0) output.source.lengths.values = picks.indices;  // Read, but never used.
  call.run([&] { selection_offsets_cpu(input, output); },
           [&](const auto& gpu) { launch_selection_offsets(gpu, input, output); });
  return {.picks = picks,
          .input = {offsets.value_or(IndexView{input.offsets, true})},
          .output = {{sums, true}},
          .segments = outputs,
          .source_rows = lengths.limit,
          .summed = !offsets,
          .bad_input = call.errors(
              offsets ? "offsets puts segment {0} at rows [{1}, {2}), which values does not have"
                      : "lengths add up to {0}, but values has {1} rows")};
}

void size_selection(Call& call, Selection& selection, std::optional<int64_t> given,
                    const char* name, const char* mismatch) {
  const SegmentStarts& output = selection.output;
  const int64_t last = selection.segments - output.inclusive;
  selection.rows = last < 0 && !given ? 0 : call.given_or_read(given, name, output.values, last);
  selection.bad_total = call.errors(mismatch);
}

void check_weights(const Call& call, const OptionalTensor& weights, int64_t rows,
                   const char* values) {
  if (!weights) return;
  call.check(call.check_rows(*weights, "weights") == rows, "weights has shape ", ShapeOf{*weights},
             ", but ", values, " has ", rows, " rows");
}

Tensor select_rows(Call& call, const Selection& selection, const Tensor& source) {
  const Tensor output = call.empty_rows(selection.rows, source);
  copy_segments(call, output, source, row_bytes(source), selection);
  return output;
}

Tensor selection_gradient(Call& call, Selection selection, const Tensor& grad) {
  const DType dtype = call.check_float_or_double(grad, "grad");
  call.check(std::max(selection.segments, selection.picks.inputs()) <= kMaxPicks,
             "a gradient needs fewer than 2^32 segments");
  selection.rows = call.check_rows(grad, "grad");
  const Tensor result = call.empty_rows(selection.source_rows, grad);
  if (result.numel() == 0) return result;
  const SelectionGradient gradient{selection, call.data(grad), result.mutable_data_ptr(),
                                   result.numel() / selection.source_rows, dtype};
  call.run(
      [&] {
        dispatch_float_or_double(dtype, [&]<typename T>() { selection_gradient_cpu<T>(gradient); });
      },
      [&](const auto& gpu) { launch_selection_gradient(gpu, gradient); });
  return result;
}

}  // namespace oprack
