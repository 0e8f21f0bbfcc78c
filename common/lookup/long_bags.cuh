// Pools each very long bag with a whole block. Only the GPU knows whether there is one, so this
// runs beside the end of the kernel for the other bags, where finding none costs next to nothing.
// It reads rows with `load_row` and `unpack_row`, as sequence.cuh does.
#pragma once

#include "lookup/floats.cuh"
#include "lookup/lanes.h"
#include "lookup/lookup.h"
#include "lookup/lookup_plan.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace long_bags_detail {

constexpr int kThreads = 512;
constexpr int kDepth = 8;

// The warps take 32 ids each in turn. The groups' sums are then added in their order.
template <int kWidth, typename Rows>
__device__ __forceinline__ void pool_long_bag(const Lookup& p, const Rows& rows, uint32_t number) {
  using Row = typename Rows::Row;
  __shared__ Row addresses[kThreads];
  __shared__ float factors[kThreads];
  __shared__ Bits<kWidth * sizeof(float)> sums[kThreads];
  const uint32_t slice = p.batch.slice_of(number), feature_number = p.batch.feature_of(slice);
  const Feature feature = p.tables.features[feature_number];
  const Bag bag = p.batch.bag(number);
  const RowLanes group(feature.width / kWidth, kDepth);
  const int lane = threadIdx.x & (group.lanes - 1), leader = threadIdx.x - lane;
  if (threadIdx.x == 0) p.audit_offsets(number);

  for (int span = 0; span < group.spans; ++span) {
    const int column = (span * kWarp + lane) * kWidth;
    Floats<kWidth> sum;
    for (int64_t at = bag.begin + threadIdx.x; at - threadIdx.x % kWarp < bag.end; at += kThreads) {
      const int64_t id = at < bag.end ? p.batch.indices[at] : kPaddingId;
      const bool found = in_range(id, feature.rows);
      if (span == 0 && is_bad_id(id, feature.rows)) p.audit_id(at, feature_number);
      __syncwarp();
      addresses[threadIdx.x] = found ? rows.table(feature).find(id, at) : Row{};
      factors[threadIdx.x] = found ? p.batch.sample_weight(at) : 0;
      __syncwarp();
      for (int done = 0; done < group.lanes && column < feature.width; done += kDepth) {
        Floats<kWidth> loaded[kDepth];
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const Row row = addresses[leader + done + i];
          if (row) load_row(rows, loaded[i], row, column);
        }
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          unpack_row(rows, loaded[i], addresses[leader + done + i]);
          sum.add(loaded[i], factors[leader + done + i]);
        }
      }
    }
    __syncthreads();  // The last sums have been read.
    sums[threadIdx.x] = sum.values.raw;
    __syncthreads();
    if (leader > 0 || column >= feature.width) continue;
    for (int other = lane + group.lanes; other < kThreads; other += group.lanes) {
      sum.add({{sums[other]}});
    }
    Floats<kWidth> result;
    result.add(sum, p.batch.scale(bag));
    result.store(p.output_at(p.batch.output_of(number, slice, feature, p.tables.total_width)),
                 column, p.output_dtype);
  }
}

// The bags are dealt to the blocks in runs of 2^`run_shift`.
template <typename Rows, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    long_bags_kernel(const __grid_constant__ Lookup p, const __grid_constant__ Rows rows,
                     int64_t longest, int run_shift) {
  __shared__ uint32_t found[kThreads], count;
  // The two halves of `enter_kernel`. This needs nothing from the kernel before it, which has
  // waited for all earlier work, but must not end before that one does.
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  const int64_t run = int64_t{threadIdx.x >> run_shift} * gridDim.x + blockIdx.x;
  const int64_t own = run << run_shift | (threadIdx.x & ((1 << run_shift) - 1));
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  // A first look, with several loads in flight. The last bag may be longer than its offsets say.
  const bool may_have_one = with_pointer(p.batch.offsets, [&](const auto* offsets) {
    bool any = false;
#pragma unroll 4
    for (int64_t bag = own; bag < p.batch.bags; bag += stride) {
      const int64_t begin = clamp(offsets[bag], 0, p.batch.lookups), end = offsets[bag + 1];
      any |= end > begin + longest || (bag + 1 == p.batch.bags && end < p.batch.lookups);
    }
    return any;
  });
  const int64_t searched = __syncthreads_or(may_have_one) ? p.batch.bags : 0;
  for (int64_t first = 0; first < searched; first += stride) {
    const Bag bag = first + own < p.batch.bags ? p.batch.bag(first + own) : Bag{};
    const bool is_long = bag.end - bag.begin > longest;
    if (threadIdx.x == 0) count = 0;
    const int total = __syncthreads_count(is_long);
    if (total == 0) continue;
    if (is_long) found[atomicAdd(&count, 1)] = first + own;
    __syncthreads();
    for (int i = 0; i < total; ++i) pool_long_bag<kWidth>(p, rows, found[i]);
  }
#if __CUDA_ARCH__ >= 900
  if (blockIdx.x == 0) cudaGridDependencySynchronize();
#endif
}

}  // namespace long_bags_detail

// It must directly follow `launch_pooled_lookup`.
template <typename Rows>
void launch_long_bags(const Gpu& gpu, const Lookup& p, const Rows& rows) {
  using namespace long_bags_detail;
  const int64_t longest = plan_longest_bag(p.batch.lookups, p.batch.bags);
  if (longest >= p.batch.lookups) return;
  const int64_t blocks = std::min({p.batch.bags, p.batch.lookups / longest, 2L * gpu.sm_count});
  if (blocks == 0) return;
  // Long runs read the offsets well, and short ones part a feature's long bags.
  const unsigned run = power_of_two_within(p.batch.bags / (blocks * 128), 1, kWarp);
  dispatch_vector<float>(p.tables.width_divisor % 4 == 0, [&]<int kWidth>() {
    launch(gpu, long_bags_kernel<Rows, kWidth>, blocks, kThreads, p, rows, longest,
           std::countr_zero(run));
  });
}

}  // namespace oprack
