#include "ids/key_parts.h"

#include "oprack/launch.cuh"
#include "oprack/warp.cuh"
#include "sparse/tile_plan.h"

namespace oprack {
namespace {

constexpr int kPerLane = KeyParts::kBags / kWarp;

// A group of lanes per job.
template <typename Index>
__global__ void __launch_bounds__(kBlockThreads)
    key_parts_kernel(const __grid_constant__ KeyParts parts, int lanes) {
  enter_kernel();
  const int64_t job = global_thread() >> (__ffs(lanes) - 1), output = job - parts.picks.inputs();
  const int lane = threadIdx.x & (lanes - 1);
  const bool copies = output >= 0 && job < parts.jobs();
  const int64_t input = output < 0 ? job : copies ? parts.picks[output] : -1;
  const Range from = input >= 0 ? parts.bags_of(input) : Range{};
  const Index* source = static_cast<const Index*>(parts.lengths.values.data) + from.begin;
  const int count = from.size();

  Index lengths[kPerLane];
#pragma unroll
  for (int k = 0; k < kPerLane; ++k)
    lengths[k] = k * lanes + lane < count ? source[k * lanes + lane] : 0;
  int64_t total = 0;
  int bad = -1;
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) {
    const bool fits = in_range(lengths[k], parts.lengths.limit + 1);
    bad = fits ? bad : k * lanes + lane;
    total += lengths[k] = fits ? lengths[k] : 0;
  }
  if (bad >= 0) parts.lengths.accept(from.begin + bad, source[bad]);
  total = scan_lanes(total, lanes);
  if (output < 0 && lane == lanes - 1) parts.totals[job] = total;
  if (!copies) return;

  const Range to = parts.bags_of(output);
  Index* target = static_cast<Index*>(parts.permuted.data) + to.begin;
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) {
    if (k * lanes + lane < static_cast<int>(to.size())) target[k * lanes + lane] = lengths[k];
  }
}

}  // namespace

void launch_key_parts(const Gpu& gpu, const KeyParts& parts) {
  const int lanes = plan_lanes(parts.batch, kPerLane);
  launch(gpu, parts.lengths.values.wide ? key_parts_kernel<int64_t> : key_parts_kernel<int32_t>,
         ceil_div(parts.jobs() * lanes, kBlockThreads), kBlockThreads, parts, lanes);
}

}  // namespace oprack
