#include "gemm/hopper/kernel.cuh"

template const void* oprack::gemm_kernel_of<oprack::Math::kInt8, 128, 256>();
