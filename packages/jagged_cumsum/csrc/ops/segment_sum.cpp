
#include "oprack/dispatch.h"
#include "ops/summable.h"
#include "sums/segment_sum_cpu.h"

namespace oprack {
namespace {

Tensor segment_sum_csr(int64_t batch_size, const Tensor& csr_seg, const Tensor& values) {
  Call call("segment_sum_csr", values);
  const DType dtype = check_summable(call, values, "values");
  const IndexView bounds = call.offsets(csr_seg, "csr_seg");
  call.check_not_negative(batch_size, "batch_size");
  const Tensor output = call.empty({csr_seg.numel() - 1}, values.scalar_type());
  if (output.numel() == 0) return output;
  const SegmentSum sum{
      .bounds = bounds,
      .values = call.data(values),
      .output = output.mutable_data_ptr(),
      .segments = output.numel(),
      .scale = batch_size,
      .count = values.numel(),
      .limit = batch_size == 0 ? INT64_MAX : values.numel() / batch_size,
      .dtype = dtype,
      .bad_segment =
          call.errors("csr_seg gives segment {0} the bounds {1} and {2}, which are out of "
                      "order or outside values"),
      .overflow = call.errors("the sum of segment {0} overflows the dtype of values")};
  call.run([&] { dispatch_number(dtype, [&]<typename T>() { segment_sum_cpu<T>(sum); }); },
           [&](const auto& gpu) { launch_segment_sum(gpu, sum); });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("segment_sum_csr(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor");
}
OPRACK_IMPL("segment_sum_csr", segment_sum_csr)

}  // namespace oprack
