#include "columns/column_copy.h"
#include "oprack/ops/call.h"

namespace oprack {
namespace {

std::vector<Tensor> permute(const char* op, const std::vector<Tensor>& pooled_embs,
                            const Tensor& permutes, const Tensor& in_shapes,
                            const Tensor& out_shapes, const std::vector<int64_t>& out_lengths,
                            bool reverse) {
  Call call(op, pooled_embs.empty() ? permutes : pooled_embs[0]);
  call.check(!pooled_embs.empty(), "pooled_embs must hold at least one tensor");
  const Tensor& first = pooled_embs[0];
  if (reverse) call.check_float_or_double(first, "with reverse=True, pooled_embs");

  std::vector<Block> blocks;
  for (const Tensor& input : pooled_embs) {
    const std::string name = "pooled_embs[" + std::to_string(blocks.size()) + "]";
    call.check_dtype(input, name.c_str(), {first.scalar_type()});
    call.check_rank(input, name.c_str(), 2);
    call.check(input.size(0) == first.size(0), name, " has shape ", ShapeOf{input},
               ", but pooled_embs[0] has ", first.size(0), " rows");
    blocks.push_back(Block::of(call.matrix(input)));
  }
  call.check(permutes.numel() == 0 ||
                 (permutes.dim() == 2 && permutes.size(1) == 6 && permutes.size(0) < INT32_MAX / 2),
             "permutes must have shape [P, 6], but has ", ShapeOf{permutes});
  call.check(in_shapes.numel() == std::ssize(pooled_embs), "in_shapes has shape ",
             ShapeOf{in_shapes}, ", but pooled_embs holds ", pooled_embs.size(), " tensors");
  call.check(out_shapes.numel() == std::ssize(out_lengths), "out_shapes has shape ",
             ShapeOf{out_shapes}, ", but out_lengths holds ", out_lengths.size(), " widths");

  std::vector<Tensor> outputs;
  for (const int64_t width : out_lengths) {
    call.check(width >= 0, "out_lengths[", outputs.size(), "] is negative: ", width);
    outputs.push_back(call.empty({first.size(0), width}, first.scalar_type()));
    blocks.push_back(Block::of(call.matrix(outputs.back())));
  }
  const ColumnCopy copy{
      .permutes = call.indices(permutes, "permutes"),
      .source_widths = call.indices(in_shapes, "in_shapes"),
      .destination_widths = call.indices(out_shapes, "out_shapes"),
      .rows = first.size(0),
      .segments = permutes.numel() / 6,
      .sources = static_cast<int>(pooled_embs.size()),
      .destinations = static_cast<int>(outputs.size()),
      .element_bytes = static_cast<int>(first.element_size()),
      .dtype = to_dtype(first.scalar_type()),
      .reverse = reverse,
      .bad_segment = call.errors("permutes[{0}] names a tensor or columns that do not exist"),
      .overlap = call.errors("permutes[{0}] and permutes[{1}] write the same output columns"),
      .bad_source_width = call.errors("in_shapes[{0}] is {1}, but that input has {2} columns"),
      .bad_destination_width = call.errors("out_shapes[{0}] is {1}, but out_lengths has {2}")};
  call.run([&] { column_copy_cpu(copy, blocks); },
           [&](const auto& gpu) { launch_column_copy(gpu, copy, blocks); });
  return outputs;
}

std::vector<Tensor> permute_multi_embedding(const std::vector<Tensor>& pooled_embs,
                                            const Tensor& permutes, const Tensor& in_shapes,
                                            const Tensor& out_shapes,
                                            const std::vector<int64_t>& out_lengths) {
  return permute("permute_multi_embedding", pooled_embs, permutes, in_shapes, out_shapes,
                 out_lengths, false);
}

std::vector<Tensor> permute_function(const std::vector<Tensor>& pooled_embs, const Tensor& permutes,
                                     const Tensor& in_shapes, const Tensor& out_shapes,
                                     const std::vector<int64_t>& out_lengths, bool reverse) {
  return permute("permute_multi_embedding_function", pooled_embs, permutes, in_shapes, out_shapes,
                 out_lengths, reverse);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "permute_multi_embedding(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, "
      "Tensor out_shapes, SymInt[] out_lengths) -> Tensor[]");
  m.def(
      "permute_multi_embedding_function(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, "
      "Tensor out_shapes, SymInt[] out_lengths, bool reverse=False) -> Tensor[]");
}
OPRACK_IMPL("permute_multi_embedding", permute_multi_embedding)
OPRACK_IMPL("permute_multi_embedding_function", permute_function)

}  // namespace oprack
