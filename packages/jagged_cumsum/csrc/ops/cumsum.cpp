#include "oprack/dispatch.h"
#include "ops/summable.h"
#include "sums/scan_cpu.h"

namespace oprack {
namespace {

enum class Form { kInclusive, kExclusive, kComplete, kBatched };

Tensor cumsum(const char* op, const Tensor& t_in, Form form) {
  Call call(op, t_in);
  const bool batched = form == Form::kBatched, complete = batched || form == Form::kComplete;
  const DType dtype = check_summable(call, t_in, batched ? "values" : "t_in");
  if (batched) call.check_rank(t_in, "values", 2);
  call.check(!complete || t_in.dim() == 1 || t_in.dim() == 2,
             "t_in must be 1-D or 2-D, but has shape ", ShapeOf{t_in});
  std::vector<int64_t> shape = t_in.sizes().vec();
  if (complete) ++shape.back();
  const Matrix input = complete ? call.matrix(t_in) : Matrix{call.data(t_in), 1, t_in.numel()};
  const Tensor output = call.empty(shape, t_in.scalar_type());
  if (output.numel() == 0) return output;
  constexpr const char* kOverflows[2][2] = {
      {"the sum of t_in overflows int64 at output element {0}",
       "the sum of t_in overflows int32 at output element {0}; pass int64"},
      {"the sum of values overflows int64 at output element {0}",
       "the sum of values overflows int32 at output element {0}; pass int64"}};
  const Scan scan{.input = input,
                  .output = output.mutable_data_ptr(),
                  .output_width = input.width + complete,
                  .inclusive = form == Form::kInclusive,
                  .dtype = dtype,
                  .overflow = call.errors(kOverflows[batched][dtype == DType::kInt32])};
  call.run([&] { dispatch_number(dtype, [&]<typename T>() { scan_cpu<T>(scan); }); },
           [&](const auto& gpu) { launch_scan(gpu, scan); });
  return output;
}

Tensor complete_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_complete_cumsum", t_in, Form::kComplete);
}
Tensor batched_cumsum(const Tensor& values) {
  return cumsum("asynchronous_batched_complete_cumsum", values, Form::kBatched);
}
Tensor inclusive_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_inclusive_cumsum", t_in, Form::kInclusive);
}
Tensor exclusive_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_exclusive_cumsum", t_in, Form::kExclusive);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("asynchronous_complete_cumsum(Tensor t_in) -> Tensor");
  m.def("asynchronous_batched_complete_cumsum(Tensor values) -> Tensor");
  m.def("asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor");
  m.def("asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor");
}
OPRACK_IMPL("asynchronous_complete_cumsum", complete_cumsum)
OPRACK_IMPL("asynchronous_batched_complete_cumsum", batched_cumsum)
OPRACK_IMPL("asynchronous_inclusive_cumsum", inclusive_cumsum)
OPRACK_IMPL("asynchronous_exclusive_cumsum", exclusive_cumsum)

}  // namespace oprack
