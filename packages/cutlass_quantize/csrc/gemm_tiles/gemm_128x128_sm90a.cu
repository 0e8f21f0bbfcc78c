#include "gemm_kernel.cuh"

namespace oprack {

void gemm_128x128(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<128, 128, 128, 1, 2, Cooperative>::run(gpu, problem);
}

}  // namespace oprack
