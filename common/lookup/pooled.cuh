// The forward with pooling. It is compiled for each `Reader`, which covers one feature's columns
// from a first one on, and has
//   kWidth, Values, load(address, column): the adjacent values that a lane reads at once;
//   serves(rows, feature): false for a feature that is left to another reader's launch;
//   find(id, position, factor): a row's `Address`. It may scale the row's factor;
//   kHasBias and `bias`: what this lane's rows add to every column;
//   kTakesTwoSlots: whether to compile it for `plan_lookup_slots`;
//   kMostBlocks: the most blocks on an SM that leave it enough registers.
#pragma once

#include "lookup/floats.cuh"
#include "lookup/lanes.h"
#include "lookup/lookup.h"
#include "lookup/lookup_plan.h"
#include "oprack/launch.cuh"

namespace oprack {

// What is read for an id outside its table, and past the end of a bag. That costs less than a test
// before each load.
static __device__ uint4 zero_span[2 * kWarp];

namespace pooled_detail {

constexpr int kThreads = 128;

// It works out the bag anew, so that the usual path need not keep that in registers.
__device__ __forceinline__ void audit_bag(const Lookup& p, uint32_t number, int lane, int lanes) {
  const Bag bag = p.batch.bag(number);
  const uint32_t feature = p.batch.feature_of(p.batch.slice_of(number));
  if (lane == 0) p.audit_offsets(number);
  for (int64_t i = bag.begin + lane; i < bag.end; i += lanes) p.audit_id(i, feature);
}

// How the blocks share out the work. Any blocks after the last slice's check the padding.
struct Grid {
  unsigned blocks_per_slice;
  uint64_t inverse;  // 2^63 / blocks_per_slice, rounded up.
  int64_t longest;   // Longer bags are left to `launch_long_bags`.

  Grid(int64_t blocks, int64_t longest)
      : blocks_per_slice(blocks), inverse(INT64_MAX / blocks + uint64_t{1}), longest(longest) {}

  __device__ __forceinline__ unsigned slice() const { return __umul64hi(2 * blockIdx.x, inverse); }
};

// A group of lanes per bag, as many as its own width needs at `kSlots` vectors each. Each lane
// turns one id into an address, and then all of them read each row. `Count` holds any number of
// threads or ids. The warp stays together, since a barrier for each group costs more than waiting
// for the longest bag. Returns false if the slice has no work for the warp.
template <typename Reader, int kDepth, int kSlots, typename Rows, typename Count>
__device__ __forceinline__ bool pool_bag(const Lookup& p, const Batch& batch, const Rows& rows,
                                         unsigned slice, Count thread, Count longest) {
  constexpr int kWidth = Reader::kWidth;
  __shared__ alignas(16) typename Reader::Address addresses[kThreads];
  __shared__ alignas(16) float factors[kThreads];
  const Feature feature = p.tables.features[batch.feature_of(slice)];
  if (!Reader::serves(rows, feature)) return false;
  const unsigned width = feature.width;
  const RowLanes group((width / kWidth + kSlots - 1) / kSlots, std::max(kDepth, 4));
  Count sample = thread >> group.shift;
  unsigned span = 0;
  if (group.spans > 1) {
    span = sample % group.spans;
    sample /= group.spans;
  }
  const uint32_t first_bag = batch.first_bag(slice), number = first_bag + sample;
  const bool exists = sample < uint32_t(batch.first_bag(slice + 1)) - first_bag;
  if (!__any_sync(~0u, exists)) return false;
  const unsigned lane = threadIdx.x & (group.lanes - 1), stride = group.lanes * kWidth;
  const unsigned column = (span * kWarp * kSlots + lane) * kWidth;
  const Bag bag = exists ? batch.bag(number) : Bag{};
  const bool pools = exists && Count(bag.end - bag.begin) <= longest;
  const Count end = pools ? bag.end : 0;

  Reader reader(rows, feature, span * kWarp * kSlots * kWidth);
  unsigned read_columns[kSlots];  // Spare lanes read along.
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    read_columns[s] = column + s * stride < width ? lane * kWidth + s * stride : 0;
  }
  const int leader =
      (threadIdx.x - lane) / kDepth * kDepth;  // The compiler then sees its alignment.
  const float scale = batch.scale(bag);
  char* output =
      pools && column < width
          ? p.output_at(batch.output_of(number, slice, feature, p.tables.total_width) + column)
          : nullptr;
  // Those two are worked out here because they take fewer registers than what they come from.
  float sums[kSlots][kWidth] = {};
  bool faulty = pools && bag.repaired;
  for (Count first = bag.begin; __any_sync(~0u, first < end); first += group.lanes) {
    const int count = first < end ? min(end - first, Count(group.lanes)) : 0;
    const bool mine = lane < count;
    const int64_t id = mine ? batch.indices[first + lane] : kPaddingId;
    float factor = mine ? batch.sample_weight(first + lane) : 0;
    const bool found = in_range(id, feature.rows);
    faulty |= is_bad_id(id, feature.rows);
    __syncwarp();
    addresses[threadIdx.x] = found ? reader.find(id, first + lane, factor)
                                   : reinterpret_cast<typename Reader::Address>(zero_span);
    factors[threadIdx.x] = found ? factor : 0;
    __syncwarp();
#pragma unroll 1
    for (int done = 0; done < count; done += kDepth) {
      typename Reader::Values loaded[kDepth][kSlots];
#pragma unroll
      for (int i = 0; i < kDepth * kSlots; ++i) {
        loaded[i / kSlots][i % kSlots] =
            reader.load(addresses[leader + done + i / kSlots], read_columns[i % kSlots]);
      }
#pragma unroll
      for (int i = 0; i < kDepth * kSlots; ++i) {
        const float row_factor = factors[leader + done + i / kSlots];
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          sums[i % kSlots][c] += static_cast<float>(loaded[i / kSlots][i % kSlots][c]) * row_factor;
        }
      }
    }
  }

