#include "gemm/hopper/kernel.cuh"

template const void* oprack::gemm_kernel_of<oprack::Math::kBf16Int4, 128, 16>();
