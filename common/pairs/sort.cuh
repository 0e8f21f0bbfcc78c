// The GPU's sort. A wheel instantiates `launch_sort` for its own orders, in one file.
#pragma once

#include <cub/block/block_scan.cuh>

#include "oprack/launch.cuh"
#include "pairs/few_pairs.cuh"
#include "pairs/sort.h"
#include "pairs/sort_plan.h"
#include "sparse/inverse_index.h"

namespace oprack {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;
static_assert(kMaxChunks <= kWarps);
constexpr uint32_t kNoKey = UINT32_MAX;

// What a block found in its chunk.
struct ChunkCounts {
  uint32_t of_key[kMaxKeysPerRange];
  uint32_t lower;  // The pairs whose keys are below the block's.
};

// Each warp has one stretch of its block's chunk.
template <typename Index>
struct Stretch {
  using Unsigned = std::make_unsigned_t<Index>;
  const Unsigned* values;
  uint32_t limit, first_key, key_count;
  int chunk, range, begin, end, valid_end;

  __device__ __forceinline__ Stretch(const Keys& keys, const SortPlan& plan)
      : values(static_cast<const Unsigned*>(keys.values.data)),
        limit(keys.limit),
        key_count(plan.keys_per_range),
        chunk(blockIdx.x / plan.key_ranges),
        range(blockIdx.x % plan.key_ranges) {
    const uint32_t pairs = keys.pairs.all, threads = plan.chunks * kThreads;
    const int size = (pairs + threads - 1) / threads * kWarp;
    first_key = range * key_count;
    begin = (chunk * kWarps + threadIdx.x / kWarp) * size;
    end = min(begin + size, static_cast<int>(pairs));
  }

  __device__ __forceinline__ bool mine(uint32_t key) const { return key - first_key < key_count; }

  // The lanes call `body(pair, key)` together, for 32 pairs at a time and in order, with kNoKey
  // past the end.
  template <typename Body>
  __device__ __forceinline__ void visit(const Body& body) const {
    constexpr int kAhead = 8;
    for (int base = begin; base < end; base += kAhead * kWarp) {
      const int first = base + threadIdx.x % kWarp;
      Unsigned held[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        held[i] = first + i * kWarp < valid_end ? values[first + i * kWarp] : limit;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (base + i * kWarp >= end) break;
        const uint32_t key = held[i] < limit ? held[i] : limit;
        body(first + i * kWarp, first + i * kWarp < end ? key : kNoKey);
      }
    }
  }

  // Adds each of the block's keys to its counter, and the lower ones to `lower`.
  __device__ __forceinline__ void count(const ValidCount& valid, uint32_t* of_key,
                                        uint32_t& lower) {
    valid_end = min(end, static_cast<int>(valid.get()));
    uint32_t found = 0;
    visit([&](int, uint32_t key) {
      found += key < first_key;
      if (mine(key)) atomicAdd(of_key + key - first_key, 1u);
    });
    found = __reduce_add_sync(~0u, found);
    if (threadIdx.x % kWarp == 0) atomicAdd(&lower, found);
  }
};

template <typename Index>
__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ Keys keys, SortPlan plan, ChunkCounts* counts) {
  __shared__ ChunkCounts found;
  Stretch<Index> stretch(keys, plan);
  if (threadIdx.x < kMaxKeysPerRange) found.of_key[threadIdx.x] = 0;
  if (threadIdx.x == 0) found.lower = 0;
  __syncthreads();
  enter_kernel();
  stretch.count(keys.pairs, found.of_key, found.lower);
  __syncthreads();
  if (threadIdx.x < kMaxKeysPerRange) {
    counts[blockIdx.x].of_key[threadIdx.x] = found.of_key[threadIdx.x];
  }
  if (threadIdx.x == 0) counts[blockIdx.x].lower = found.lower;
}

