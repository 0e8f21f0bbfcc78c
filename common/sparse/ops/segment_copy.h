// The calls that bindings make to segment_copy.h, for either device.
#pragma once

#include "oprack/ops/call.h"
#include "sparse/segment_copy_cpu.h"

namespace oprack {

// `output` is a new tensor. It and `source` are `row_bytes` to a row.
inline SegmentCopy describe_copy(Call& call, const Tensor& output, const Tensor& source,
                                 int64_t row_bytes, Fill fill = {}) {
  const auto rows_of = [&](const Tensor& tensor) -> int64_t {
    return row_bytes == 0 ? 0 : tensor.numel() * tensor.element_size() / row_bytes;
  };
  return {call.data(source), output.mutable_data_ptr(),
          rows_of(source),   rows_of(output),
          row_bytes,         fill};
}

template <typename Layout>
void copy_segments(Call& call, const Tensor& output, const Tensor& source, int64_t row_bytes,
                   const Layout& layout, Fill fill = {}) {
  const SegmentCopy copy = describe_copy(call, output, source, row_bytes, fill);
  call.run([&] { segment_copy_cpu(copy, layout); },
           [&](const auto& gpu) { launch_segment_copy(gpu, copy, layout); });
}

// Fills `output`, a new int32 or int64 tensor, with the numbers of the source rows.
template <typename Layout>
void number_segments(Call& call, const Tensor& output, const Layout& layout) {
  const SegmentNumbers numbers{index_output(output), output.numel()};
  call.run([&] { segment_numbers_cpu(numbers, layout); },
           [&](const auto& gpu) { launch_segment_numbers(gpu, numbers, layout); });
}

}  // namespace oprack
