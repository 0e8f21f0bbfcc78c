#include "ids/invert.h"

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kMostThreads = 1024;

// A lone block clears the result itself, and so needs no launch before it.
__global__ void __launch_bounds__(kMostThreads) inversion_kernel(Inversion inversion) {
  if (gridDim.x == 1) enter_kernel();
  const int64_t i = global_thread();
  const int64_t target = i < inversion.count ? inversion.target(i) : -1;
  if (gridDim.x == 1) {
    if (i < inversion.count) inversion.inverse.set(i, 0);
    __syncthreads();
  } else {
    enter_kernel();  // The predecessor is `zero`.
  }
  if (target < 0) return;
  const int64_t earlier =
      inversion.inverse.wide
          ? atomicMax(static_cast<long long*>(inversion.inverse.data) + target, i)
          : atomicMax(static_cast<int*>(inversion.inverse.data) + target, i);
  // Position 0 leaves no trace.
  if (earlier != 0 || (i > 0 && target == inversion.permute[0])) inversion.repeat.report(target);
}

}  // namespace

void launch_inversion(const Gpu& gpu, const Inversion& inversion) {
  const int threads = inversion.count <= kMostThreads ? kMostThreads : 256;
  const int64_t blocks = ceil_div(inversion.count, threads);
  if (blocks > 1)
    zero(gpu, inversion.inverse.data, inversion.count * inversion.inverse.bytes_each());
  launch(gpu, inversion_kernel, blocks, threads, inversion);
}

}  // namespace oprack
