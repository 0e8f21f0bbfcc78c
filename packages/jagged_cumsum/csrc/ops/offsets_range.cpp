#include "copy/layouts.h"
#include "sparse/ops/segment_copy.h"

namespace oprack {
namespace {

Tensor offsets_range(const Tensor& offsets, int64_t range_size) {
  Call call("offsets_range", offsets);
  const IndexView view = call.indices(offsets, "offsets");
  call.check_rank(offsets, "offsets", 1);
  call.check_not_negative(range_size, "range_size");
  call.check(offsets.numel() > 0 || range_size == 0, "offsets is empty, but range_size is ",
             range_size);
  call.check(view.wide || range_size - 1 <= INT32_MAX, "range_size ", range_size,
             " needs int64 offsets");
  const Tensor output = call.empty({range_size}, offsets.scalar_type());
  const ErrorSink bad_offset =
      call.errors("offsets[{0}] is {1}, but offsets must rise from 0 to at most range_size, {2}");
  number_segments(call, output, Counting{view, offsets.numel(), range_size, bad_offset});
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("offsets_range(Tensor offsets, SymInt range_size) -> Tensor");
}
OPRACK_IMPL("offsets_range", offsets_range)

}  // namespace oprack