  if constexpr (Reader::kHasBias) {
    const float bias = sum_groups(reader.bias, group.lanes);
#pragma unroll
    for (int i = 0; i < kSlots * kWidth; ++i) sums[i / kWidth][i % kWidth] += bias;
  }
  constexpr int kStoreWidth = kWidth == 1 ? 1 : 4;
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (s == 0 ? !output : read_columns[s] == 0) break;
#pragma unroll
    for (int done = 0; done < kWidth; done += kStoreWidth) {
      Floats<kStoreWidth> result;
#pragma unroll
      for (int c = 0; c < kStoreWidth; ++c) result[c] = sums[s][done + c] * scale;
      result.template store<true>(output, read_columns[s] - read_columns[0] + done, p.output_dtype);
    }
  }

  if (faulty && span == 0) audit_bag(p, number, lane, group.lanes);
  return true;
}

// Blocks per SM. The kernel waits on memory, so for bags of several ids more warps are worth a
// small spill.
constexpr int blocks_per_sm(int width, int depth, int slots, bool general) {
  if (depth * slots == 8) return slots == 2 && width == 4 && !general ? 9 : 8;
  if (general || (depth == 2 && width == 8)) return 10;
  return depth == 2 ? 16 : 12;
}

// Features run one after another, which keeps each table's hot rows in cache. Short bags are bound
// by instructions, so only the `kGeneral` kernel takes a variable batch, counts past 2^31, and
// slices that have fewer blocks than they need.
template <typename Rows, typename Reader, int kDepth, int kSlots, bool kGeneral>
__global__ void __launch_bounds__(kThreads,
                                  std::min(blocks_per_sm(Reader::kWidth, kDepth, kSlots, kGeneral),
                                           int{Reader::kMostBlocks}))
    pooled_lookup_kernel(const __grid_constant__ Lookup p, const __grid_constant__ Rows rows,
                         Grid grid) {
  using Count = std::conditional_t<kGeneral, uint64_t, uint32_t>;
  Batch batch = p.batch;
  if constexpr (!kGeneral) batch.slices = nullptr;  // It is, but now the compiler knows.
  enter_kernel();
  if (blockIdx.x == 0) p.snapshot.take(threadIdx.x);
  const unsigned slice = grid.slice();
  if (slice >= p.batch.slice_count) {
    const int64_t first = p.batch.slice_count * grid.blocks_per_slice;
    return p.audit_all_padding(global_thread() - first * kThreads, (gridDim.x - first) * kThreads);
  }
  Count thread = Count{blockIdx.x - slice * grid.blocks_per_slice} * kThreads + threadIdx.x;
  while (pool_bag<Reader, kDepth, kSlots>(p, batch, rows, slice, thread, Count(grid.longest)) &&
         kGeneral) {
    thread += Count{grid.blocks_per_slice} * kThreads;
  }
}

}  // namespace pooled_detail

// It skips the longest bags, so `launch_long_bags` must follow. Of several readers' launches, one
// `audits_padding`.
template <typename Reader, typename Rows>
void launch_pooled_lookup(const Gpu& gpu, const Lookup& p, const Rows& rows,
                          bool audits_padding = true) {
  using namespace pooled_detail;
  const int64_t longest = plan_longest_bag(p.batch.lookups, p.batch.bags);
  const auto blocks_for = [&](int64_t width, int64_t bags, int depth, int slots) {
    const RowLanes group(ceil_div(width / Reader::kWidth, slots), std::max(depth, 4));
    // Even an empty batch needs a block, to take the snapshot.
    return std::max<int64_t>(1, ceil_div(bags * group.lanes * group.spans, kThreads));
  };
  const int64_t slices = p.batch.slice_count, sms = gpu.sm_count;
  const int64_t mean_width = p.tables.total_width / p.tables.feature_count;
  const int64_t mean = blocks_for(mean_width, p.batch.bags / slices, 4, 1);
  const int depth = plan_lookup_depth(p.batch.lookups, p.batch.bags, slices * mean * kThreads, sms);
  const int64_t auditors = p.bad_count && audits_padding
                               ? std::min(ceil_div(p.batch.lookups, 16 * kThreads), 4 * sms)
                               : 0;
  const auto run = [&]<int kDepth, int kSlots>() {
    // Where one slice is far the largest, blocks for that size would mostly be empty.
    const int64_t most = blocks_for(p.tables.max_width, p.batch.size, kDepth, kSlots);
    const int64_t blocks = std::min(most, std::max(2 * mean / kSlots, 8 * sms));
    const bool general = blocks < most || p.batch.slices ||
                         std::max(blocks * kThreads, p.batch.lookups) > INT32_MAX - kWarp;
    launch(gpu,
           general ? pooled_lookup_kernel<Rows, Reader, kDepth, kSlots, true>
                   : pooled_lookup_kernel<Rows, Reader, kDepth, kSlots, false>,
           slices * blocks + auditors, kThreads, p, rows, Grid(blocks, longest));
  };
  if constexpr (Reader::kTakesTwoSlots) {
    if (plan_lookup_slots(mean_width / Reader::kWidth, depth) == 2) {
      return run.template operator()<4, 2>();
    }
  }
  dispatch_int<1, 2, 4, 8>(depth, [&]<int kDepth>() { run.template operator()<kDepth, 1>(); });
}

}  // namespace oprack
