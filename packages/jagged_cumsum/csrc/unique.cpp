#include "unique.h"

#include <bit>
#include <numeric>

#include "oprack/call.h"
#include "oprack/parallel.h"

namespace oprack {
namespace {

// Returns a table's distinct ids in order, and sets each position's rank among them. A hash table
// drops the repeats first, so that only distinct ids are sorted.
std::vector<int64_t> distinct_cpu(const UniqueIds& input, int64_t table, uint32_t* ranks) {
  const Range positions{input.first_position(table), input.first_position(table + 1)};
  const int64_t rows = input.first_key(table + 1) - input.first_key(table);
  int64_t most = std::min(positions.size(), rows);  // Distinct ids.
  for (int64_t i = positions.begin; i < positions.end && most < positions.size(); ++i) {
    most += !in_range(input.ids[i], rows);
  }
  const int bits = std::bit_width(static_cast<uint64_t>(most)) + 1;
  std::vector<uint32_t> slots(size_t{1} << bits);   // 1 + a place in `found`, or 0.
  std::vector<std::pair<int64_t, uint32_t>> found;  // Each id, and its place before the sort.
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const int64_t id = input.ids[position];
    uint64_t slot = id * 0x9e3779b97f4a7c15u >> (64 - bits);
    while (slots[slot] != 0 && found[slots[slot] - 1].first != id) {
      slot = (slot + 1) & (slots.size() - 1);
    }
    if (slots[slot] == 0) {
      found.emplace_back(id, found.size());
      slots[slot] = found.size();
    }
    ranks[position] = slots[slot] - 1;
  }
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first; });
  std::vector<int64_t> distinct(found.size());
  std::vector<uint32_t> rank_of(found.size());
  for (size_t rank = 0; rank < found.size(); ++rank) {
    distinct[rank] = found[rank].first;
    rank_of[found[rank].second] = rank;
  }
  for (int64_t i = positions.begin; i < positions.end; ++i) ranks[i] = rank_of[ranks[i]];
  return distinct;
}

Tensor unique_cpu(Call& call, SpreadIds spread, IndexOutput inverse, ScalarType dtype) {
  const UniqueIds& input = spread.input;
  const int64_t cost = 8 * input.count / std::max<int64_t>(input.tables, 1);
  uint32_t* ranks = call.scratch<uint32_t>(input.count);
  std::vector<std::vector<int64_t>> by_table(input.tables);
  parallel_tasks(input.tables, cost,
                 [&](int64_t t) { by_table[t] = distinct_cpu(input, t, ranks); });
  std::vector<int64_t> before{0};
  for (const auto& ids : by_table) before.push_back(before.back() + ids.size());
  const Tensor result = call.empty({before.back()}, dtype);
  const IndexOutput distinct = index_output(result);
  parallel_tasks(input.tables, cost, [&](int64_t t) {
    for (size_t i = 0; i < by_table[t].size(); ++i) distinct.set(before[t] + i, by_table[t][i]);
    const int64_t end = input.first_position(t + 1);
    for (int64_t i = input.first_position(t); i < end; ++i) inverse.set(i, before[t] + ranks[i]);
  });
  spread.distinct_before = before.data();
  parallel_each(input.bags() + 1, 16, spread);
  return result;
}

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
  call.run([&] { parallel_each(input.audits(), 4, [&](int64_t i) { input.audit(i); }); },
           [&](const auto& gpu) { launch_unique_audit(gpu, input); });
  const int64_t total_rows = call.read(input.hash_size_cumsum, features);

  const Tensor lengths = call.empty({bags}, offsets.scalar_type());
  const Tensor new_offsets = call.empty({bags + 1}, offsets.scalar_type());
  const Tensor inverse = call.empty({input.count}, indices.scalar_type());
  const SpreadIds spread{input, nullptr, index_output(lengths), index_output(new_offsets)};
  Tensor distinct;
  call.run(
      [&] { distinct = unique_cpu(call, spread, index_output(inverse), indices.scalar_type()); },
      [&](const auto& gpu) {
        auto sorted = launch_unique_sort(gpu, input, total_rows);
        int64_t count = call.read({sorted.ranks, true}, input.count);
        if (count >= kStrayIds) {
          sorted = launch_unique_sort_of_any(gpu, input, sorted.table_starts);
          count = call.read({sorted.ranks, true}, input.count);
        }
        distinct = call.empty_rows(count, indices);
        launch_unique_results(gpu, sorted, spread, index_output(distinct), index_output(inverse));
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
