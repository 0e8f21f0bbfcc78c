// cp.async, with the prefetch and the run-time size that CUDA's own functions for it lack. All
// but one move 16 bytes.
#pragma once

#include <cuda_pipeline.h>

#include <cstdint>

namespace oprack {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ uint8_t* shared_pointer(uint32_t address) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

// There is no eviction policy, since ptxas 13.0 makes an illegal instruction of some copies with
// one.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

// Or else zeros.
__device__ __forceinline__ void copy_async_if(uint32_t to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
      " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(to),
      "l"(from), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void copy_float_async(uint32_t to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Copies `bytes`, and fills the vector up with zeros.
__device__ __forceinline__ void copy_part_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

}  // namespace oprack
