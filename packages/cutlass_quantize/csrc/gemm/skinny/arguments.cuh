// What the skinny kernel is told, and which part of the problem a thread has.
#pragma once

#include "gemm/skinny/skinny.h"

namespace oprack::skinny {

struct Arguments {
  Gemm problem;
  SkinnyMemory memory;
  int across_shift, along_shift, split_shift;  // For the warps of a block, and for its cluster.
  int group_shift;                             // Turns a column into the number of its group.
  bool leaves_room;  // Each SM has at most one block, so the next kernel may start at once.
};

// A warp has 32 channels, of which each quad of lanes has four adjacent ones.
struct Place {
  int part;  // The block's rank in its cluster.
  int first_step, steps;
  int block_channel;
  int warp_across, warp_along;

  __device__ __forceinline__ explicit Place(const Arguments& a) {
    const int all = a.problem.k / kStepColumns, warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
    part = blockIdx.x & ((1 << a.split_shift) - 1);
    first_step = all * part >> a.split_shift;
    steps = (all * (part + 1) >> a.split_shift) - first_step;
    block_channel = (blockIdx.x >> a.split_shift << a.across_shift) * kWarpChannels;
    warp_across = warp & ((1 << a.across_shift) - 1);
    warp_along = warp >> a.across_shift;
  }

  __device__ __forceinline__ static int quad() { return threadIdx.x % kWarp / 4; }
  __device__ __forceinline__ static int in_quad() { return threadIdx.x % 4; }
  __device__ __forceinline__ int warp_channel() const {
    return block_channel + warp_across * kWarpChannels;
  }
};

template <typename T>
__device__ __forceinline__ T* shared_at(int offset) {
  extern __shared__ __align__(16) uint8_t memory[];
  return reinterpret_cast<T*>(memory + offset);
}

}  // namespace oprack::skinny
