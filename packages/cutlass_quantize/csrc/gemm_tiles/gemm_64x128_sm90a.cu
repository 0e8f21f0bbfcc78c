#include "gemm_kernel.cuh"

namespace oprack {

void gemm_64x128(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<64, 128, 128, 2, 1, PingPong>::run(gpu, problem);
}

}  // namespace oprack
