#include "oprack/ops/call.h"
#include "scale/scale_cpu.h"

namespace oprack {
namespace {

Tensor scale_values(const Tensor& values, double factor) {
  Call call("scale_values", values);
  const DType dtype = call.check_float(values, "values");
  const Tensor output = call.empty(values.sizes(), values.scalar_type());
  const Scale problem{call.data(values), output.mutable_data_ptr(), values.numel(), dtype,
                      static_cast<float>(factor)};
  call.run([&] { scale_cpu(problem); }, [&](const auto& gpu) { launch_scale(gpu, problem); });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("scale_values(Tensor values, float factor) -> Tensor");
}
OPRACK_IMPL("scale_values", scale_values)

}  // namespace oprack
