#include "gemm/launch.cuh"
#include "gemm/skinny/epilogue.cuh"
#include "gemm/skinny/tokens.cuh"

namespace oprack::skinny {
namespace {

template <int kOctets>
__global__ void __launch_bounds__(kSkinnyThreads, kOctets == 1 ? 3 : 2)
    skinny_gemm_kernel(const __grid_constant__ Arguments a) {
  const Place place(a);
  const bool has_peers = a.split_shift > 0;
  const TokenLoader tokens(a, place);
  Mainloop<kOctets> mainloop(a, place);
  const Epilogue epilogue(a, place);
  // A block may write to another's shared memory only once that has started.
  if (has_peers) __cluster_barrier_arrive_relaxed();
  cudaGridDependencySynchronize();
  if (a.leaves_room) cudaTriggerProgrammaticLaunchCompletion();

  tokens.start();
  mainloop.start();
  epilogue.load_bias();
  tokens.finish();
  __syncthreads();
  const Sums<kOctets> sums = mainloop.run();
  cudaTriggerProgrammaticLaunchCompletion();

  if (has_peers) __cluster_barrier_wait();
  epilogue.send(sums);
  if (has_peers) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  } else {
    __syncthreads();
  }
  epilogue.write();
}

}  // namespace
}  // namespace oprack::skinny

void oprack::launch_skinny_gemm(const Gpu& gpu, const Gemm& p, const SkinnyPlan& plan) {
  const auto shift_of = [](unsigned count) { return std::countr_zero(count); };
  const skinny::Arguments a{.problem = p,
                            .memory = SkinnyMemory(plan, p.m, p.k),
                            .across_shift = shift_of(plan.warps_across),
                            .along_shift = shift_of(kSkinnyWarps / plan.warps_across),
                            .split_shift = shift_of(plan.split),
                            .group_shift = shift_for(p.int4.size, p.k),
                            .leaves_room = plan.blocks(p.n) <= gpu.sm_count};
  dispatch_int<1, 2>(ceil_div(p.m, 8), [&]<int kOctets>() {
    static std::atomic<uint64_t> ready_on;
    const auto* kernel = reinterpret_cast<const void*>(skinny::skinny_gemm_kernel<kOctets>);
    allow_shared_memory(gpu, kernel, kMostSkinnyBytes, ready_on);
    launch_in_clusters(gpu, kernel, plan.blocks(p.n), plan.split, kSkinnyThreads, a.memory.bytes,
                       a);
  });
}
