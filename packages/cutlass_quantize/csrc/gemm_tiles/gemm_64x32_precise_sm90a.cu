#include "gemm_kernel.cuh"

namespace oprack {

void gemm_64x32_precise(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<64, 32, 128, 1, 1, PlainPrecise>::run(gpu, problem);
}

}  // namespace oprack
