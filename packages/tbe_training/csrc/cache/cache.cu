#include "cache/fill.h"
#include "cache/flush.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

// Unlike `enter_kernel`, it does not let the next kernel start early, which would only hold SMs.
template <typename Job>
__global__ void __launch_bounds__(kTransferThreads)
    transfer_kernel(const __grid_constant__ Job job, int64_t count) {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  if (global_thread() < count) job(global_thread());
}

struct EachOnGpu {
  const Gpu& gpu;

  template <typename Job>
  void operator()(int64_t count, const Job& job) const {
    launch_each(gpu, count, job, kRegions);
  }
  template <typename Transfers, Direction kDirection, typename Piece>
  void operator()(int64_t count, const TransferRows<Transfers, kDirection, Piece>& job) const {
    launch(gpu, transfer_kernel<TransferRows<Transfers, kDirection, Piece>>,
           ceil_div(count, kTransferThreads), kTransferThreads, job, count);
  }
};

}  // namespace

void launch_fill(const Gpu& gpu, const Fill& p, const TransferPlan& plan) {
  fill_cache(p, plan, EachOnGpu{gpu});
}

void launch_flush(const Gpu& gpu, const Flush& p, const TransferPlan& plan) {
  flush_cache(p, plan, EachOnGpu{gpu});
}

}  // namespace oprack
