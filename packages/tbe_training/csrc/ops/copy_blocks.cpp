// The op behind `vbe_output`.
#include "forward/copy_blocks_cpu.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

// Without `gather`, the source is the packed blocks and the target is the buffer.
void copy_blocks(const Tensor& target, const Tensor& source, const Tensor& starts,
                 const Numbers& sizes, bool gather) {
  Call call(kModule, target);
  const Tensor &given_packed = gather ? target : source, &given_buffer = gather ? source : target;
  const DType dtype = call.check_float(given_packed, "the output");
  call.check_dtype(given_buffer, "vbe_output", {given_packed.scalar_type()});
  call.check_rank(given_buffer, "vbe_output", 1);
  call.check(starts.numel() == std::ssize(sizes), "vbe_output_offsets must have ", sizes.size(),
             " elements, but has shape ", ShapeOf{starts});
  Numbers bounds{0};
  int64_t longest = 0;
  for (const int64_t size : sizes) {
    call.check(in_range(size, given_packed.numel() + 1), "a block cannot have ", size, " elements");
    bounds.push_back(bounds.back() + size);
    longest = std::max(longest, size);
  }
  call.check(bounds.back() == given_packed.numel(), "the blocks do not add up to the output");

  const Tensor to = call.contiguous(target), from = call.contiguous(source);
  char* const written = static_cast<char*>(to.mutable_data_ptr());
  char* const read = static_cast<char*>(const_cast<void*>(from.const_data_ptr()));
  const BlockCopy p{
      .packed = gather ? written : read,
      .buffer = gather ? read : written,
      .gather = gather,
      .bounds = call.on_device(bounds),
      .starts = call.indices(starts, "vbe_output_offsets"),
      .count = std::ssize(sizes),
      .longest = longest,
      .buffer_size = given_buffer.numel(),
      .element_bytes = float_bytes(dtype),
      .outside = call.errors("vbe_output_offsets puts {0} elements at {1}, but vbe_output has {2}"),
      .overlap = call.errors("vbe_output_offsets puts blocks that overlap at {0} and {1}")};
  call.run([&] { copy_blocks_cpu(p); }, [&](const auto& gpu) { launch_copy_blocks(gpu, p); });
  if (!target.is_contiguous()) call.copy(target, to);
}

}  // namespace

// Exported programs hold this op: extend its schema only with defaulted arguments.
STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_tbe_copy_blocks(Tensor(a!) target, Tensor source, Tensor starts, SymInt[] sizes, "
      "bool gather) -> ()");
}
OPRACK_IMPL("_tbe_copy_blocks", copy_blocks)

}  // namespace oprack
