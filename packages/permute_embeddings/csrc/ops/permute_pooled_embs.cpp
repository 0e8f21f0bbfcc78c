#include "columns/column_copy.h"
#include "oprack/ops/call.h"

namespace oprack {
namespace {

Tensor permute_blocks(Call& call, const Tensor& pooled_embs, const Tensor& offset_dim_list,
                      const Tensor& permute_list, const Tensor& inv_offset_dim_list, bool reverse) {
  if (reverse) call.check_float_or_double(pooled_embs, "the gradient");
  // FBGEMM lets an empty batch be 1-D.
  if (pooled_embs.dim() == 1 && pooled_embs.numel() == 0) return call.empty_rows(0, pooled_embs);
  call.check_rank(pooled_embs, "pooled_embs", 2);
  call.check_rank(permute_list, "permute_list", 1);
  const int64_t count = permute_list.numel();
  call.check(count < INT32_MAX / 2, "permute_list is too long: ", count);
  call.check(inv_offset_dim_list.dim() == 1 && inv_offset_dim_list.numel() == count + 1,
             "inv_offset_dim_list has shape ", ShapeOf{inv_offset_dim_list},
             ", but permute_list has ", count, " entries");
  const Tensor output = call.empty(pooled_embs.sizes(), pooled_embs.scalar_type());
  const std::vector blocks{Block::of(call.matrix(pooled_embs)), Block::of(call.matrix(output))};
  const ErrorSink bad_segment = call.errors(
      "permute_list[{0}] names no block, or one to which offset_dim_list and "
      "inv_offset_dim_list do not give one width within pooled_embs");
  const ColumnCopy copy{
      .by_order = true,
      .block_order = {call.indices(permute_list, "permute_list"),
                      call.offsets(offset_dim_list, "offset_dim_list"),
                      call.indices(inv_offset_dim_list, "inv_offset_dim_list"),
                      offset_dim_list.numel() - 1,
                      call.errors(
                          "inv_offset_dim_list runs from {0} to {1}, but pooled_embs has {2} "
                          "columns")},
      .rows = pooled_embs.size(0),
      .segments = count,
      .sources = 1,
      .destinations = 1,
      .element_bytes = static_cast<int>(pooled_embs.element_size()),
      .dtype = to_dtype(pooled_embs.scalar_type()),
      .reverse = reverse,
      .bad_segment = bad_segment};  // Blocks can overlap only if one of them is bad.
  call.run([&] { column_copy_cpu(copy, blocks); },
           [&](const auto& gpu) { launch_column_copy(gpu, copy, blocks); });
  return output;
}

constexpr const char* kTwins[] = {"permute_pooled_embs", "permute_pooled_embs_auto_grad",
                                  "permute_pooled_embs_split",
                                  "permute_pooled_embs_auto_grad_split"};

template <int kTwin>
Tensor permute_pooled_embs(const Tensor& pooled_embs, const Tensor& offset_dim_list,
                           const Tensor& permute_list, const Tensor& inv_offset_dim_list,
                           const Tensor& inv_permute_list) {
  Call call(kTwins[kTwin], pooled_embs);
  call.check_dtype(inv_permute_list, "inv_permute_list", {ScalarType::Int, ScalarType::Long});
  return permute_blocks(call, pooled_embs, offset_dim_list, permute_list, inv_offset_dim_list,
                        false);
}

Tensor backward(const Tensor& grad, const Tensor& offset_dim_list, const Tensor& permute_list,
                const Tensor& inv_offset_dim_list) {
  Call call("_permute_pooled_embs_backward", grad);
  return permute_blocks(call, grad, offset_dim_list, permute_list, inv_offset_dim_list, true);
}

}  // namespace

#define OPRACK_BLOCK_LISTS                                            \
  "Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, " \
  "Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor"

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("permute_pooled_embs(" OPRACK_BLOCK_LISTS);
  m.def("permute_pooled_embs_auto_grad(" OPRACK_BLOCK_LISTS);
  m.def("permute_pooled_embs_split(" OPRACK_BLOCK_LISTS);
  m.def("permute_pooled_embs_auto_grad_split(" OPRACK_BLOCK_LISTS);
  m.def(
      "_permute_pooled_embs_backward(Tensor grad, Tensor offset_dim_list, Tensor permute_list, "
      "Tensor inv_offset_dim_list) -> Tensor");
}
OPRACK_IMPL(kTwins[0], permute_pooled_embs<0>)
OPRACK_IMPL(kTwins[1], permute_pooled_embs<1>)
OPRACK_IMPL(kTwins[2], permute_pooled_embs<2>)
OPRACK_IMPL(kTwins[3], permute_pooled_embs<3>)
OPRACK_IMPL("_permute_pooled_embs_backward", backward)

}  // namespace oprack
