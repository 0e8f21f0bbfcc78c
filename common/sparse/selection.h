// Picks whole segments of a jagged tensor, any of them any number of times.
#pragma once

#include "sparse/offsets.h"
#include "sparse/segment_copy.h"

namespace oprack {

// Which input segment each output segment takes. The input is [keys, limit, parts] segments, and
// the output [keys, count, parts]: `indices` picks along the middle.
struct Picks {
  IndexView indices;
  int64_t count, limit;
  ErrorSink bad_index;  // Reports the position, the value and the limit.
  int64_t keys = 1, parts = 1;
  Divisor by_count = Divisor(count), by_parts = Divisor(parts);

  OPRACK_HOST_DEVICE int64_t inputs() const { return keys * limit * parts; }
  OPRACK_HOST_DEVICE int64_t outputs() const { return keys * count * parts; }

  // The input segment, or -1 if the index is bad.
  OPRACK_HOST_DEVICE int64_t operator[](int64_t output) const {
    const auto [whole, part] = by_parts.divide(output);
    const auto [key, at] = by_count.divide(whole);
    const int64_t index = fetch(indices, at);
    return in_range(index, limit) ? static_cast<int64_t>((key * limit + index) * parts + part) : -1;
  }

  OPRACK_HOST_DEVICE void report(int64_t output) const {
    const int64_t at = by_count.divide(by_parts.divide(output).quotient).rest;
    bad_index.report(at, indices[at], limit);
  }
};

// The lengths of the output segments, for a PrefixSum, which also stores them. `lengths` must have
// an entry to read, even if there is no input.
struct PickedLengths {
  Picks picks;
  Lengths lengths;
  IndexOutput output;  // May be null.

  OPRACK_HOST_DEVICE int64_t load(int64_t i) const {
    const int64_t input = picks[i], length = lengths.load(input < 0 ? 0 : input);
    return input < 0 ? -1 : length;
  }
  OPRACK_HOST_DEVICE int64_t accept(int64_t i, int64_t length) const {
    if (!in_range(length, lengths.limit + 1)) {
      picks[i] < 0 ? picks.report(i) : void(lengths.accept(picks[i], length));
      length = 0;
    }
    if (output.data != nullptr) output.set(i, length);
    return length;
  }
};

// Where segments start: offsets that begin with 0, or inclusive sums, which leave that out.
struct SegmentStarts {
  IndexView values;
  bool inclusive = false;

  OPRACK_HOST_DEVICE int64_t operator[](int64_t i) const {
    return inclusive && i == 0 ? 0 : fetch(values, i - inclusive);
  }
  OPRACK_HOST_DEVICE Range segment(int64_t i) const { return {(*this)[i], (*this)[i + 1]}; }
};

// A layout for segment_copy.h. Only the input segments that are picked are checked.
struct Selection {
  Picks picks;
  SegmentStarts input, output;
  int64_t segments, source_rows, rows;
  bool summed;  // Both offsets come from checked lengths, so only their ends can be bad.
  ErrorSink
      bad_input;  // An input segment, its first row and its end; if `summed`, the sum and the rows.
  ErrorSink bad_output;  // An output segment, its length and that of its input segment.
  ErrorSink bad_total;   // `rows`, and the rows that the segments have.

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const { return output[s]; }

  OPRACK_HOST_DEVICE Range source(int64_t s) const {
    const int64_t picked = picks[s], length = output.segment(s).size();
    if (picked < 0) return {};
    const Range run = input.segment(picked);
    return run.within(source_rows) && run.size() == length ? run : Range{};
  }

  OPRACK_HOST_DEVICE int64_t audits() const { return summed ? 1 : segments + 1; }
  OPRACK_HOST_DEVICE void audit(int64_t s) const {
    if (s == audits() - 1) {
      const Range all{output[0], output[segments]};
      const int64_t read = summed ? input[picks.inputs()] : 0;
      if (read > source_rows) return bad_input.report(read, source_rows);
      if (all.begin != 0 || all.end != rows) bad_total.report(rows, all.size());
      return;
    }
    const int64_t picked = picks[s];
    if (picked < 0) return picks.report(s);
    const Range run = input.segment(picked);
    if (!run.within(source_rows)) return bad_input.report(picked, run.begin, run.end);
    const int64_t length = output.segment(s).size();
    if (length != run.size()) bad_output.report(s, length, run.size());
  }
};

// The gradient of a selection: each row of `result` is the sum of the rows of `grad` that copied
// it.
struct SelectionGradient {
  Selection selection;
  const void* grad;
  void* result;
  int64_t width;
  DType dtype;

  // Where output segment `s` starts, or -1 unless it is sound and lies wholly inside `grad`.
  OPRACK_HOST_DEVICE int64_t first_row(int64_t s) const {
    const Range own = selection.output.segment(s);
    return own.within(selection.rows) && selection.source(s).size() > 0 ? own.begin : -1;
  }
  OPRACK_HOST_DEVICE uint32_t item_of(int64_t s) const {
    return first_row(s) < 0 ? selection.picks.inputs() : selection.picks[s];
  }
};

void launch_selection_offsets(const Gpu& gpu, const PrefixSum<Lengths>& input,
                              const PrefixSum<PickedLengths>& output);
void launch_selection_gradient(const Gpu& gpu, const SelectionGradient& gradient);

}  // namespace oprack
