// A block's shared memory, and that of the others in its cluster. Clusters exist from sm_90 on.
#pragma once

#include <cstdint>

namespace oprack {

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

// All threads of the cluster meet. That orders no memory but barriers that were just initialized:
// `cute::cluster_sync` waits for global memory too, which takes half a microsecond.
__device__ __forceinline__ void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  asm volatile("barrier.cluster.wait.aligned;");
#endif
}

// The same, and then each can read what the others wrote to their shared memory.
__device__ __forceinline__ void share_with_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
  asm volatile("" ::: "memory");
#endif
}

// The same place in the shared memory of the cluster's block `rank`.
template <typename T>
__device__ __forceinline__ const T* in_block(const T* own, int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<const T*>(__cluster_map_shared_rank(own, rank));
#else
  return own;
#endif
}

}  // namespace oprack
