#include "grouping.h"

#include <cub/block/block_scan.cuh>

#include "oprack/launch.cuh"
#include "orders.h"
#include "sparse/pickers.h"

namespace oprack {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;
constexpr uint32_t kNoKey = UINT32_MAX;

// Each warp has one stretch of the pairs. Its lanes call `body(pair, key)` together, for 32 pairs
// at a time and in order, with kNoKey past the end. Every block does this twice, so it must be
// lean.
template <typename Index, typename Body>
__device__ __forceinline__ void visit_stretch(const Keys& keys, int valid, const Body& body) {
  using Unsigned = std::make_unsigned_t<Index>;
  constexpr int kAhead = 8;
  const Unsigned* values = static_cast<const Unsigned*>(keys.values.data);
  const uint32_t limit = keys.limit;
  const int pairs = keys.pairs.all;
  const int stretch = (pairs + kThreads - 1) / kThreads * kWarp;
  const int begin = threadIdx.x / kWarp * stretch, end = min(begin + stretch, pairs);
  const int valid_end = min(end, valid);
  for (int base = begin; base < end; base += kAhead * kWarp) {
    const int first = base + threadIdx.x % kWarp;
    Unsigned held[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      held[i] = first + i * kWarp < valid_end ? values[first + i * kWarp] : limit;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const uint32_t key = held[i] < limit ? held[i] : limit;
      body(first + i * kWarp, first + i * kWarp < end ? key : kNoKey);
    }
  }
}

// Blocks need nothing from each other: a block learns where its keys start by counting the pairs
// with lower ones.
template <typename Index, typename Order>
__global__ void __launch_bounds__(kThreads)
    grouping_kernel(const __grid_constant__ Keys keys, uint32_t keys_per_block,
                    const __grid_constant__ Order order) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ uint32_t cursors[kWarps][kMaxKeysPerBlock];
  __shared__ uint32_t lower_by_warp[kWarps];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const uint32_t first_key = blockIdx.x * keys_per_block;
  for (int i = lane; i < keys_per_block; i += kWarp) cursors[warp][i] = 0;
  __syncwarp();
  enter_kernel();
  const int valid = keys.pairs.get();

  uint32_t lower = 0;
  visit_stretch<Index>(keys, valid, [&](int, uint32_t key) {
    lower += key < first_key;
    if (key - first_key < keys_per_block) atomicAdd(&cursors[warp][key - first_key], 1u);
  });
  lower = __reduce_add_sync(~0u, lower);
  if (lane == 0) lower_by_warp[warp] = lower;
  __syncthreads();

  // A thread per key turns the warps' counts into the positions of their first pairs.
  const bool has_key = threadIdx.x < keys_per_block && first_key + threadIdx.x <= keys.limit;
  uint32_t size = 0, position;
  if (has_key) {
#pragma unroll
    for (int w = 0; w < kWarps; ++w) size += cursors[w][threadIdx.x];
  }
  Scan(scan_storage).ExclusiveSum(size, position);
  position += __reduce_add_sync(~0u, lower_by_warp[lane]);
  if (has_key) {
    order.group(first_key + threadIdx.x, position, position + size);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const uint32_t count = cursors[w][threadIdx.x];
      cursors[w][threadIdx.x] = position;
      position += count;
    }
  }
  __syncthreads();

  visit_stretch<Index>(keys, valid, [&](int pair, uint32_t key) {
    const bool mine = key - first_key < keys_per_block;
    const unsigned placing = __ballot_sync(~0u, mine);
    if (placing == 0) return;
    if (mine) {
      uint32_t& cursor = cursors[warp][key - first_key];
      const unsigned peers = __match_any_sync(placing, key);
      const int earlier = __popc(peers & ((1u << lane) - 1));
      const uint32_t first = cursor;
      __syncwarp(placing);
      if (earlier == 0) cursor = first + __popc(peers);
      order.place(first + earlier, pair, key);
    }
    __syncwarp();
  });
  for (int pair = global_thread(); pair < valid; pair += gridDim.x * kThreads) {
    keys.check(pair, static_cast<const Index*>(keys.values.data)[pair]);
  }
}

}  // namespace

template <typename Order>
void launch_grouping(const Gpu& gpu, const Keys& keys, const Order& order) {
  const int64_t pairs = keys.pairs.all;
  if (const GroupingPlan plan = plan_grouping(pairs, keys.limit, gpu.sm_count); plan.blocks > 0) {
    const auto kernel =
        keys.values.wide ? grouping_kernel<int64_t, Order> : grouping_kernel<int32_t, Order>;
    return launch(gpu, kernel, plan.blocks, kThreads, keys, plan.keys_per_block, order);
  }
  uint32_t* key_of = gpu.allocate<uint32_t>(pairs);
  launch_each(gpu, pairs, WriteKey{keys, key_of});
  const Pickers groups = group_pickers(gpu, key_of, pairs, keys.limit);
  const WriteOrder<Order> write{keys, groups.starts, groups.picks, order};
  launch_each(gpu, write.steps(), write);
}

template void launch_grouping(const Gpu&, const Keys&, const ShuffledOrder&);
template void launch_grouping(const Gpu&, const Keys&, const PlanOrder&);
template void launch_grouping(const Gpu&, const Keys&, const TokenOrder&);

}  // namespace oprack
