#include "routing/rank_blocks.h"

#include <cub/block/block_scan.cuh>

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 1024, kNearSums = 4098;
using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct BlockGroup {
  Scan::TempStorage& storage;

  template <typename Body>
  __device__ void each(int64_t count, const Body& body) const {
    for (int64_t i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  }
  __device__ bool any(bool flag) const { return __syncthreads_or(flag); }
  template <typename Value>
  __device__ void prefix_sums(int64_t count, int64_t* sums, const Value& value) const {
    int64_t carry = 0;
    for (int64_t first = 0; first < count; first += kThreads) {
      const int64_t i = first + threadIdx.x;
      int64_t before, total;
      Scan(storage).ExclusiveSum(i < count ? value(i) : int64_t{0}, before, total);
      if (i < count) sums[i] = carry + before;
      carry += total;
      __syncthreads();
    }
    each(1, [&](int64_t) { sums[count] = carry; });
  }
};

__global__ void __launch_bounds__(kThreads)
    rank_blocks_kernel(const __grid_constant__ RankBlocks blocks) {
  __shared__ Scan::TempStorage storage;
  __shared__ int64_t near[kNearSums];
  // Each step reads what the last one wrote, which is quicker in shared memory.
  const int64_t sums = blocks.blocks() + blocks.chosen_blocks() + 2;
  RankBlocks own = blocks;
  if (sums <= kNearSums) own.by_rank = near, own.by_expert = near + blocks.blocks() + 1;
  enter_kernel();
  own.sum(BlockGroup{storage});
  for (int i = threadIdx.x; sums <= kNearSums && i < sums; i += kThreads) {
    blocks.by_rank[i] = near[i];
  }
}

}  // namespace

void launch_rank_blocks(const Gpu& gpu, const RankBlocks& blocks) {
  launch(gpu, rank_blocks_kernel, 1, kThreads, blocks);
}

}  // namespace oprack
