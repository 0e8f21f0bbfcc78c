#include "permute/copy_rows.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "permute/gather_plan.h"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// For a warp that looks for one value: each step leaves a 32nd of the range.
struct WarpSearch {
  __device__ __forceinline__ int64_t operator()(const int64_t* sorted, int64_t count,
                                                int64_t value) const {
    int64_t low = 0;
    for (int shift = (63 - __clzll((count - 1) | 1)) / 5 * 5; count > 0 && shift >= 0; shift -= 5) {
      const int64_t at = low + (int64_t{threadIdx.x % kWarp} << shift);
      const int reached = __popc(__ballot_sync(~0u, at < count && sorted[at] <= value));
      low += int64_t{max(reached - 1, 0)} << shift;
    }
    return low;
  }
};

template <typename Origin>
__device__ __forceinline__ int64_t find(const Origin& origin, int64_t row, const GatherPlan& plan) {
  return plan.lanes == kWarp ? origin(row, WarpSearch{}) : origin(row);
}

// A thread's units of a row. `p.source` counts in units here. A block moves the same chunk of
// several adjacent rows.
template <typename Unit, int kUnits>
struct Share {
  const CopyRows& p;
  int lanes;
  int64_t row, first;

  __device__ __forceinline__ Share(const CopyRows& p, const GatherPlan& plan, unsigned row_blocks)
      : p(p), lanes(plan.lanes) {
    const auto [chunk, row_block] = plan.locate(blockIdx.x, row_blocks);
    row = (row_block * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
    first = chunk * lanes * kUnits + (threadIdx.x & (lanes - 1));
  }

  __device__ __forceinline__ Array<Unit, kUnits> load(int64_t from) const {
    Array<Unit, kUnits> units{};
#pragma unroll
    for (int v = 0; v < kUnits; ++v) {
      const int64_t at = first + v * lanes;
      if (from >= 0 && at < p.source.width) units.values[v] = p.source.row<Unit>(from)[at];
    }
    return units;
  }

  __device__ __forceinline__ void store(const Array<Unit, kUnits>& units, int64_t to) const {
#pragma unroll
    for (int v = 0; v < kUnits; ++v) {
      const int64_t at = first + v * lanes;
      if (at < p.source.width)
        __stcs(static_cast<Unit*>(p.out) + to * p.source.width + at, units[v]);
    }
  }
};

template <typename Unit, typename Origin>
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(CopyRows p, const __grid_constant__ Origin origin, GatherPlan plan,
                     unsigned row_blocks) {
  const Share<Unit, Origin::kUnitsPerLane> share(p, plan, row_blocks);
  enter_kernel();
  if (share.row < p.rows) share.store(share.load(find(origin, share.row, plan)), share.row);
}

// For a shuffle that `permutes`. It goes through the source in order, and so can read while the
// previous kernel still sums the blocks. A row past the total is zeroed where it is.
template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    send_rows_kernel(CopyRows p, const __grid_constant__ ShuffleOrigin inverse, GatherPlan plan,
                     unsigned row_blocks) {
  const Share<Unit, ShuffleOrigin::kUnitsPerLane> share(p, plan, row_blocks);
  auto units = share.load(share.row < p.rows ? share.row : kZeroRow);
  enter_kernel();
  if (share.row >= p.rows) return;
  const int64_t to = find(inverse, share.row, plan);
  if (to == kZeroRow) units = {};
  share.store(units, to == kZeroRow ? share.row : to);
}

}  // namespace

template <typename Origin>
void launch_copy_rows(const Gpu& gpu, const CopyRows& p, const Origin& origin) {
  const int bytes = widest_access(p.source.data, p.source.stride, p.source.width, p.out);
  dispatch_int<1, 2, 4, 8, 16>(bytes, [&]<int kBytes>() {
    CopyRows in_units = p;
    in_units.source.width /= kBytes;
    in_units.source.stride /= kBytes;
    const GatherPlan plan =
        plan_gather(p.rows, p.source.rows, in_units.source.width, Origin::kUnitsPerLane);
    const int64_t row_blocks = ceil_div(p.rows, kThreads / plan.lanes);
    const auto run = [&](auto kernel, const Origin& map) {
      launch(gpu, kernel, row_blocks * plan.chunks_per_row, kThreads, in_units, map, plan,
             row_blocks);
    };
    if constexpr (std::is_same_v<Origin, ShuffleOrigin>) {
      if (origin.permutes())
        return run(send_rows_kernel<Bits<kBytes>>, {origin.blocks, !origin.to_experts});
    }
    run(copy_rows_kernel<Bits<kBytes>, Origin>, origin);
  });
}

template void launch_copy_rows(const Gpu&, const CopyRows&, const IndexOrigin&);
template void launch_copy_rows(const Gpu&, const CopyRows&, const ShuffleOrigin&);

}  // namespace oprack
