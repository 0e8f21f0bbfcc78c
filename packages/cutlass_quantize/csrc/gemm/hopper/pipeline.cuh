// The ring of shared-memory stages between the loading warp and the consumer warpgroups.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/cluster.cuh"
#include "gemm/hopper/arguments.cuh"

namespace oprack {

// Each thread has its own copy, and steps it along.
template <Tile kTile>
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  __device__ __forceinline__ Pipeline(const GemmArguments& a, const ClusterPlace& place)
      : a_(a), first_of_pair_(place.part << a.pair_shift) {}

  // The warps of the first warpgroup call it. Block scales arrive apart from the operands.
  __device__ __forceinline__ void initialize(int warp) const {
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < kMaxStages; i += kWarpsOfGroup) {
        Barrier::init(full(i + warp), 1 + kTile.scale_arrivals());
        Barrier::init(empty(i + warp), kTile.warpgroups() * kWarpsOfGroup * a_.plan.pair());
      }
    }
    cutlass::arch::fence_barrier_init();
  }

  __device__ __forceinline__ int stage() const { return stage_; }
  __device__ __forceinline__ uint8_t* x() const { return stages() + stage_ * kTile.stage_bytes(); }
  __device__ __forceinline__ uint8_t* w() const { return x() + kTile.x_bytes(); }
  __device__ __forceinline__ uint8_t* scales() const {
    return stages() + a_.stages * kTile.stage_bytes() + stage_ * a_.scale_bytes;
  }
  __device__ __forceinline__ static uint8_t* stages() {
    return shared_memory() + kTile.stages_at();
  }
  // The first stage of each tile says which tile that is.
  __device__ __forceinline__ Work& work() const {
    return reinterpret_cast<Work*>(shared_memory() + kTile.works_at())[stage_];
  }
  __device__ __forceinline__ uint64_t* arrivals() const { return full(stage_); }
  __device__ __forceinline__ uint16_t pair_mask() const { return 3 << first_of_pair_; }

  __device__ __forceinline__ void wait_until_empty() const {
    Barrier::wait(empty(stage_), phase_ ^ 1);
  }
  __device__ __forceinline__ void expect(int bytes) const {
    Barrier::arrive_and_expect_tx(full(stage_), bytes);
  }
  __device__ __forceinline__ void arrive() const { Barrier::arrive(full(stage_)); }
  __device__ __forceinline__ void wait_until_full() const { Barrier::wait(full(stage_), phase_); }

  // A whole warp calls it. Both blocks of a pair write to the stage, so both are told.
  __device__ __forceinline__ void release(int stage) const {
    const int lane = threadIdx.x % kWarp;
    __syncwarp();
    Barrier::arrive(empty(stage), first_of_pair_ + lane, lane <= a_.pair_shift);
  }

  __device__ __forceinline__ void advance() {
    if (++stage_ == a_.stages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  __device__ __forceinline__ static uint64_t* full(int stage) {
    return reinterpret_cast<uint64_t*>(shared_memory() + kTile.barriers_at()) + stage;
  }
  __device__ __forceinline__ static uint64_t* empty(int stage) { return full(kMaxStages + stage); }

  const GemmArguments& a_;
  const int first_of_pair_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace oprack
