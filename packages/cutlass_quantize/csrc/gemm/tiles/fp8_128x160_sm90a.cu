#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "gemm/hopper/kernel.cuh"

template const void* oprack::gemm_kernel_of<oprack::Math::kFp8, 128, 160>();
