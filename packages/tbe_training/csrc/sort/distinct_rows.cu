#include "sort/distinct_rows.h"

#include <cub/device/device_scan.cuh>

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;

__global__ void mark_starts_kernel(SortedLookups sorted, uint32_t* seen) {
  enter_kernel();
  const int64_t i = global_thread();
  if (i < sorted.count) seen[i] = sorted.starts_row(i);
}

__global__ void rename_kernel(SortedLookups sorted, DistinctRows list, const uint32_t* seen) {
  enter_kernel();
  const int64_t i = global_thread();
  if (i < sorted.count) list.rename(sorted, i, seen[i], i == 0 || seen[i] != seen[i - 1]);
}

__global__ void pad_kernel(DistinctRows list, const uint32_t* count) {
  enter_kernel();
  list.pad(global_thread(), *count);
}

}  // namespace

void launch_list_rows(const Gpu& gpu, const SortedLookups& sorted, const DistinctRows& list) {
  const int64_t blocks = ceil_div(sorted.count, kThreads);
  uint32_t* seen = gpu.allocate<uint32_t>(sorted.count);
  launch(gpu, mark_starts_kernel, blocks, kThreads, sorted, seen);
  run_cub(gpu, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, seen, seen, sorted.count, stream_of(gpu));
  });
  launch(gpu, rename_kernel, blocks, kThreads, sorted, list, seen);
  launch(gpu, pad_kernel, list.capacity / kThreads + 1, kThreads, list, seen + sorted.count - 1);
}

}  // namespace oprack
