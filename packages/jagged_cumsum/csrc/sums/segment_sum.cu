#include "sums/segment_sum.h"

#include "oprack/dispatch.h"
#include "sparse/tile_map.cuh"

namespace oprack {
namespace {

constexpr int kChunk = SegmentSum::kChunk;
constexpr int kInFlight = 8;

// This lane's part of the sum of `values` over `range`.
template <typename Sum, typename T>
__device__ __forceinline__ Sum lane_sum(const T* values, Range range, int lane, int lanes) {
  Sum sum = 0;
  for (int64_t first = range.begin + lane; first < range.end; first += kInFlight * lanes) {
    const int left = min(range.end - first, int64_t{kInFlight} * lanes);
    T loaded[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k)
      loaded[k] = k * lanes < left ? values[first + k * lanes] : T{};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if constexpr (std::is_same_v<T, Sum>) {
        sum += loaded[k];
      } else {
        sum += upconvert(loaded[k]);
      }
    }
  }
  return sum;
}

// A warp per chunk. One that a bound cuts is not read, and gets 0.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    chunk_sums_kernel(const __grid_constant__ SegmentSum sum, SumOf<T>* chunk_sums) {
  enter_kernel();
  const int64_t chunk = global_thread() / kWarp;
  const Range range{chunk * kChunk, (chunk + 1) * kChunk};
  if (range.end > sum.count) return;
  const int64_t s = narrow_down(sum, sum.segments, range.begin, 1).begin;
  SumOf<T> part = 0;
  if (sum[s + 1] >= range.end) {
    part = lane_sum<SumOf<T>>(static_cast<const T*>(sum.values), range, threadIdx.x % kWarp, kWarp);
  }
  part = scan_lanes(part);
  if (threadIdx.x % kWarp == kWarp - 1) chunk_sums[chunk] = part;
}

// Each segment has `lanes` lanes, which suit the average length. A much longer one goes to their
// warp, and one with whole chunks to the block.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    segment_sum_kernel(const __grid_constant__ SegmentSum sum, const SumOf<T>* chunk_sums,
                       int lanes, int per_block) {
  using Sum = SumOf<T>;
  __shared__ Sum warp_sums[kBlockWarps];
  __shared__ uint32_t for_block[kBlockWarps];
  enter_kernel();
  const T* values = static_cast<const T*>(sum.values);
  const int shift = __ffs(lanes) - 1, lane = threadIdx.x & (lanes - 1);
  const auto segment_of = [&](int thread) {
    return int64_t{blockIdx.x} * per_block + (thread >> shift);
  };
  const int64_t s = segment_of(threadIdx.x);
  const bool active = (threadIdx.x >> shift) < per_block && s < sum.segments;
  const Range range = active ? sum.values_of(s) : Range{};
  const bool longer = range.size() > 8 * kInFlight * lanes, longest = range.size() > 2 * kChunk;
  const bool leads = lane == lanes - 1;

  const Sum own = scan_lanes(lane_sum<Sum>(values, longer ? Range{} : range, lane, lanes), lanes);
  if (active && leads && !longer) sum.store<T>(s, own);

  const int first_of_warp = threadIdx.x / kWarp * kWarp;
  for (uint32_t left = __ballot_sync(~0u, leads && longer && !longest); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const Range theirs{__shfl_sync(~0u, range.begin, owner), __shfl_sync(~0u, range.end, owner)};
    const Sum total = scan_lanes(lane_sum<Sum>(values, theirs, threadIdx.x % kWarp, kWarp));
    if (threadIdx.x % kWarp == kWarp - 1) sum.store<T>(segment_of(first_of_warp + owner), total);
  }

  const uint32_t passed_on = __ballot_sync(~0u, leads && longest);
  if (threadIdx.x == first_of_warp) for_block[threadIdx.x / kWarp] = passed_on;
  if (!__syncthreads_or(longest)) return;
  for (int warp = 0; warp < kBlockWarps; ++warp) {
    for (uint32_t left = for_block[warp]; left; left &= left - 1) {
      const int64_t owner = segment_of(warp * kWarp + __ffs(left) - 1);
      const Range all = sum.values_of(owner), inner = SegmentSum::whole_chunks(all);
      const Range chunks{inner.begin / kChunk, inner.end / kChunk};
      const Sum part = lane_sum<Sum>(values, {all.begin, inner.begin}, threadIdx.x, kBlockThreads) +
                       lane_sum<Sum>(values, {inner.end, all.end}, threadIdx.x, kBlockThreads) +
                       lane_sum<Sum>(chunk_sums, chunks, threadIdx.x, kBlockThreads);
      const Sum total = scan_block(part, warp_sums).total;
      if (threadIdx.x == 0) sum.store<T>(owner, total);
      __syncthreads();
    }
  }
}

}  // namespace

void launch_segment_sum(const Gpu& gpu, const SegmentSum& sum) {
  dispatch_number(sum.dtype, [&]<typename T>() {
    SumOf<T>* chunk_sums = nullptr;
    if (sum.count > 2 * kChunk) {
      chunk_sums = gpu.allocate<SumOf<T>>(sum.count / kChunk);
      launch(gpu, chunk_sums_kernel<T>, ceil_div(sum.count / kChunk, kBlockWarps), kBlockThreads,
             sum, chunk_sums);
    }
    const int64_t average = sum.count / sum.segments;
    const int lanes = plan_lanes(average, 4 * kInFlight);
    const int per_block = average > kChunk * 3 / 2 ? 1 : kBlockThreads / lanes;
    launch(gpu, segment_sum_kernel<T>, ceil_div(sum.segments, per_block), kBlockThreads, sum,
           chunk_sums, lanes, per_block);
  });
}

}  // namespace oprack
