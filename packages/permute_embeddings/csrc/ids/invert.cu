#include "ids/invert.h"

#include "oprack/arithmetic.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kMostThreads = 1024, kThreads = 256, kPerThread = 4;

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

// An atomic whose result is not used is quicker than a plain store. It stops being so in a kernel
// with a fence, which reporting an error needs.
template <typename Index>
__global__ void __launch_bounds__(kThreads) inversion_kernel(Inversion inversion, Index* inverse) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kPerThread + threadIdx.x;
  int64_t targets[kPerThread];
#pragma unroll
  for (int j = 0; j < kPerThread; ++j) {
    const int64_t i = first + j * kThreads;
    targets[j] = fetch(inversion.permute, min(i, inversion.count - 1));
  }
  enter_kernel();  // The predecessor is `zero`.
#pragma unroll
  for (int j = 0; j < kPerThread; ++j) {
    const int64_t i = min(first + j * kThreads, inversion.count - 1);
    if (in_range(targets[j], inversion.count)) atomicMax(inverse + targets[j], Index(i));
  }
}

// Bad input leaves a zero in a place that is not position 0's. A block that finds one looks for
// the first bad position.
template <typename Index>
__global__ void __launch_bounds__(kThreads)
    repeats_kernel(Inversion inversion, const Index* inverse) {
  const int64_t count = inversion.count, of_first = inversion.permute[0];
  enter_kernel();
  bool has_gap = false;
  constexpr int kPerBlock = kThreads * kPerThread;
  for (int64_t first = int64_t{blockIdx.x} * kPerBlock + threadIdx.x; first < count;
       first += int64_t{gridDim.x} * kPerBlock) {
#pragma unroll
    for (int j = 0; j < kPerThread; ++j) {
      const int64_t i = min(first + j * kThreads, count - 1);
      has_gap |= (inverse[i] == 0) & (i != of_first);
    }
  }
  if (!__syncthreads_or(has_gap)) return;
  for (int64_t first = 0; first < count; first += kThreads) {
    const int64_t i = first + threadIdx.x, target = i < count ? inversion.target(i) : -1;
    const bool repeats = target >= 0 && inverse[target] != i;
    if (repeats) inversion.repeat.report(target);
    if (__syncthreads_or(repeats || (i < count && target < 0))) return;
  }
}

template <typename Index>
void launch_long_inversion(const Gpu& gpu, const Inversion& inversion) {
  Index* const inverse = static_cast<Index*>(inversion.inverse.data);
  const int64_t blocks = ceil_div(inversion.count, kThreads * kPerThread);
  zero(gpu, inverse, inversion.count * sizeof(Index));
  launch(gpu, inversion_kernel<Index>, blocks, kThreads, inversion, inverse);
  launch(gpu, repeats_kernel<Index>, std::min<int64_t>(blocks, 8 * gpu.sm_count), kThreads,
         inversion, inverse);
}

}  // namespace

void launch_inversion(const Gpu& gpu, const Inversion& inversion) {
  const int64_t count = inversion.count;
  if (count <= kMostThreads) {
    return launch(gpu, lone_inversion_kernel, count > 0, round_up(count, kWarp), inversion);
  }
  inversion.inverse.wide ? launch_long_inversion<long long>(gpu, inversion)
                         : launch_long_inversion<int>(gpu, inversion);
}

}  // namespace oprack
