// The op that allocates MANAGED tables.
#include "arguments.h"
#include "pinned.h"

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
             call.check(memory, "out of memory on the host: tried to pin ", count * bytes_each,
                        " bytes");
             result = torch::stable::from_blob(memory, {count}, {1}, like.device(),
                                               like.scalar_type(), &free_pinned);
           });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_tbe_pinned_empty(Tensor like, int count) -> Tensor");
}
OPRACK_IMPL("_tbe_pinned_empty", pinned_empty)

}  // namespace oprack
