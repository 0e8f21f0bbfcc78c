#include "distinct_rows.h"

#include <cub/device/device_scan.cuh>

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;

__global__ void mark_starts_kernel(GroupedLookups grouped, uint32_t* seen) {
  enter_kernel();
  const int64_t i = global_thread();
  if (i < grouped.count) seen[i] = grouped.starts_row(i);
}

__global__ void rename_kernel(GroupedLookups grouped, DistinctRows list, const uint32_t* seen) {
  enter_kernel();
  const int64_t i = global_thread();
  if (i < grouped.count) list.rename(grouped, i, seen[i], i == 0 || seen[i] != seen[i - 1]);
}

__global__ void pad_kernel(DistinctRows list, const uint32_t* count) {
  enter_kernel();
  list.pad(global_thread(), *count);
}

}  // namespace

void launch_list_rows(const Gpu& gpu, const GroupedLookups& grouped, const DistinctRows& list) {
  const int64_t blocks = ceil_div(grouped.count, kThreads);
  uint32_t* seen = gpu.allocate<uint32_t>(grouped.count);
  launch(gpu, mark_starts_kernel, blocks, kThreads, grouped, seen);
  run_cub(gpu, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, seen, seen, grouped.count, stream_of(gpu));
  });
  launch(gpu, rename_kernel, blocks, kThreads, grouped, list, seen);
  launch(gpu, pad_kernel, list.capacity / kThreads + 1, kThreads, list, seen + grouped.count - 1);
}

}  // namespace oprack
