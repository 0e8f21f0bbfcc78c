#include "sorted_lookups.h"

#include "oprack/sort.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;

// One thread per lookup, not per bag: long bags cost no more, and each pair is written exactly
// once whatever the offsets hold.
template <typename Row>
__global__ void list_lookups_kernel(Update p, Pairs<Row, uint32_t> pairs) {
  enter_kernel();
  const int64_t position = global_thread();
  if (position >= p.batch.lookups) return;
  const int64_t bag = p.batch.bag_of(position);
  pairs.keys[position] = p.row_of(position, bag);
  pairs.values[position] = bag;
}

template <typename Row>
SortedLookups sort_as(const Gpu& gpu, const Update& p) {
  const int64_t count = p.batch.lookups;
  auto pairs = Pairs<Row, uint32_t>::allocate(gpu, count);
  launch(gpu, list_lookups_kernel<Row>, ceil_div(count, kThreads), kThreads, p, pairs);
  pairs = sort_pairs(gpu, pairs, count, p.total_rows);
  return {pairs.keys, pairs.values, count, p.total_rows, sizeof(Row) == 8};
}

}  // namespace

SortedLookups sort_lookups(const Gpu& gpu, const Update& p) {
  return p.total_rows <= UINT32_MAX ? sort_as<uint32_t>(gpu, p) : sort_as<uint64_t>(gpu, p);
}

}  // namespace oprack
