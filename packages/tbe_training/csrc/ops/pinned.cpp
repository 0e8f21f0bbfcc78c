// The ops that allocate and recognize MANAGED tables.
#include "tables/pinned.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

// Uninitialized pinned host memory, as a tensor of the GPU and dtype of `like`. Being a CUDA
// tensor, it is read and written in stream order by every torch op.
Tensor pinned_empty(const Tensor& like, int64_t count) {
  Call call(kModule, like);
  const int bytes_each = float_bytes(call.check_float(like, "like"));
  call.check(count > 0 && count < INT64_MAX / bytes_each, "cannot allocate ", count, " values");
  Tensor result;
  call.run([&] { call.check(false, "MANAGED tables need a GPU"); },
           [&](const auto& gpu) {
             void* memory = allocate_pinned(gpu, count * bytes_each);
             call.check(memory, kNoHostMemory, " Tried to pin ", count * bytes_each, " bytes");
             result = torch::stable::from_blob(memory, {count}, {1}, like.device(),
                                               like.scalar_type(), &free_pinned);
           });
  return result;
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
  m.def("_tbe_pinned_empty(Tensor like, int count) -> Tensor");
  m.def("is_uvm_tensor(Tensor t) -> bool");
}
OPRACK_IMPL("_tbe_pinned_empty", pinned_empty)
OPRACK_IMPL("is_uvm_tensor", is_uvm_tensor)

}  // namespace oprack
