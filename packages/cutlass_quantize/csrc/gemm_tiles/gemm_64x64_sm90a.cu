#include "gemm_kernel.cuh"

namespace oprack {

void gemm_64x64(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<64, 64, 256, 1, 1, Plain>::run(gpu, problem);
}

}  // namespace oprack
