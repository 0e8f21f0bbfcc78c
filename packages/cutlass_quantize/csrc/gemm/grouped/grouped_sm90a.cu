#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For token counts such as 160.

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/grouped/epilogue.cuh"
#include "gemm/grouped/loader.cuh"
#include "gemm/hopper/tensor_map.cuh"
#include "gemm/launch.cuh"

namespace oprack::grouped {
namespace {

// A kernel cannot have a struct as a template argument.
constexpr GemmPolicies kKinds[] = {kBf16, kFp8, kFp8Blocks, kBf16};
constexpr int kTransposedKind = 3;

template <int kKind>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    grouped_gemm_kernel(const __grid_constant__ Arguments a) {
  constexpr GemmPolicies kPolicies = kKinds[kKind];
  auto& memory = Memory<kPolicies>::get();
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&a.w);
  if (threadIdx.x < kStages) {
    Barrier::init(memory.full + threadIdx.x, kWarpgroup + 1);
    Barrier::init(memory.empty + threadIdx.x, kConsumers / kWarp);
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();

  // The block shares out the 168 registers that each of its threads starts with.
  if (warpgroup == 2) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    Loader<kPolicies, kKind == kTransposedKind>(a).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    Mainloop<kPolicies, kKind == kTransposedKind> mainloop(a, warpgroup);
    Epilogue<kPolicies> epilogue(a);
    HalvesOf<kPolicies> sums;
    wait_for_predecessor();
    for (Work work; mainloop.next(work);) {
      epilogue.begin(work, mainloop.scales());
      mainloop.run(sums, __shfl_sync(~0u, work.tokens, 0));
      epilogue.finish(work, sums);
    }
  }
}

}  // namespace

void launch_gemm(const Gpu& gpu, const Gemm& p) {
  const Arguments a{.w = map_of(p.w, 1, p.w_is_transposed ? kMmaChannels : kHalf, kSlabBytes, true,
                                /*wide_fetch=*/true),
                    .problem = p,
                    .steps = int(ceil_div(p.x.width, kSlabBytes)),
                    .across = unsigned(ceil_div(p.activated_width(), kChannels >> p.gated()))};
  const int kind =
      p.w_is_transposed ? kTransposedKind : std::ranges::find(kKinds, p.policies) - kKinds;
  dispatch_int<0, 1, 2, 3>(kind, [&]<int kKind>() {
    constexpr int kBytes = sizeof(Memory<kKinds[kKind]>);
    static_assert(kBytes <= 227 << 10);
    static std::atomic<uint64_t> ready_on;
    const auto* kernel = reinterpret_cast<const void*>(grouped_gemm_kernel<kKind>);
    allow_shared_memory(gpu, kernel, kBytes, ready_on);
    launch_in_clusters(gpu, kernel, gpu.sm_count, 1, kConsumers + kWarpgroup, kBytes, a);
  });
}

}  // namespace oprack::grouped
