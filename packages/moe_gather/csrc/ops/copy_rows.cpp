// The ops that only move rows: gather_along_first_dim, combine_shuffling and split_shuffling.
#include "ops/arguments.h"
#include "ops/rank_blocks.h"
#include "permute/copy_rows_cpu.h"

namespace oprack {
namespace {

// The origin is made last, since a shuffle reads its source while that kernel runs.
template <typename MakeOrigin>
Tensor copy_rows(Call& call, const Tensor& source, int64_t rows, const MakeOrigin& make_origin) {
  const Tensor out = call.empty_rows(rows, source);
  const CopyRows p{call.byte_rows(source), out.mutable_data_ptr(), rows};
  const auto origin = make_origin();
  call.run([&] { copy_rows_cpu(p, origin); },
           [&](const auto& gpu) { launch_copy_rows(gpu, p, origin); });
  return out;
}

Tensor gather_along_first_dim(const Tensor& data, const Tensor& index) {
  Call call("gather_along_first_dim", data);
  const int64_t limit = call.check_rows(data, "Data");
  call.check_rank(index, "Index", 1);
  const IndexOrigin origin{call.indices(index, "Index"), limit,
                           call.errors("Index[{0}] is {1}, outside [0, {2})")};
  return copy_rows(call, data, index.numel(), [&] { return origin; });
}

using Bound = std::optional<int64_t>;
using Flag = std::optional<bool>;

RankBlocks checked_blocks(Call& call, const Tensor& tokens, const Tensor& token_counts, Bound start,
                          Bound end, bool padded) {
  const int64_t rows = call.check_rows(tokens, "tokens");
  call.check_rank(token_counts, "token_counts", 2);
  const int64_t ranks = token_counts.size(0), experts = token_counts.size(1);
  call.check(ranks > 0, "token_counts must have a rank, but has shape ", ShapeOf{token_counts});
  call.check(!padded || rows % ranks == 0, "the ", rows, " padded tokens do not divide among ",
             ranks, " ranks");
  call.check(rows <= INT32_MAX || token_counts.scalar_type() != ScalarType::Int, "there are ", rows,
             " tokens, so token_counts must be int64");
  return {.counts = call.indices(token_counts, "token_counts"),
          .ranks = ranks,
          .experts = experts,
          .capacity = padded ? rows / ranks : rows,
          .padded = padded,
          .chosen = checked_experts(call, start, end, experts, "expert_")};
}

std::tuple<Tensor, Tensor> combine_shuffling(const Tensor& tokens, const Tensor& token_counts,
                                             Bound start, Bound end, Flag is_padded) {
  Call call("combine_shuffling", tokens);
  RankBlocks blocks = checked_blocks(call, tokens, token_counts, start, end, is_padded == true);
  const Tensor totals = call.empty({blocks.chosen.size() + 1}, token_counts.scalar_type());
  blocks.totals = index_output(totals);
  const auto origin = [&] {
    return ShuffleOrigin{sum_rank_blocks(call, blocks), /*to_experts=*/true};
  };
  return {copy_rows(call, tokens, tokens.size(0), origin), totals};
}

Tensor shuffle(Call& call, const Tensor& tokens, const Tensor& token_counts, Bound start, Bound end,
               Flag is_padded, bool to_experts) {
  const RankBlocks blocks =
      checked_blocks(call, tokens, token_counts, start, end, is_padded == true);
  const auto origin = [&] { return ShuffleOrigin{sum_rank_blocks(call, blocks), to_experts}; };
  return copy_rows(call, tokens, tokens.size(0), origin);
}

Tensor split_shuffling(const Tensor& tokens, const Tensor& token_counts, Bound start, Bound end,
                       Flag is_padded, Flag /*init_with_zeros*/) {
  Call call("split_shuffling", tokens);
  return shuffle(call, tokens, token_counts, start, end, is_padded, false);
}

Tensor split_shuffling_backward(const Tensor& grad_out, const Tensor& token_counts, Bound start,
                                Bound end, Flag is_padded) {
  Call call("split_shuffling (backward)", grad_out);
  return shuffle(call, grad_out, token_counts, start, end, is_padded, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("gather_along_first_dim(Tensor Data, Tensor Index) -> Tensor");
  m.def(
      "combine_shuffling(Tensor tokens, Tensor token_counts, int? expert_start=None, "
      "int? expert_end=None, bool? is_padded=False) -> (Tensor, Tensor)");
  m.def(
      "split_shuffling(Tensor tokens, Tensor token_counts, int? expert_start=None, "
      "int? expert_end=None, bool? is_padded=False, bool? init_with_zeros=False) -> Tensor");
  m.def(
      "_split_shuffling_backward(Tensor grad_out, Tensor token_counts, int? expert_start, "
      "int? expert_end, bool? is_padded) -> Tensor");
}
OPRACK_IMPL("gather_along_first_dim", gather_along_first_dim)
OPRACK_IMPL("combine_shuffling", combine_shuffling)
OPRACK_IMPL("split_shuffling", split_shuffling)
OPRACK_IMPL("_split_shuffling_backward", split_shuffling_backward)

}  // namespace oprack
