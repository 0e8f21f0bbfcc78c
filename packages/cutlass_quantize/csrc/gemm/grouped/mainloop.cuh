// A warpgroup's walk along k. It has 64 channels of each half of the tile, by all the tile's
// tokens.
#pragma once

#include "gemm/grouped/pipeline.cuh"
#include "gemm/hopper/wgmma.cuh"
#include "oprack/vector.cuh"

namespace oprack::grouped {

// A tile with fewer tokens uses the first of each.
template <GemmPolicies kPolicies>
using HalvesOf = Fragment<Memory<kPolicies>::kTokens, false>[2];

template <GemmPolicies kPolicies, bool kTransposed>
class Mainloop {
  using Shared = Memory<kPolicies>;

 public:
  using Halves = HalvesOf<kPolicies>;

  __device__ __forceinline__ Mainloop(const Arguments& a, int warpgroup)
      : a_(a), warpgroup_(warpgroup) {}

  // Waits for the next tile, and says whether there is one.
  __device__ __forceinline__ bool next(Work& work) const {
    wait_until_full();
    work = Shared::get().works[at_.stage()];
    return work.group >= 0;
  }
  __device__ __forceinline__ const auto& scales() const {
    return Shared::get().scales[at_.stage()];
  }

  // Each number of tokens has its own instructions, and so its own loop.
  template <int kTokens = kRound>
  __device__ __forceinline__ void run(Halves& sums, int tokens) {
    if constexpr (kTokens < Shared::kTokens) {
      if (tokens > kTokens) return run<kTokens + kRound>(sums, tokens);
    }
    if constexpr (kPolicies.promotes()) {
      promote_each_stage<kTokens>(sums);
    } else {
      sum_in_place<kTokens>(sums);
    }
  }

 private:
  // The tensor cores read the tokens through another proxy than the one that cp.async writes by.
  __device__ __forceinline__ void wait_until_full() const {
    Barrier::wait(Shared::get().full + at_.stage(), at_.phase());
    cutlass::arch::fence_view_async_shared();
  }
  __device__ __forceinline__ static void release(unsigned stage) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) Barrier::arrive(Shared::get().empty + stage);
  }

  template <int kTokens, int kRoom>
  __device__ __forceinline__ void issue(int half, Fragment<kRoom, false>& sums, bool add) const {
    const auto& stage = Shared::get().stages[at_.stage()];
    const Slab x(stage.x), w(stage.w[half * kHalf + warpgroup_ * kMmaChannels]);
#pragma unroll
    for (int at = 0; at < kSlabBytes; at += kMmaBytes) {
      Wgmma<kPolicies.operands.x, kTokens, kTransposed>::issue(
          w.at(kTransposed ? at / 2 * kSlabBytes : at), x.at(at), sums, add || at > 0);
    }
  }

  // One batch of instructions always stays in flight.
  template <int kTokens>
  __device__ __forceinline__ void sum_in_place(Halves& sums) {
    for (auto& half : sums) half.template pin<kTokens / 2>();
#pragma unroll 1
    for (int step = 0; step < a_.steps; ++step, ++at_.count) {
      wait_until_full();
      cute::warpgroup_arrive();
      issue<kTokens>(0, sums[0], step > 0);
      issue<kTokens>(1, sums[1], step > 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) release((at_.count - 1) % kStages);
    }
    cute::warpgroup_wait<0>();
    release((at_.count - 1) % kStages);
    for (auto& half : sums) half.template pin<kTokens / 2>();
  }

  // While this warpgroup adds a half's products to its sums, the other has the tensor cores.
  template <int kTokens>
  __device__ __forceinline__ void promote_each_stage(Halves& sums) {
    for (auto& half : sums) half = {};
    Fragment<kTokens, false> products;
#pragma unroll 1
    for (int step = 0; step < a_.steps; ++step, ++at_.count) {
      wait_until_full();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        products.pin();
        cute::warpgroup_arrive();
        issue<kTokens>(half, products, false);
        cute::warpgroup_commit_batch();
        const float of_strip = scales().of_strips[2 * half + warpgroup_];
        cute::warpgroup_wait<0>();
        products.pin();
#pragma unroll
        for (int first = 0; first < kTokens; first += kRound) {
          const auto by = Vector<float, 4>::load(scales().of_tokens + first + threadIdx.x % 4 * 4);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float& sum = sums[half].values[first / 2 + i];
            sum = fmaf(products[first / 2 + i], by[i / 4 * 2 + i % 2] * of_strip, sum);
          }
        }
      }
      release(at_.stage());
    }
  }

  const Arguments& a_;
  const int warpgroup_;
  Position at_;
};

}  // namespace oprack::grouped
