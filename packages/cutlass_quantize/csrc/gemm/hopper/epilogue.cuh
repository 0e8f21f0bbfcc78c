// From a warpgroup's sums to the output: joining a split k, scaling, and transposing.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/epilogue.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/wgmma.cuh"
#include "oprack/floats.h"

namespace oprack {

template <Tile kTile>
class Epilogue {
 public:
  static constexpr int kStrips = kTile.strips();
  using Strips = Sums<kTile>[kStrips];

  __device__ __forceinline__ Epilogue(const GemmArguments& a, const ClusterPlace& place, int warp)
      : a_(a), place_(place), warpgroup_(warp / kWarpsOfGroup), warp_(warp % kWarpsOfGroup) {}

  // Starts to read the tile's scales and bias, which then arrive during the walk along k.
  __device__ __forceinline__ void begin(const Work& work) {
    if constexpr (!kScales) return;
    const Gemm& p = a_.problem;
#pragma unroll
    for (int i = 0; i * kWarpgroup < kTile.tokens; ++i) {
      token_scales_[i] = p.x_scale[min(work.token + i * kWarpgroup + thread(), p.m - 1)];
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int row = w_row(work, i);
      channel_scales_[i] = p.w_scale[row];
      read_bias(i, row);
    }
  }

  __device__ __forceinline__ void finish(const Work& work, Strips& sums) {
    const Gemm& p = a_.problem;
    // With block scales, the walk along k has no registers to spare for the bias.
    if constexpr (!kScales && !kTile.swaps_ab()) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) read_bias(i, w_row(work, i));
    }
#pragma unroll
    for (int i = 0; i * kWarpgroup < kTile.tokens; ++i) {
      const int token = i * kWarpgroup + thread();
      if (token >= kTile.tokens) continue;
      if constexpr (kScales) {
        by_token()[token] = token_scales_[i];
      } else if (kTile.swaps_ab() && p.bias) {
        by_token()[token] = load_float(p.bias, min(work.token + token, p.m - 1), p.bias_dtype);
      }
    }
    if (a_.plan.split > 1) join(sums);
    wait_for_buffers();
#pragma unroll
    for (int first = 0; first < kAllSubtiles; first += kBuffers) {
      uint32_t rounded[kBuffers][kSubtileTokens / 4];
#pragma unroll
      for (int i = 0; i < kBuffers && first + i < kAllSubtiles; ++i)
        round(sums, first + i, rounded[i]);
      if (first > 0) wait_for_buffers();
#pragma unroll
      for (int i = 0; i < kBuffers && first + i < kAllSubtiles; ++i) lay_out(rounded[i], i);
      cute::tma_store_fence();
      sync_warpgroup();
      if (warp_ < min(kBuffers, kAllSubtiles - first) && owns(first + warp_))
        store(work, first + warp_);
    }
  }

  // Shared memory must outlast the stores that read it.
  __device__ __forceinline__ void drain() const {
    if (lane() == 0) cute::tma_store_wait<0>();
  }

 private:
  static constexpr int kSubtileTokens = kTile.subtile_tokens(),
                       kSubtiles = kTile.tokens / kSubtileTokens;
  static constexpr bool kScales = !kTile.policies.scales_blocks();  // Those have been applied.
  static constexpr int kAllSubtiles = kStrips * kSubtiles, kBuffers = kTile.subtile_buffers();
  static constexpr int kConsumerThreads = kTile.warpgroups() * kWarpgroup;

  __device__ __forceinline__ static int thread() { return threadIdx.x % kWarpgroup; }
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ int first_channel(const Work& work, int strip) const {
    return work.channel + (warpgroup_ * kStrips + strip) * kMmaChannels;
  }
  // The tokens' scales. If the tile swaps A and B, its tokens are rows of w, and this is their
  // bias.
  __device__ __forceinline__ float* by_token() const {
    return reinterpret_cast<float*>(shared_memory() + kTile.token_scales_at()) +
           warpgroup_ * kTile.tokens;
  }
  __device__ __forceinline__ void sync_warpgroup() const {
    cutlass::arch::NamedBarrier::sync(kWarpgroup, 1 + warpgroup_);
  }
  __device__ __forceinline__ void wait_for_buffers() const {
    drain();
    __syncwarp();
    sync_warpgroup();
  }
  // Of this thread's channel i.
  __device__ __forceinline__ int w_row(const Work& work, int i) const {
    const int in_strip = Sums<kTile>::channel() + i % 2 * 8;
    return work.first_w_row + min(first_channel(work, i / 2) + in_strip, a_.problem.n - 1);
  }
  __device__ __forceinline__ void read_bias(int i, int row) {
    const Gemm& p = a_.problem;
    bias_bits_[i] = p.bias ? read_bits(p.bias, row, p.bias_dtype) : 0;
  }
  __device__ __forceinline__ float bias(int i) const {
    return float_of_bits(bias_bits_[i], a_.problem.bias_dtype);
  }

  // The blocks that split k take turns at the subtiles.
  __device__ __forceinline__ bool owns(int subtile) const {
    return ((warpgroup_ * kAllSubtiles + subtile) & (a_.plan.split - 1)) == place_.part;
  }

  // Each block lays its sums where the stages were, and each subtile's owner adds them up in order.
  __device__ __forceinline__ void join(Strips& sums) const {
    using Value = typename Sums<kTile>::Value;
    struct alignas(16) Four {
      Value values[4];
    };
    constexpr int kFours = Sums<kTile>::kCount / 4, kFoursOfSubtile = kFours / kSubtiles;
    Four* const mine = reinterpret_cast<Four*>(Pipeline<kTile>::stages()) + threadIdx.x;
    cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0);
