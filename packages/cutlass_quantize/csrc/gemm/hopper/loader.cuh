// The warp that fills the pipeline.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/async_copy.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/work.cuh"

namespace oprack {

template <Tile kTile>
class Loader {
 public:
  // Touches no global memory.
  __device__ __forceinline__ Loader(const GemmArguments& a, const ClusterPlace& place)
      : a_(a), place_(place), pipeline_(a, place), finder_(a, place.in_pair) {
    if (!a.problem.groups.sizes.data) found_ = finder_.next(work_);
  }

  __device__ __forceinline__ void run() {
    if (found_) prefetch();
    cudaGridDependencySynchronize();
    for (; found_ || finder_.next(work_); found_ = false) {
      const BlockOffsets offsets = block_offsets();
      for (int step = place_.first_step; step < place_.end_step; ++step, pipeline_.advance()) {
        pipeline_.wait_until_empty();
        if (cute::elect_one_sync()) load_stage(step);
        if constexpr (kTile.copies_scales()) load_block_scales(offsets, step);
      }
    }
    // Any earlier, and what the next kernel prefetches would be evicted before it is used.
    cudaTriggerProgrammaticLaunchCompletion();
    announce_the_end();
    if (a_.problem.groups.sizes.data) zero_rows_from(finder_.rows_in_groups());
  }

 private:
  static constexpr uint64_t kNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  // The previous kernel may still be writing the weights, but L2 is where its writes land, so a
  // prefetch cannot go stale. It keeps memory busy between kernels.
  __device__ __forceinline__ void prefetch() const {
    const int half = a_.plan.share == Share::kWeights ? place_.in_pair * a_.w_rows / 2 : 0;
    const int end = min(place_.end_step, place_.first_step + a_.prefetched);
    if (!cute::elect_one_sync()) return;
    for (int step = place_.first_step; step < end; ++step) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(
              &a_.w),
          "r"(step * kTile.w_row_bytes()), "r"(work_.first_w_row + work_.channel + half),
          "l"(a_.w_cache_hint));
    }
  }

  __device__ __forceinline__ void load(const CUtensorMap& map, uint8_t* to, int column, int row,
                                       uint64_t hint = kNormal) const {
    cute::SM90_TMA_LOAD_2D::copy(&map, pipeline_.arrivals(), hint, to, column, row);
  }

  // Of an operand that a pair shares, each block fetches half for both.
  __device__ __forceinline__ void load_operand(const CUtensorMap& map, Share kind, uint8_t* to,
                                               int column, int row, int rows, int row_bytes,
                                               uint64_t hint) const {
    if (a_.plan.share != kind) return load(map, to, column, row, hint);
    const int half = place_.in_pair * rows / 2;
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, pipeline_.arrivals(), pipeline_.pair_mask(), hint,
                                           to + half * row_bytes, column, row + half);
  }

  __device__ __forceinline__ void load_stage(int step) const {
    constexpr bool kInt4 = kTile.policies.upconverts();
    if (step == place_.first_step) pipeline_.work() = work_;
    pipeline_.expect(a_.x_rows * kTile.x_row_bytes() + a_.w_rows * kTile.w_row_bytes() +
                     (kInt4 ? a_.scale_bytes : 0));
    load_operand(a_.w, Share::kWeights, pipeline_.w(), step * kTile.w_row_bytes(),
                 work_.first_w_row + work_.channel, a_.w_rows, kTile.w_row_bytes(),
                 a_.w_cache_hint);
#pragma unroll
    for (int at = 0; at < kTile.x_row_bytes(); at += kSlabBytes) {
      load_operand(a_.x, Share::kTokens, pipeline_.x() + at * kTile.tokens,
                   step * kTile.x_row_bytes() + at, work_.token, a_.x_rows, kSlabBytes,
                   a_.x_cache_hint);
    }
    if constexpr (kInt4) {
      const int group = step * kTile.depth() >> a_.group_shift;
      load(a_.scales, pipeline_.scales(), work_.channel, group);
      load(a_.zeros, pipeline_.scales() + a_.scale_bytes / 2, work_.channel, group);
    }
  }

  __device__ __forceinline__ void announce_the_end() const {
    pipeline_.wait_until_empty();
    if (cute::elect_one_sync()) {
      pipeline_.work().first_w_row = -1;
      pipeline_.expect(0);
    }
    if (int(threadIdx.x % kWarp) < kTile.scale_arrivals()) pipeline_.arrive();
  }

  // Block scales have any strides, which TMA does not allow, so lanes copy them one by one.
  struct BlockOffsets {
    int x[ceil_div(kTile.x_block_scales(), kWarp)], w;
  };

  __device__ __forceinline__ BlockOffsets block_offsets() const {
    BlockOffsets offsets{};
    if constexpr (kTile.copies_scales()) {
      const Gemm& p = a_.problem;
      const int lane = threadIdx.x % kWarp;
      const auto row_of = [&](bool tokens, int i) {
        return tokens ? min(work_.token + i, p.m - 1) : min(work_.channel + i, p.n - 1);
      };
#pragma unroll
      for (int i = 0; i * kWarp < kTile.x_block_scales(); ++i) {
        offsets.x[i] = p.x_blocks.first_of(row_of(!kTile.swaps_ab(), i * kWarp + lane));
      }
      offsets.w = p.w_blocks.first_of(
          row_of(kTile.swaps_ab(), lane % kTile.w_block_scales() * kMmaChannels));
    }
    return offsets;
  }

  __device__ __forceinline__ void load_block_scales(const BlockOffsets& offsets, int step) const {
    const BlockScales &x = a_.problem.x_blocks, &w = a_.problem.w_blocks;
    const int lane = threadIdx.x % kWarp, block = step * kTile.depth() >> a_.group_shift;
    const auto copy = [&](int slot, const float* from) {
      copy_float_async(shared_address(pipeline_.scales() + slot * sizeof(float)), from);
    };
#pragma unroll
    for (int i = 0; i * kWarp < kTile.x_block_scales(); ++i) {
      const int row = i * kWarp + lane;
      if (row < kTile.x_block_scales()) copy(row, x.data + (offsets.x[i] + block * x.depth_stride));
    }
    if (lane < kTile.w_block_scales()) {
      copy(kTile.x_block_scales() + lane, w.data + (offsets.w + block * w.depth_stride));
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(pipeline_.arrivals());
  }

  __device__ __forceinline__ void zero_rows_from(int row) const {
    const Gemm& p = a_.problem;
    const auto fill = [&]<typename T>(T* out, int64_t row_size) {
      const int64_t first = row * row_size + blockIdx.x * kWarp + threadIdx.x % kWarp;
      for (int64_t i = first; i < p.m * row_size; i += gridDim.x * kWarp) out[i] = T{};
    };
    if (a_.out_is_mapped) {
      fill(static_cast<uint4*>(p.out), p.n / 8);
    } else {
      fill(static_cast<uint16_t*>(p.out), p.n);
    }
  }

  const GemmArguments& a_;
  const ClusterPlace& place_;
  Pipeline<kTile> pipeline_;
  WorkFinder<kTile> finder_;
  Work work_;
  bool found_ = false;
};

}  // namespace oprack
