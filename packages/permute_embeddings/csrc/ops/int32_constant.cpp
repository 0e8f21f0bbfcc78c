// torch.tensor(values, device=like.device) without its wait for the GPU, so that plans can be
// made inside a CUDA graph capture.
#include "oprack/ops/call.h"

namespace oprack {
namespace {

Tensor int32_constant(const Tensor& like, const std::vector<int64_t>& values) {
  Call call("kt_regroup_arguments", like);
  const std::vector<int32_t> narrow(values.begin(), values.end());
  call.check(std::ranges::equal(narrow, values), "lengths add up to more than int32 holds");
  const Tensor result = call.empty({std::ssize(values)}, ScalarType::Int);
  call.put(result.mutable_data_ptr<int32_t>(), narrow);
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_int32_constant(Tensor like, SymInt[] values) -> Tensor");
}
OPRACK_IMPL("_int32_constant", int32_constant)

}  // namespace oprack