// Blocks need nothing from each other: a block learns where its keys start from the number of pairs
// with lower ones.
template <typename Index, typename Order>
__global__ void __launch_bounds__(kThreads)
    place_kernel(const __grid_constant__ Keys keys, SortPlan plan, const ChunkCounts* counts,
                 const __grid_constant__ Order order) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ uint32_t cursors[kWarps][kMaxKeysPerRange];
  __shared__ uint32_t in_earlier[kMaxKeysPerRange], in_later[kMaxKeysPerRange], lower;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  Stretch<Index> stretch(keys, plan);
  for (int i = lane; i < plan.keys_per_range; i += kWarp) cursors[warp][i] = 0;
  if (threadIdx.x < kMaxKeysPerRange) in_earlier[threadIdx.x] = in_later[threadIdx.x] = 0;
  if (threadIdx.x == 0) lower = 0;
  __syncthreads();
  enter_kernel();

  // Each warp brings in the counts of one other chunk.
  constexpr int kEach = kMaxKeysPerRange / kWarp;
  const bool brings = warp < plan.chunks && warp != stretch.chunk;
  const ChunkCounts* other = counts + warp * plan.key_ranges + stretch.range;
  uint32_t brought[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) brought[i] = brings ? other->of_key[i * kWarp + lane] : 0;
  const uint32_t brought_lower = brings ? other->lower : 0;
  stretch.count(keys.pairs, cursors[warp], lower);
  if (brings) {
    uint32_t* sums = warp < stretch.chunk ? in_earlier : in_later;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (brought[i] > 0) atomicAdd(sums + i * kWarp + lane, brought[i]);
    }
    if (lane == 0) atomicAdd(&lower, brought_lower);
  }
  __syncthreads();
  const bool saw_skipped =
      stretch.mine(stretch.limit) && cursors[warp][stretch.limit - stretch.first_key] > 0;

  // A thread per key turns the warps' counts into the positions of their first pairs.
  const uint32_t own_key = stretch.first_key + threadIdx.x;
  const bool has_key = stretch.mine(own_key) && own_key <= stretch.limit;
  uint32_t size = 0, position;
  if (has_key) {
    size = in_earlier[threadIdx.x] + in_later[threadIdx.x];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) size += cursors[w][threadIdx.x];
  }
  Scan(scan_storage).ExclusiveSum(size, position);
  if (has_key) {
    position += lower;
    if (stretch.chunk == 0) order.group(own_key, position, position + size);
    position += in_earlier[threadIdx.x];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const uint32_t count = cursors[w][threadIdx.x];
      cursors[w][threadIdx.x] = position;
      position += count;
    }
  }
  __syncthreads();

  stretch.visit([&](int pair, uint32_t key) {
    const unsigned placing = __ballot_sync(~0u, stretch.mine(key));
    if (placing == 0) return;
    if (stretch.mine(key)) {
      uint32_t& cursor = cursors[warp][key - stretch.first_key];
      const unsigned peers = __match_any_sync(placing, key);
      const int earlier = __popc(peers & ((1u << lane) - 1));
      const uint32_t first = cursor;
      __syncwarp(placing);
      if (earlier == 0) cursor = first + __popc(peers);
      order.place(first + earlier, pair, key);
    }
    __syncwarp();
  });
  if (!saw_skipped) return;
  for (int pair = stretch.begin + lane; pair < stretch.valid_end; pair += kWarp) {
    keys.check(pair, static_cast<Index>(stretch.values[pair]));
  }
}

template <typename Order>
__global__ void __launch_bounds__(kFewPairsThreads)
    few_pairs_kernel(const __grid_constant__ Keys keys, const __grid_constant__ Order order) {
  __shared__ alignas(16) int32_t key_of[kFewPairs];
  const int pair = threadIdx.x;
  enter_kernel();
  const int64_t value = pair < keys.pairs.all ? keys.values[pair] : 0;
  const bool valid = pair < keys.pairs.get();
  if (pair < kFewPairs) {
    const int key = valid && in_range(value, keys.limit) ? value : keys.limit;
    key_of[pair] = pair < keys.pairs.all ? key : INT32_MAX;
  }
  __syncthreads();
  sort_few_pairs(key_of, keys.pairs.all, keys.limit, order);
  if (valid) keys.check(pair, value);
}

}  // namespace

template <typename Order>
void launch_sort(const Gpu& gpu, const Keys& keys, const Order& order) {
  const int64_t pairs = keys.pairs.all;
  if (pairs <= kFewPairs && kFewPairs + keys.limit < kFewPairsThreads) {
    const int threads = round_up(kFewPairs + keys.limit + 1, kWarp);
    return launch(gpu, few_pairs_kernel<Order>, 1, threads, keys, order);
  }
  if (const SortPlan plan = plan_sort(pairs, keys.limit, gpu.sm_count); plan.chunks > 0) {
    const int blocks = plan.chunks * plan.key_ranges;
    ChunkCounts* counts = plan.chunks > 1 ? gpu.allocate<ChunkCounts>(blocks) : nullptr;
    const auto group = [&]<typename Index>(Index) {
      if (counts != nullptr) launch(gpu, count_kernel<Index>, blocks, kThreads, keys, plan, counts);
      launch(gpu, place_kernel<Index, Order>, blocks, kThreads, keys, plan, counts, order);
    };
    return keys.values.wide ? group(int64_t{}) : group(int32_t{});
  }
  uint32_t* key_of = gpu.allocate<uint32_t>(pairs);
  launch_each(gpu, pairs, WriteKey{keys, key_of});
  const InverseIndex groups = invert_index(gpu, key_of, pairs, keys.limit);
  const WriteOrder<Order> write{keys, groups.starts, groups.picks, order};
  launch_each(gpu, write.steps(), write);
}

}  // namespace oprack
