#include "unique/unique.h"

#include "oprack/sort.cuh"
#include "sparse/offsets.cuh"

namespace oprack {
namespace {

struct Audit {
  UniqueIds input;
  __device__ void operator()(int64_t i) const { input.audit(i); }
};

struct ListTables {
  UniqueIds input;
  int64_t* starts;
  __device__ void operator()(int64_t table) const { starts[table] = input.first_position(table); }
};

// Each table has a key for -1 before those of its rows. All stray ids share the last key.
template <typename Key>
struct MakeKeys {
  UniqueIds input;
  const int64_t* table_starts;
  Key stray;
  Pairs<Key, uint32_t> pairs;

  __device__ void operator()(int64_t position) const {
    const int64_t table = last_at_most(table_starts, input.tables, position);
    const uint64_t first = input.first_key(table), rows = input.first_key(table + 1) - first;
    const uint64_t place = static_cast<uint64_t>(input.ids[position]) + 1;
    pairs.keys[position] = place <= rows ? first + table + place : stray;
    pairs.values[position] = position;
  }
};

// 1 where a sorted key is the first of its value.
template <typename Key>
struct Firsts {
  const Key* keys;
  Key stray;

  __device__ int64_t load(int64_t i) const {
    const int64_t first = (keys[i] != keys[i - (i > 0)]) | (i == 0);
    return keys[i] == stray ? first * kStrayIds : first;
  }
  __device__ int64_t accept(int64_t, int64_t first) const { return first; }
};

// Ids of any value are sorted by all their bits, and then stably by their tables.
struct KeyById {
  IndexView ids;
  Pairs<uint64_t, uint32_t> pairs;

  __device__ void operator()(int64_t position) const {
    pairs.keys[position] = ids[position] ^ uint64_t { 1 } << 63;
    pairs.values[position] = position;
  }
};

struct KeyByTable {
  const int64_t* table_starts;
  int64_t tables;
  Pairs<uint64_t, uint32_t> pairs;

  __device__ void operator()(int64_t i) const {
    pairs.keys[i] = last_at_most(table_starts, tables, pairs.values[i]);
  }
};

struct FirstsOfAny {
  IndexView ids;
  Pairs<uint64_t, uint32_t> by_table;

  __device__ int64_t load(int64_t i) const {
    const auto [tables, positions] = by_table;
    return i == 0 || tables[i] != tables[i - 1] || ids[positions[i]] != ids[positions[i - 1]];
  }
  __device__ int64_t accept(int64_t, int64_t first) const { return first; }
};

struct WriteIds {
  UniqueIds input;
  SortedIds sorted;
  IndexOutput distinct, inverse;

  __device__ void operator()(int64_t i) const {
    const int64_t rank = sorted.ranks[i + 1] - 1, position = sorted.positions[i];
    const bool first = rank == sorted.ranks[i];
    inverse.set(position, rank);
    if (first) distinct.set(rank, input.ids[position]);
  }
};

struct CountTables {
  SortedIds sorted;
  int64_t* distinct_before;
  __device__ void operator()(int64_t table) const {
    distinct_before[table] = sorted.ranks[sorted.table_starts[table]];
  }
};

}  // namespace

void launch_unique_audit(const Gpu& gpu, const UniqueIds& input) {
  launch_each(gpu, input.audits(), Audit{input});
}

SortedIds launch_unique_sort(const Gpu& gpu, const UniqueIds& input, int64_t total_rows) {
  const uint64_t key_limit = static_cast<uint64_t>(total_rows) + input.tables;
  int64_t* table_starts = gpu.allocate<int64_t>(input.tables + 1);
  launch_each(gpu, input.tables + 1, ListTables{input, table_starts});
  const auto sort = [&]<typename Key>(Key) {
    // Each of the sort's two buffers is one block, so that the idle one can then hold the ranks.
    const int64_t room = round_up(input.count + 1, kWarp);
    const auto allocate = [&] {
      Key* keys = static_cast<Key*>(gpu.allocate_bytes(room * (sizeof(Key) + sizeof(uint32_t))));
      return Pairs<Key, uint32_t>{keys, reinterpret_cast<uint32_t*>(keys + room)};
    };
    const auto pairs = allocate(), spare = allocate();
    launch_each(gpu, input.count, MakeKeys<Key>{input, table_starts, Key(key_limit), pairs});
    const auto sorted = sort_pairs(gpu, pairs, input.count, key_limit, spare);
    int64_t* ranks =
        reinterpret_cast<int64_t*>(sorted.keys == pairs.keys ? spare.keys : pairs.keys);
    launch_prefix_sums(gpu,
                       PrefixSum<Firsts<Key>>{{sorted.keys, Key(key_limit)}, input.count, ranks});
    return SortedIds{sorted.values, table_starts, ranks};
  };
  return key_limit <= UINT32_MAX ? sort(uint32_t{}) : sort(uint64_t{});
}

SortedIds launch_unique_sort_of_any(const Gpu& gpu, const UniqueIds& input,
                                    const int64_t* table_starts) {
  Pairs<uint64_t, uint32_t> pairs{gpu.allocate<uint64_t>(input.count),
                                  gpu.allocate<uint32_t>(input.count)};
  launch_each(gpu, input.count, KeyById{input.ids, pairs});
  pairs = sort_pairs(gpu, pairs, input.count, UINT64_MAX);
  launch_each(gpu, input.count, KeyByTable{table_starts, input.tables, pairs});
  pairs = sort_pairs(gpu, pairs, input.count, input.tables - 1);
  int64_t* ranks = gpu.allocate<int64_t>(input.count + 1);
  launch_prefix_sums(gpu, PrefixSum<FirstsOfAny>{{input.ids, pairs}, input.count, ranks});
  return {pairs.values, table_starts, ranks};
}

void launch_unique_results(const Gpu& gpu, const SortedIds& sorted, SpreadIds spread,
                           IndexOutput distinct, IndexOutput inverse) {
  const UniqueIds& input = spread.input;
  int64_t* distinct_before = gpu.allocate<int64_t>(input.tables + 1);
  spread.distinct_before = distinct_before;
  launch_each(gpu, input.count, WriteIds{input, sorted, distinct, inverse});
  launch_each(gpu, input.tables + 1, CountTables{sorted, distinct_before});
  launch_each(gpu, input.bags() + 1, spread);
}

}  // namespace oprack
