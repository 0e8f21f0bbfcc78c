#include "floats.cuh"
#include "lanes.h"
#include "lookup.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// What is read for an id outside its table, and past the end of a bag. That
// costs less than a test before each load.
__device__ uint4 zero_span[kWarp];

// It works out the bag anew, so that the usual path need not keep that in registers.
__device__ __forceinline__ void audit_bag(const Lookup& p, uint32_t number, int lane, int lanes) {
  const Bag bag = p.batch.bag(number);
  const uint32_t feature = p.batch.feature_of(p.batch.slice_of(number));
  if (lane == 0) p.audit_offsets(number);
  for (int64_t i = bag.begin + lane; i < bag.end; i += lanes) p.audit_id(i, feature);
}

// A group of lanes per bag, as many as its own width needs. Each lane turns one id into an address,
// and then all of them read each row. Returns false if the slice has no work for this `thread`.
template <typename T, int kWidth, int kDepth>
__device__ __forceinline__ bool pool_bag(const Lookup& p, unsigned slice, uint64_t thread) {
  using Values = Vector<T, kWidth>;
  __shared__ alignas(16) const T* addresses[kThreads];
  __shared__ alignas(16) float factors[kThreads];
  const Feature feature = p.tables.features[p.batch.feature_of(slice)];
  const int width = feature.width;
  const RowLanes group(width / kWidth, std::max(kDepth, 4));
  const uint64_t job = thread >> group.shift;
  const int64_t sample = group.spans == 1 ? job : job / group.spans;
  const int64_t number = p.batch.first_bag(slice) + sample;
  if (number >= p.batch.first_bag(slice + 1)) return false;
  const int span = job - sample * group.spans;
  const int lane = threadIdx.x & (group.lanes - 1);
  const int column = (span * kWarp + lane) * kWidth;
  const unsigned peers = (~0u >> (kWarp - group.lanes)) << (threadIdx.x - lane) % kWarp;
  const Bag bag = p.batch.bag(number);

  const T* table =
      reinterpret_cast<const T*>(p.tables.first_row_of(feature)) + span * kWarp * kWidth;
  const unsigned read_column = column < width ? lane * kWidth : 0;  // Spare lanes read along.
  const int leader =
      (threadIdx.x - lane) / kDepth * kDepth;  // The compiler then sees its alignment.
  const float scale = p.batch.scale(bag);
  char* output =
      column < width
          ? p.output_at(p.batch.output_of(number, slice, feature, p.tables.total_width) + column)
          : nullptr;
  // Those two are worked out here because they take fewer registers than what they come from.
  float sum[kWidth] = {};
  bool faulty = bag.repaired;
  for (int64_t first = bag.begin; first < bag.end; first += group.lanes) {
    const int count = min(bag.end - first, int64_t{group.lanes});
    const bool mine = lane < count;
    const int64_t id = mine ? p.batch.indices[first + lane] : kPaddingId;
    const float factor = mine ? p.batch.sample_weight(first + lane) : 0;
    const bool found = in_range(id, feature.rows);
    faulty |= is_bad_id(id, feature.rows);
    __syncwarp(peers);
    addresses[threadIdx.x] = found ? table + id * width : reinterpret_cast<const T*>(zero_span);
    factors[threadIdx.x] = found ? factor : 0;
    __syncwarp(peers);
#pragma unroll 1
    for (int done = 0; done < count; done += kDepth) {
      Values rows[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const T* row = addresses[leader + done + i];
        rows[i] = Values::load(global(row) + read_column);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const float row_factor = factors[leader + done + i];
#pragma unroll
        for (int c = 0; c < kWidth; ++c) sum[c] += static_cast<float>(rows[i][c]) * row_factor;
      }
    }
  }

  constexpr int kStoreWidth = kWidth == 1 ? 1 : 4;
#pragma unroll
  for (int done = 0; done < kWidth; done += kStoreWidth) {
    Floats<kStoreWidth> result;
#pragma unroll
    for (int c = 0; c < kStoreWidth; ++c) result[c] = sum[done + c] * scale;
    if (output) result.template store<true>(output, done, p.output_dtype);
  }

  if (faulty && span == 0) audit_bag(p, number, lane, group.lanes);
  return true;
}

// Blocks per SM. The kernel waits on memory, so for bags of several ids more warps are worth a
// small spill.
constexpr int blocks_per_sm(int width, int depth, bool loops) {
  if (depth == 8) return 8;
  if (loops || depth == 1 || (depth == 2 && width == 8)) return 10;
  return depth == 2 ? 16 : 12;
}

// Features run one after another, which keeps each table's hot rows in cache. With `kLoops`, a
// slice may have fewer blocks than it needs.
template <typename T, int kWidth, int kDepth, bool kLoops>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kWidth, kDepth, kLoops))
    pooled_lookup_kernel(const __grid_constant__ Lookup p, unsigned blocks_per_slice) {
  enter_kernel();
  if (blockIdx.x == 0) p.snapshot.take(threadIdx.x);
  const unsigned slice = blockIdx.x / blocks_per_slice;
  uint64_t thread = uint64_t{blockIdx.x - slice * blocks_per_slice} * kThreads + threadIdx.x;
  while (pool_bag<T, kWidth, kDepth>(p, slice, thread) && kLoops) {
    thread += uint64_t{blocks_per_slice} * kThreads;
  }
}

template <typename T, int kWidth>
void launch_pooled(const Gpu& gpu, const Lookup& p) {
  const auto blocks_for = [&](int64_t width, int64_t bags, int depth) {
    const RowLanes group(width / kWidth, std::max(depth, 4));
    // Even an empty batch needs a block, to take the snapshot.
    return std::max<int64_t>(1, ceil_div(bags * group.lanes * group.spans, kThreads));
  };
  const int64_t slices = p.batch.slice_count;
  const int64_t mean =
      blocks_for(p.tables.total_width / p.tables.feature_count, p.batch.bags / slices, 4);
  const int depth =
      plan_lookup_depth(p.batch.lookups, p.batch.bags, slices * mean * kThreads, gpu.sm_count);
  dispatch_int<1, 2, 4, 8>(depth, [&]<int kDepth>() {
    // Where one slice is far the largest, blocks for that size would mostly be empty.
    const int64_t most = blocks_for(p.tables.max_width, p.batch.size, kDepth);
    const int64_t blocks = std::min(most, std::max<int64_t>(2 * mean, 8 * gpu.sm_count));
    launch(gpu,
           blocks < most ? pooled_lookup_kernel<T, kWidth, kDepth, true>
                         : pooled_lookup_kernel<T, kWidth, kDepth, false>,
           slices * blocks, kThreads, p, blocks);
  });
}

}  // namespace

void launch_pooled_lookup(const Gpu& gpu, const Lookup& p) {
  dispatch_float(p.tables.dtype, [&]<typename T>() {
    constexpr int kFull = kVectorBytes / sizeof(T);
    if (p.tables.width_divisor % kFull == 0) return launch_pooled<T, kFull>(gpu, p);
    if (p.tables.width_divisor % 4 == 0) return launch_pooled<T, 4>(gpu, p);
    launch_pooled<T, 1>(gpu, p);
  });
}

}  // namespace oprack
