#include "gemm_kernel.cuh"

namespace oprack {

void gemm_128x128_precise(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<128, 128, 128, 2, 1, CooperativePrecise>::run(gpu, problem);
}

}  // namespace oprack
