#include "forward/lookup.h"
#include "forward/lookup_plan.h"
#include "oprack/launch.cuh"
#include "tables/lanes.h"
#include "tables/row_accessor.cuh"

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
template <typename Reader, int kDepth, typename Rows>
__device__ __forceinline__ bool pool_bag(const Lookup& p, const Rows& rows, unsigned slice,
                                         uint64_t thread) {
  constexpr int kWidth = Reader::kWidth;
  __shared__ alignas(16) typename Reader::Address addresses[kThreads];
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

  const Reader reader(rows, feature, span * kWarp * kWidth);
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
    addresses[threadIdx.x] = found ? reader.find(id, first + lane) : Reader::zeros(zero_span);
    factors[threadIdx.x] = found ? factor : 0;
    __syncwarp(peers);
#pragma unroll 1
    for (int done = 0; done < count; done += kDepth) {
      typename Reader::Values loaded[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        loaded[i] = Reader::load(addresses[leader + done + i], read_column);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const float row_factor = factors[leader + done + i];
#pragma unroll
        for (int c = 0; c < kWidth; ++c) sum[c] += static_cast<float>(loaded[i][c]) * row_factor;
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
template <typename Rows, typename Reader, int kDepth, bool kLoops>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(Reader::kWidth, kDepth, kLoops))
    pooled_lookup_kernel(const __grid_constant__ Lookup p, const __grid_constant__ Rows rows,
                         unsigned blocks_per_slice) {
  enter_kernel();
  if (blockIdx.x == 0) p.snapshot.take(threadIdx.x);
  const unsigned slice = blockIdx.x / blocks_per_slice;
  uint64_t thread = uint64_t{blockIdx.x - slice * blocks_per_slice} * kThreads + threadIdx.x;
  while (pool_bag<Reader, kDepth>(p, rows, slice, thread) && kLoops) {
    thread += uint64_t{blocks_per_slice} * kThreads;
  }
}

template <typename Reader, typename Rows>
void launch_pooled(const Gpu& gpu, const Lookup& p, const Rows& rows) {
  const auto blocks_for = [&](int64_t width, int64_t bags, int depth) {
    const RowLanes group(width / Reader::kWidth, std::max(depth, 4));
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
           blocks < most ? pooled_lookup_kernel<Rows, Reader, kDepth, true>
                         : pooled_lookup_kernel<Rows, Reader, kDepth, false>,
           slices * blocks, kThreads, p, rows, blocks);
  });
}

}  // namespace

void launch_pooled_lookup(const Gpu& gpu, const Lookup& p, const RowAccessor& accessor) {
  dispatch_rows(accessor, [&](const auto& rows) {
    dispatch_reader(rows, p.tables.width_divisor,
                    [&]<typename Reader>() { launch_pooled<Reader>(gpu, p, rows); });
  });
}

}  // namespace oprack
