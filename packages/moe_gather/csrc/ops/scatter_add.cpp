// The scatters group their rows by destination, and each destination then gathers its own.
#include "ops/arguments.h"
#include "ops/rank_blocks.h"
#include "pairs/ops/sort.h"
#include "pairs/token_rows.h"
#include "permute/staged_rows.h"

namespace oprack {
namespace {

// What an op calls its arguments.
struct Names {
  const char *out, *in, *indices, *bad_index;
};
constexpr Names kTokenNames{"out_tokens", "in_tokens", "token_indices",
                            "token_indices[{0}] is {1}, outside [0, {2})"};
constexpr Names kFirstDimNames{"Dst", "Src", "Index", "Index[{0}] is {1}, outside [0, {2})"};

// Checks `in`, whose last two sizes are the pairs and the width, against `out` and `indices`.
Keys checked_keys(Call& call, const Names& names, const Tensor& out, const Tensor& in,
                  const Tensor& indices, int64_t in_rank) {
  call.check_rank(out, names.out, 2);
  call.check_rank(in, names.in, in_rank);
  call.check_rank(indices, names.indices, 1);
  call.check_float_or_double(out, names.out);
  call.check_dtype(in, names.in, {out.scalar_type()});
  call.check(in.size(in_rank - 2) == indices.numel() && in.size(in_rank - 1) == out.size(1),
             names.in, " has shape ", ShapeOf{in}, ", but there are ", indices.numel(),
             " indices into rows of ", out.size(1));
  return {.values = call.indices(indices, names.indices),
          .pairs = {.all = indices.numel()},
          .limit = out.size(0),
          .bad = call.errors(names.bad_index)};
}

bool overlaps_itself(const Tensor& matrix) {
  if (matrix.numel() == 0) return false;
  const int inner = matrix.stride(0) < matrix.stride(1) ? 0 : 1, outer = 1 - inner;
  if (matrix.size(inner) == 1) return matrix.size(outer) > 1 && matrix.stride(outer) == 0;
  const int64_t span = (matrix.size(inner) - 1) * matrix.stride(inner);
  return span == 0 || (matrix.size(outer) > 1 && matrix.stride(outer) <= span);
}

Range addresses(const Matrix& matrix, int element_bytes) {
  const auto begin = reinterpret_cast<int64_t>(matrix.data);
  return {begin, begin + ((matrix.rows - 1) * matrix.stride + matrix.width) * element_bytes};
}

// Sums the rows of `in` into `out`, which has adjacent columns.
void sum_rows(Call& call, const Tensor& out, const Tensor& in, const Keys& keys,
              const RankPadding& padding, bool accumulate) {
  const Matrix source = call.matrix(in);
  TokenRows p{.slots = {.count = keys.pairs.all, .row_count = source.rows},
              .token_count = out.size(0),
              .width = out.size(1),
              .dtype = to_dtype(out.scalar_type()),
              .element_bytes = static_cast<int>(out.element_size()),
              .tokens = {out.const_data_ptr(), out.size(0), out.size(1), out.stride(0)},
              .routed = source,
              .out = out.mutable_data_ptr(),
              .out_stride = out.stride(0),
              .accumulate = accumulate};
  const Range read = addresses(p.routed, p.element_bytes);
  const Range written = addresses(p.tokens, p.element_bytes);
  if (read.begin < written.end && written.begin < read.end) {
    const Tensor copy = call.empty(in.sizes(), in.scalar_type());
    call.copy(copy, in);
    p.routed = call.matrix(copy);
  }
  const bool search = call.on_gpu() && few_enough_to_search(p.slots.count, p.token_count);
  if (!search) {
    const TokenOrder order = sort_by_token(call, keys, padding);
    p.slots.starts = order.starts;
    p.slots.rows = {order.rows, true};
  }
  call.run([&] { collect_cpu(p); },
           [&](const auto& gpu) {
             if (can_stage_rows(p, padding)) return launch_staged_collect(gpu, p, keys);
             search ? launch_searching_collect(gpu, p, keys, padding) : launch_collect(gpu, p);
           });
}

void add_rows(Call& call, const Names& names, const Tensor& out, const Tensor& in, const Keys& keys,
              const RankPadding& padding = {}) {
  call.check(!overlaps_itself(out), names.out, " has strides [", out.stride(0), ", ", out.stride(1),
             "], so its elements may share memory; clone it first");
  if (out.size(1) <= 1 || out.stride(1) == 1) return sum_rows(call, out, in, keys, padding, true);
  const Tensor adjacent = call.contiguous(out);
  sum_rows(call, adjacent, in, keys, padding, true);
  call.copy(out, adjacent);
}

void scatter_add_dense_tokens(const Tensor& out, const Tensor& in, const Tensor& token_indices,
                              const OptionalTensor& valid_token_count) {
  Call call("scatter_add_dense_tokens", out);
  Keys keys = checked_keys(call, kTokenNames, out, in, token_indices, 2);
  keys.pairs = checked_valid_count(call, valid_token_count, keys.pairs.all);
  add_rows(call, kTokenNames, out, in, keys);
}

void scatter_add_along_first_dim(const Tensor& out, const Tensor& in, const Tensor& index) {
  Call call("scatter_add_along_first_dim", out);
  add_rows(call, kFirstDimNames, out, in, checked_keys(call, kFirstDimNames, out, in, index, 2));
}

void scatter_add_padded_tokens(const Tensor& in, const Tensor& token_counts,
                               const Tensor& token_indices, const Tensor& out) {
  Call call("scatter_add_padded_tokens", out);
  Keys keys = checked_keys(call, kTokenNames, out, in, token_indices, 3);
  call.check_rank(token_counts, "token_counts", 1);
  const int64_t ranks = in.size(0), experts = token_counts.numel(), pairs = keys.pairs.all;
  call.check(ranks > 0 && experts % ranks == 0, "the ", experts,
             " experts of token_counts do not divide among the ", ranks, " ranks of in_tokens");
  const RankBlocks blocks = sum_rank_blocks(
      call, {call.indices(token_counts, "token_counts"), /*ranks=*/1, experts, pairs});
  keys.pairs.given = {blocks.by_rank + experts, true};
  add_rows(call, kTokenNames, out, in, keys, {blocks.by_rank, ranks, experts / ranks, pairs});
}

// The gradient of gather_along_first_dim.
Tensor gather_backward(const Tensor& grad_out, const Tensor& index, int64_t rows) {
  Call call("gather_along_first_dim (backward)", grad_out);
  call.check_rank(grad_out, "grad_out", 2);
  call.check_not_negative(rows, "rows");
  const Tensor out = call.empty_rows(rows, grad_out);
  const Names names{"the gradient", "grad_out", "Index", kFirstDimNames.bad_index};
  const Keys keys = checked_keys(call, names, out, grad_out, index, 2);
  sum_rows(call, out, grad_out, keys, {}, false);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "scatter_add_dense_tokens(Tensor(a!) out_tokens, Tensor in_tokens, Tensor token_indices, "
      "Tensor? valid_token_count=None) -> ()");
  m.def("scatter_add_along_first_dim(Tensor(a!) Dst, Tensor Src, Tensor Index) -> ()");
  m.def(
      "scatter_add_padded_tokens(Tensor in_tokens, Tensor token_counts, Tensor token_indices, "
      "Tensor(a!) out_tokens) -> ()");
  m.def("_gather_along_first_dim_backward(Tensor grad_out, Tensor Index, SymInt rows) -> Tensor");
}
OPRACK_IMPL("scatter_add_dense_tokens", scatter_add_dense_tokens)
OPRACK_IMPL("scatter_add_along_first_dim", scatter_add_along_first_dim)
OPRACK_IMPL("scatter_add_padded_tokens", scatter_add_padded_tokens)
OPRACK_IMPL("_gather_along_first_dim_backward", gather_backward)

}  // namespace oprack
