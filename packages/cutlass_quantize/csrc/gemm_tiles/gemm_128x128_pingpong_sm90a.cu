#include "gemm_kernel.cuh"

namespace oprack {

void gemm_128x128_pingpong(const Gpu& gpu, const GemmProblem& problem) {
  RowwiseGemm<128, 128, 128, 2, 1, PingPong>::run(gpu, problem);
}

}  // namespace oprack
