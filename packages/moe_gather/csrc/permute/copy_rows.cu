#include "permute/copy_rows.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "permute/gather_plan.h"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// `p.source` counts in units here. A block moves the same chunk of several adjacent output rows.
template <typename Unit, typename Origin>
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(CopyRows p, const __grid_constant__ Origin origin, GatherPlan plan,
                     unsigned row_blocks) {
  constexpr int kUnits = Origin::kUnitsPerLane;
  const auto [chunk, row_block] = plan.locate(blockIdx.x, row_blocks);
  const int64_t row = (row_block * kThreads + threadIdx.x) >> (__ffs(plan.lanes) - 1);
  const int64_t first = chunk * plan.lanes * kUnits + (threadIdx.x & (plan.lanes - 1));
  enter_kernel();
  if (row >= p.rows) return;
  const int64_t from = origin(row);

  Unit units[kUnits] = {};
#pragma unroll
  for (int v = 0; v < kUnits; ++v) {
    const int64_t at = first + v * plan.lanes;
    if (from >= 0 && at < p.source.width) units[v] = p.source.row<Unit>(from)[at];
  }
#pragma unroll
  for (int v = 0; v < kUnits; ++v) {
    const int64_t at = first + v * plan.lanes;
    if (at < p.source.width)
      __stcs(static_cast<Unit*>(p.out) + row * p.source.width + at, units[v]);
  }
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
    launch(gpu, copy_rows_kernel<Bits<kBytes>, Origin>, row_blocks * plan.chunks_per_row, kThreads,
           in_units, origin, plan, row_blocks);
  });
}

template void launch_copy_rows(const Gpu&, const CopyRows&, const IndexOrigin&);
template void launch_copy_rows(const Gpu&, const CopyRows&, const ShuffleOrigin&);

}  // namespace oprack
