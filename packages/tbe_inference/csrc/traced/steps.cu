#include "oprack/launch.cuh"
#include "traced/steps.h"

namespace oprack {
namespace {

constexpr int kThreads = 256;

__global__ void describe_tables_kernel(const __grid_constant__ DescribeTables p) {
  enter_kernel();
  bool fits = true;
  for (int64_t f = threadIdx.x; f < p.count; f += kThreads) fits &= p.describe(f);
  if (__syncthreads_or(!fits)) p.clear(threadIdx.x, kThreads);
}

}  // namespace

void launch_check_bounds(const Gpu& gpu, int64_t jobs, const CheckBounds& check) {
  launch_each(gpu, jobs, check);
}

void launch_remap_ids(const Gpu& gpu, const RemapIds& remap) {
  launch_each(gpu, remap.batch.lookups, remap);
}

void launch_describe_tables(const Gpu& gpu, const DescribeTables& tables) {
  launch(gpu, describe_tables_kernel, 1, kThreads, tables);
}

}  // namespace oprack
