#include "gemm/hopper/kernel.cuh"

template const void* oprack::gemm_kernel_of<oprack::Math::kFp8Precise, 256, 128>();
