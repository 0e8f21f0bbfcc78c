#include "unique.h"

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

template <typename Key>
struct MakeKeys {
  UniqueIds input;
  const int64_t* table_starts;
  Pairs<Key, uint32_t> pairs;

  __device__ void operator()(int64_t position) const {
    const int64_t table = last_at_most(table_starts, input.tables, position);
    const int64_t first = input.first_key(table);
    pairs.keys[position] = first + input.checked_id(position, input.first_key(table + 1) - first);
    pairs.values[position] = position;
  }
};

// 1 where a sorted key is the first of its value.
template <typename Key>
struct Firsts {
  const Key* keys;
  __device__ int64_t load(int64_t i) const { return (keys[i] != keys[i - (i > 0)]) | (i == 0); }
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

SortedIds launch_unique_sort(const Gpu& gpu, const UniqueIds& input, int64_t key_limit) {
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
    launch_each(gpu, input.count, MakeKeys<Key>{input, table_starts, pairs});
    const auto sorted = sort_pairs(gpu, pairs, input.count, key_limit, spare);
    int64_t* ranks =
        reinterpret_cast<int64_t*>(sorted.keys == pairs.keys ? spare.keys : pairs.keys);
    launch_prefix_sums(gpu, PrefixSum<Firsts<Key>>{{sorted.keys}, input.count, ranks});
    return SortedIds{sorted.values, table_starts, ranks};
  };
  return key_limit <= UINT32_MAX ? sort(uint32_t{}) : sort(uint64_t{});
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
