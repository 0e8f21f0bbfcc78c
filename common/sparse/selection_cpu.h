// The CPU kernels of selection.h.
#pragma once

#include "oprack/simd_cpu.h"
#include "sparse/inverse_index_cpu.h"
#include "sparse/offsets_cpu.h"
#include "sparse/segment_copy_cpu.h"
#include "sparse/selection.h"

namespace oprack {

inline void selection_offsets_cpu(const PrefixSum<Lengths>& input,
                                  const PrefixSum<PickedLengths>& output) {
  parallel_each(2, 4 * std::min(input.count, output.count),
                [&](int64_t job) { job ? prefix_sum_cpu(output) : prefix_sum_cpu(input); });
}

template <typename T>
void selection_gradient_cpu(const SelectionGradient& gradient) {
  const Selection& selection = gradient.selection;
  const int64_t inputs = selection.picks.inputs(), width = gradient.width;
  std::vector<uint32_t> item_of(selection.segments);
  parallel_each(selection.segments, 8, [&](int64_t s) { item_of[s] = gradient.item_of(s); });
  const HostInverseIndex inverse(item_of.data(), selection.segments, inputs);
  const auto add = [&](int64_t item, int64_t start, Range chunk) {
    T* out = static_cast<T*>(gradient.result) + chunk.begin * width;
    if (!in_range(item, inputs)) {
      std::fill_n(out, chunk.size() * width, T{});
      return;
    }
    vectorized([&] {
      inverse.add(item, out, chunk.size() * width, [&](uint32_t pick) {
        return static_cast<const T*>(gradient.grad) +
               (selection[pick] + chunk.begin - start) * width;
      });
    });
  };
  for_chunks_cpu(selection.input, inputs, selection.source_rows, width, add);
}

}  // namespace oprack
