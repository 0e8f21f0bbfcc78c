#pragma once

#include <bit>
#include <vector>

#include "oprack/parallel_cpu.h"
#include "unique/unique.h"

namespace oprack {

// Returns a table's distinct ids in order, and sets each position's rank among them. A hash table
// drops the repeats first, so that only distinct ids are sorted.
inline std::vector<int64_t> distinct_cpu(const UniqueIds& input, int64_t table, uint32_t* ranks) {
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

// `ranks` is scratch for each id, and `allocate(count)` gives the IndexOutput for the distinct ids.
template <typename Allocate>
void unique_cpu(SpreadIds spread, IndexOutput inverse, uint32_t* ranks, const Allocate& allocate) {
  const UniqueIds& input = spread.input;
  const int64_t cost = 8 * input.count / std::max<int64_t>(input.tables, 1);
  std::vector<std::vector<int64_t>> by_table(input.tables);
  parallel_tasks(input.tables, cost,
                 [&](int64_t t) { by_table[t] = distinct_cpu(input, t, ranks); });
  std::vector<int64_t> before{0};
  for (const auto& ids : by_table) before.push_back(before.back() + ids.size());
  const IndexOutput distinct = allocate(before.back());
  parallel_tasks(input.tables, cost, [&](int64_t t) {
    for (size_t i = 0; i < by_table[t].size(); ++i) distinct.set(before[t] + i, by_table[t][i]);
    const int64_t end = input.first_position(t + 1);
    for (int64_t i = input.first_position(t); i < end; ++i) inverse.set(i, before[t] + ranks[i]);
  });
  spread.distinct_before = before.data();
  parallel_each(input.bags() + 1, 16, spread);
}

inline void unique_audit_cpu(const UniqueIds& input) {
  parallel_each(input.audits(), 4, [&](int64_t i) { input.audit(i); });
}

}  // namespace oprack