#pragma unroll
    for (int i = 0; i < kStrips * kFours; ++i) {
      const Value* from = sums[i / kFours].values + i % kFours * 4;
      mine[i * kConsumerThreads] = {{from[0], from[1], from[2], from[3]}};
    }
    share_with_cluster();
#pragma unroll
    for (int i = 0; i < kAllSubtiles; ++i) {
      if (!owns(i)) continue;
      Value* const to = sums[i / kSubtiles].values + i % kSubtiles * kFoursOfSubtile * 4;
#pragma unroll
      for (int j = 0; j < kFoursOfSubtile * 4; ++j) to[j] = 0;
#pragma unroll 1
      for (int part = 0; part < a_.plan.split; part += 2) {
        Four fours[2][kFoursOfSubtile];
#pragma unroll
        for (int j = 0; j < 2 * kFoursOfSubtile; ++j) {
          const int rank = (part + j % 2) * a_.plan.pair() + place_.in_pair;
          const Four* theirs = static_cast<const Four*>(__cluster_map_shared_rank(mine, rank));
          fours[j % 2][j / 2] = theirs[(i * kFoursOfSubtile + j / 2) * kConsumerThreads];
        }
#pragma unroll
        for (int j = 0; j < kFoursOfSubtile * 4; ++j) {
          to[j] += fours[0][j / 4].values[j % 4] + fours[1][j / 4].values[j % 4];
        }
      }
    }
  }

  // A subtile, as it lies in the output.
  static constexpr int kRows = kTile.swaps_ab() ? kMmaChannels : kSubtileTokens;
  static constexpr int kColumns = kTile.swaps_ab() ? kSubtileTokens : kMmaChannels;

  // Where a buffer keeps an element, under TMA's swizzle.
  __device__ __forceinline__ uint16_t* element(int buffer, unsigned row, unsigned column) const {
    const unsigned swizzle = row * kColumns * 2 / kSlabBytes % (kColumns / 8);
    uint8_t* start = shared_memory() + (warpgroup_ * kBuffers + buffer) * kTile.subtile_bytes();
    return reinterpret_cast<uint16_t*>(start) + row * kColumns + (column ^ swizzle * 8);
  }

  __device__ __forceinline__ void round(const Strips& sums, int subtile,
                                        uint32_t (&pairs)[kSubtileTokens / 4]) const {
    const int strip = subtile / kSubtiles;
#pragma unroll
    for (int i = 0; i < kSubtileTokens / 4; ++i) {
      const int j = subtile % kSubtiles * kSubtileTokens / 8 + i / 2, h = i % 2;
      float2 values{sums[strip][4 * j + 2 * h], sums[strip][4 * j + 2 * h + 1]};
      const float2* of_tokens = reinterpret_cast<const float2*>(by_token()) + 4 * j + lane() % 4;
      if constexpr (kScales) {
        const float2 by = *of_tokens;
        const float scale = channel_scales_[2 * strip + h] * a_.problem.alpha,
                    add = bias(2 * strip + h);
        values = {fmaf(values.x * by.x, scale, add), fmaf(values.y * by.y, scale, add)};
      } else if constexpr (!kTile.swaps_ab()) {
        const float add = bias(2 * strip + h);
        values = {values.x + add, values.y + add};
      } else if (a_.problem.bias) {
        values = {values.x + of_tokens->x, values.y + of_tokens->y};
      }
      const __nv_bfloat162 pair = __float22bfloat162_rn(values);
      pairs[i] = reinterpret_cast<const uint32_t&>(pair);
    }
  }

  __device__ __forceinline__ void lay_out(const uint32_t (&pairs)[kSubtileTokens / 4],
                                          int buffer) const {
    using Store =
        std::conditional_t<kTile.swaps_ab(), cute::SM90_U32x4_STSM_N, cute::SM90_U16x8_STSM_T>;
#pragma unroll
    for (int i = 0; i < kSubtileTokens / 4; i += 4) {
      // Each 8 lanes give the rows of one 8 by 8 matrix.
      const unsigned token = 4 * i + lane() / 16 * 8, channel = warp_ * 16 + lane() / 8 % 2 * 8;
      uint16_t* to = kTile.swaps_ab() ? element(buffer, channel + lane() % 8, token)
                                      : element(buffer, token + lane() % 8, channel);
      Store::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3],
                  *reinterpret_cast<cute::uint128_t*>(to));
    }
  }

  // Each warp writes the subtile in its buffer. TMA stops at the edges of the output, but not at
  // the end of a group.
  __device__ __forceinline__ void store(const Work& work, int subtile) const {
    const Gemm& p = a_.problem;
    const int token = work.token + subtile % kSubtiles * kSubtileTokens,
              channel = first_channel(work, subtile / kSubtiles);
    if (token >= work.token_end || channel >= p.n) return;
    const int top = kTile.swaps_ab() ? channel : token, left = kTile.swaps_ab() ? token : channel;
    const int bottom = kTile.swaps_ab() ? p.n : work.token_end,
              width = kTile.swaps_ab() ? p.m : p.n;
    if (!a_.out_is_mapped) {
      copy<uint16_t>(top, bottom, left, width);
    } else if (!kTile.swaps_ab() && top + kRows > bottom && bottom < p.m) {
      copy<uint4>(top, bottom, left, width);
    } else if (lane() == 0) {
      cute::SM90_TMA_STORE_2D::copy(&a_.out, element(warp_, 0, 0), left, top);
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  template <typename Unit>
  __device__ __forceinline__ void copy(int top, int bottom, int left, int width) const {
    constexpr int kEach = sizeof(Unit) / 2;
    uint16_t* out = static_cast<uint16_t*>(a_.problem.out) + int64_t{top} * width + left;
#pragma unroll 1
    for (int at = lane() * kEach; at < min(kRows, bottom - top) * kColumns; at += kWarp * kEach) {
      const int row = at / kColumns, column = at % kColumns;
      if (left + column >= width) continue;
      *reinterpret_cast<Unit*>(out + int64_t{row} * width + column) =
          *reinterpret_cast<const Unit*>(element(warp_, row, column));
    }
  }

  const GemmArguments& a_;
  const ClusterPlace& place_;
  const int warpgroup_, warp_;
  float token_scales_[ceil_div(kTile.tokens, kWarpgroup)] = {};
  float channel_scales_[2 * kStrips] = {};
  uint32_t bias_bits_[2 * kStrips] = {};
};

}  // namespace oprack
