#include "ids/invert.h"

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kMostThreads = 1024, kThreads = 256;

// Works in shared memory, so that nothing has to be cleared by a launch before it.
__global__ void __launch_bounds__(kMostThreads) lone_inversion_kernel(Inversion inversion) {
  __shared__ int sources[kMostThreads];
  const int i = threadIdx.x;
  sources[i] = -1;
  __syncthreads();
  enter_kernel();
  const int target = i < inversion.count ? inversion.target(i) : -1;
  const bool repeats = target >= 0 && atomicMax(sources + target, i) >= 0;
  __syncthreads();
  if (i < inversion.count) inversion.inverse.set(i, max(sources[i], 0));
  if (repeats) inversion.repeat.report(target);
}

__global__ void __launch_bounds__(kThreads) inversion_kernel(Inversion inversion) {
  const int64_t i = global_thread();
  const int64_t target = i < inversion.count ? inversion.target(i) : -1;
  const int64_t first = inversion.permute[0];
  enter_kernel();  // The predecessor is `zero`.
  if (target < 0) return;
  const int64_t earlier =
      inversion.inverse.wide
          ? atomicMax(static_cast<long long*>(inversion.inverse.data) + target, i)
          : atomicMax(static_cast<int*>(inversion.inverse.data) + target, i);
  // Position 0 leaves no trace.
  if (earlier != 0 || (i > 0 && target == first)) inversion.repeat.report(target);
}

}  // namespace

void launch_inversion(const Gpu& gpu, const Inversion& inversion) {
  const int64_t count = inversion.count;
  if (count <= kMostThreads) {
    return launch(gpu, lone_inversion_kernel, count > 0, round_up(count, kWarp), inversion);
  }
  zero(gpu, inversion.inverse.data, count * inversion.inverse.bytes_each());
  launch(gpu, inversion_kernel, ceil_div(count, kThreads), kThreads, inversion);
}

}  // namespace oprack
