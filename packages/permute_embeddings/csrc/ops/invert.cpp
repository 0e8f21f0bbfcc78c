

#include "ids/invert_cpu.h"
#include "oprack/ops/call.h"

namespace oprack {
namespace {

Tensor invert_permute(const Tensor& permute) {
  Call call("invert_permute", permute);
  const IndexView view = call.indices(permute, "permute");
  call.check(view.wide || permute.numel() - 1 <= INT32_MAX, "permute has ", permute.numel(),
             " entries, which needs int64");
  const Tensor inverse = call.empty(permute.sizes(), permute.scalar_type());
  const Inversion inversion{view, index_output(inverse), permute.numel(),
                            call.errors("permute[{0}] is {1}, outside [0, {2})"),
                            call.errors("permute holds {0} more than once")};
  call.run([&] { invert_cpu(inversion); },
           [&](const auto& gpu) { launch_inversion(gpu, inversion); });
  return inverse;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) { m.def("invert_permute(Tensor permute) -> Tensor"); }
OPRACK_IMPL("invert_permute", invert_permute)

}  // namespace oprack
