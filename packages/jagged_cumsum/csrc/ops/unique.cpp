

#include "oprack/ops/call.h"
#include "unique/unique_cpu.h"

namespace oprack {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> jagged_unique_indices(const Tensor& hash_size_cumsum,
                                                                 const Tensor& hash_size_offsets,
                                                                 const Tensor& offsets,
                                                                 const Tensor& indices) {
  Call call("jagged_unique_indices", indices);
  const int64_t features = hash_size_cumsum.numel() - 1, bags = offsets.numel() - 1;
  const UniqueIds input{
      .hash_size_cumsum = call.offsets(hash_size_cumsum, "hash_size_cumsum"),
      .hash_size_offsets = call.offsets(hash_size_offsets, "hash_size_offsets"),
      .offsets = call.offsets(offsets, "offsets"),
      .ids = call.indices(indices, "indices"),
      .features = features,
      .tables = hash_size_offsets.numel() - 1,
      .batch = features > 0 ? bags / features : 0,
      .count = indices.numel(),
      .bad_sizes = call.errors("hash_size_cumsum[{0}] is {1}, but it must rise from 0"),
      .bad_tables =
          call.errors("hash_size_offsets[{0}] is {1}, but it must rise from 0 to the number "
                      "of features"),
      .bad_offset = call.errors("offsets[{0}] is {1}, but it must rise from 0 to len(indices)")};
  call.check_rank(indices, "indices", 1);
  call.check(input.bags() == bags, "offsets has ", bags, " bags, which ", features,
             " features cannot share equally");
  call.check(input.count <= (input.ids.wide ? UINT32_MAX : INT32_MAX), "indices has ", input.count,
             " ids, but the most are 2^31 - 1 in int32 and 2^32 - 1 in int64");

  call.check_can_wait("run this op outside the graph");
  call.run([&] { unique_audit_cpu(input); },
           [&](const auto& gpu) { launch_unique_audit(gpu, input); });
  const int64_t total_rows = call.read(input.hash_size_cumsum, features);

  const Tensor lengths = call.empty({bags}, offsets.scalar_type());
  const Tensor new_offsets = call.empty({bags + 1}, offsets.scalar_type());
  const Tensor inverse = call.empty({input.count}, indices.scalar_type());
  const SpreadIds spread{input, nullptr, index_output(lengths), index_output(new_offsets)};
  Tensor distinct;
  const auto allocate = [&](int64_t count) {
    return index_output(distinct = call.empty_rows(count, indices));
  };
  call.run(
      [&] {
        unique_cpu(spread, index_output(inverse), call.scratch<uint32_t>(input.count), allocate);
      },
      [&](const auto& gpu) {
        auto sorted = launch_unique_sort(gpu, input, total_rows);
        int64_t count = call.read({sorted.ranks, true}, input.count);
        if (count >= kStrayIds) {
          sorted = launch_unique_sort_of_any(gpu, input, sorted.table_starts);
          count = call.read({sorted.ranks, true}, input.count);
        }
        launch_unique_results(gpu, sorted, spread, allocate(count), index_output(inverse));
      });
  return {lengths, new_offsets, distinct, inverse};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "jagged_unique_indices(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, "
      "Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)");
}
OPRACK_IMPL("jagged_unique_indices", jagged_unique_indices)

}  // namespace oprack
