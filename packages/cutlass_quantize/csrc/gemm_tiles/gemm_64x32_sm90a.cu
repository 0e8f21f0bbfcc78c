#include "gemm_kernel.cuh"

namespace oprack {

void gemm_64x32(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<64, 32, 256, 1, 1, Plain>::run(gpu, problem);
}

}  // namespace oprack
