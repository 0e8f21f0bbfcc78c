// The ops that allocate and recognize MANAGED tables.
#include "lookup/pinned.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

Tensor new_unified_tensor(const Tensor& self, const Numbers& sizes, bool /*is_host_mapped*/) {
  Call call("new_unified_tensor", self);
  return pinned_empty(call, self, sizes);
}

bool is_uvm_tensor(const Tensor& t) {
  Call call("is_uvm_tensor", t);
  bool result = false;
  call.run([] {},
           [&](const auto& gpu) {
             result = t.numel() > 0 && is_pinned_or_managed(gpu, t.const_data_ptr());
           });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("new_unified_tensor(Tensor self, int[] sizes, bool is_host_mapped) -> Tensor");
  m.def("is_uvm_tensor(Tensor t) -> bool");
}
OPRACK_IMPL("new_unified_tensor", new_unified_tensor)
OPRACK_IMPL("is_uvm_tensor", is_uvm_tensor)

}  // namespace oprack
