// Block scales for the heavy tiles, whose consumer warps have no time to gather and multiply
// them. Two spare warps do that, one for each warpgroup, and leave one vector for each thread.
#pragma once

#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/work.cuh"

namespace oprack {

// A stage's scale of w, times those of a thread's two rows of x in each strip. The four threads
// that have the same rows read the same vector.
template <Tile kTile>
struct alignas(2 * kTile.strips() * sizeof(float)) Factors {
  static constexpr int kCount = 2 * kTile.strips();
  float values[kCount];

  __device__ __forceinline__ static Factors* of_stage(const Pipeline<kTile>& pipeline) {
    return reinterpret_cast<Factors*>(pipeline.scales());
  }
};

template <Tile kTile>
class FactorLoader {
 public:
  __device__ __forceinline__ FactorLoader(const GemmArguments& a, const ClusterPlace& place,
                                          int warpgroup)
      : a_(a),
        place_(place),
        pipeline_(a, place),
        finder_(a, place.in_pair),
        warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    cudaGridDependencySynchronize();
    for (Work work; finder_.next(work);) load_tile(offsets_of(work));
  }

 private:
  static constexpr int kRows = Factors<kTile>::kCount;
  static constexpr int kAhead = 4 / kTile.strips();  // Steps whose scales are under way.

  template <typename T>
  struct OfLane {
    T x[kRows], w;
  };

  // The tile swaps A and B, and lies within one block of w.
  __device__ __forceinline__ OfLane<int> offsets_of(const Work& work) const {
    const Gemm& p = a_.problem;
    const int lane = threadIdx.x % kWarp;
    const int first =
        work.channel + warpgroup_ * kTile.strips() * kMmaChannels + lane / 8 * 16 + lane % 8;
    OfLane<int> offsets{.w = p.w_blocks.first_of(min(work.token, p.m - 1))};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      offsets.x[i] = p.x_blocks.first_of(min(first + i / 2 * kMmaChannels + i % 2 * 8, p.n - 1));
    }
    return offsets;
  }

  __device__ __forceinline__ OfLane<float> read(const OfLane<int>& offsets, int step) const {
    const BlockScales &x = a_.problem.x_blocks, &w = a_.problem.w_blocks;
    const int block = min(step, place_.end_step - 1) * kTile.depth() >> a_.group_shift;
    OfLane<float> scales{.w = w.data[offsets.w + block * w.depth_stride]};
#pragma unroll
    for (int i = 0; i < kRows; ++i) scales.x[i] = x.data[offsets.x[i] + block * x.depth_stride];
    return scales;
  }

  __device__ __forceinline__ void hand_over(const OfLane<float>& scales) {
    const int lane = threadIdx.x % kWarp;
    Factors<kTile> factors;
#pragma unroll
    for (int i = 0; i < kRows; ++i) factors.values[i] = scales.x[i] * scales.w;
    pipeline_.wait_until_empty();
    Factors<kTile>::of_stage(pipeline_)[warpgroup_ * kWarp + lane] = factors;
    __syncwarp();
    if (lane == 0) pipeline_.arrive();
    pipeline_.advance();
  }

  __device__ __forceinline__ void load_tile(const OfLane<int>& offsets) {
    OfLane<float> ahead[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = read(offsets, place_.first_step + i);
#pragma unroll 1
    for (int step = place_.first_step; step < place_.end_step; step += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (step + i >= place_.end_step) break;
        hand_over(ahead[i]);
        ahead[i] = read(offsets, step + i + kAhead);
      }
    }
  }

  const GemmArguments& a_;
  const ClusterPlace& place_;
  Pipeline<kTile> pipeline_;
  WorkFinder<kTile> finder_;
  const int warpgroup_;
};

}  // namespace oprack
