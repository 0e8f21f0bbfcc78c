// The warpgroup that fills the stages: weights by TMA, and tokens by cp.async, which can gather.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/grouped/pipeline.cuh"
#include "gemm/groups.cuh"
#include "oprack/launch.cuh"

namespace oprack::grouped {

template <GemmPolicies kPolicies, bool kTransposed>
class Loader {
  using Shared = Memory<kPolicies>;

 public:
  __device__ __forceinline__ explicit Loader(const Arguments& a) : a_(a) {}

  __device__ __forceinline__ void run() {
    const Gemm& p = a_.problem;
    const auto units_of = [&](int rows) { return tiles_down(rows) * a_.across; };
    GroupScan<1> scan;
    GroupUnit found;
    if (!p.groups.settled) wait_for_predecessor();
    for (unsigned unit = blockIdx.x; scan.find(p, unit, units_of, blockIdx.x == 0, found);
         unit += gridDim.x) {
      load_tile(place(found), found.rows <= Shared::kTokens);
    }
    wait_for_predecessor();
    let_successor_start();
    wait_until_empty();
    if (thread() == 0) {
      Shared::get().works[at_.stage()].group = -1;
      Barrier::arrive(full());
    }
    Barrier::arrive(full());
    if (p.groups.zeroes_rest) zero_rows_from(scan.rows_passed());
  }

 private:
  static constexpr int kPasses = Shared::kTokens / kRound, kBand = 16;
  static constexpr int kLanes = kSlabBytes / kVectorBytes;
  static_assert(kWarpgroup / kLanes == kRound);

  __device__ __forceinline__ static int thread() { return threadIdx.x % kWarpgroup; }
  __device__ __forceinline__ static unsigned tiles_down(unsigned rows) {
    return (rows + Shared::kTokens - 1) / Shared::kTokens;
  }
  __device__ __forceinline__ uint64_t* full() const { return Shared::get().full + at_.stage(); }
  __device__ __forceinline__ void wait_until_empty() const {
    Barrier::wait(Shared::get().empty + at_.stage(), at_.phase() ^ 1);
  }

  // An expert's rounds of tokens are dealt evenly to as few tiles as can hold them.
  __device__ __forceinline__ Work place(const GroupUnit& found) const {
    const unsigned tiles = tiles_down(found.rows), rounds = (found.rows + kRound - 1u) / kRound;
    const auto [down, across] = place_in_bands(found.unit, tiles, a_.across, kBand);
    const int each = rounds / tiles, longer = rounds % tiles;
    const int first = (down * each + min(down, longer)) * kRound;
    return {found.group, across * (kChannels >> a_.problem.gated()), found.first_row + first,
            min((each + (down < longer)) * kRound, found.rows - first)};
  }

  __device__ __forceinline__ void load_weights(const Work& work, int step, uint64_t hint) const {
    const Gemm& p = a_.problem;
    auto& to = Shared::get().stages[at_.stage()].w;
    const auto load = [&](int at, int byte, int row) {
      cute::SM90_TMA_LOAD_2D::copy(&a_.w, full(), hint, to[at], byte, row);
    };
    Barrier::arrive_and_expect_tx(full(), sizeof(to));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = Half(p, work.channel, half).first;
      if constexpr (kTransposed) {
        const int row = work.group * p.k + step * kSlabBytes / 2;
        load(half * kHalf, 2 * first, row);
        load(half * kHalf + kMmaChannels, 2 * (first + kMmaChannels), row);
      } else {
        load(half * kHalf, step * kSlabBytes, work.group * p.n + first);
      }
    }
  }

  __device__ __forceinline__ void load_tile(const Work& work, bool reads_once) {
    using Hint = cute::TMA::CacheHintSm90;
    const Gemm& p = a_.problem;
    Shared& memory = Shared::get();
    const int row = thread() / kLanes, byte = thread() % kLanes * kVectorBytes;
    int sources[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      sources[i] = i * kRound + row < work.tokens ? p.x_row(work.token + i * kRound + row) : -1;
    }
    const BlockOffsets offsets = block_offsets(work);
    wait_for_predecessor();

#pragma unroll 1
    for (int step = 0; step < a_.steps; ++step, ++at_.count) {
      auto& stage = memory.stages[at_.stage()];
      wait_until_empty();
      if (thread() == 0) {
        if (step == 0) memory.works[at_.stage()] = work;
        load_weights(work, step, uint64_t(reads_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL));
      }
      const uint32_t to = shared_address(stage.x[row]) + (byte ^ row % 8 * kVectorBytes);
      const int column = step * kSlabBytes + byte;
      const uint8_t* from = static_cast<const uint8_t*>(p.x.data) + column;
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (sources[i] < 0) continue;
        copy_async_if(to + i * kRound * kSlabBytes, from + uint32_t(sources[i]) * p.x.stride,
                      column < p.x.width);
      }
      load_scales(work, offsets, step);
      cutlass::arch::cpasync_barrier_arrive_noinc(full());
    }
  }

  struct BlockOffsets {
    int x, w;
  };

  __device__ __forceinline__ BlockOffsets block_offsets(const Work& work) const {
    if constexpr (!kPolicies.scales_blocks()) return {};
    const Gemm& p = a_.problem;
    const int strip = thread() % 4;
    const int row = Half(p, work.channel, strip / 2).row(strip % 2 * kMmaChannels);
    return {thread() < work.tokens ? p.x_blocks.first_of(p.x_row(work.token + thread())) : 0,
            p.w_blocks.first_of(work.group, row)};
  }

  // Scales for whole rows come with a tile's first stage.
  __device__ __forceinline__ void load_scales(const Work& work, BlockOffsets offsets,
                                              int step) const {
    const Gemm& p = a_.problem;
    auto& scales = Shared::get().scales[at_.stage()];
    const auto copy = [](float& to, const float* from) {
      copy_float_async(shared_address(&to), from);
    };
    if constexpr (kPolicies.scales_blocks()) {
      const BlockScales &x = p.x_blocks, &w = p.w_blocks;
      if (thread() < work.tokens) {
        copy(scales.of_tokens[slot_of(thread())], x.data + (offsets.x + step * x.depth_stride));
      }
      if (thread() < 4) {
        copy(scales.of_strips[thread()], w.data + (offsets.w + step * w.depth_stride));
      }
    } else if (kPolicies == kFp8 && step == 0) {
      for (int i = thread(); i < work.tokens; i += kWarpgroup) {
        copy(scales.of_tokens[slot_of(i)], p.x_scale.data + p.x_row(work.token + i));
      }
    }
  }

  __device__ __forceinline__ void zero_rows_from(int row) const {
    const Gemm& p = a_.problem;
    const int64_t vectors = p.n / 8, first = row * vectors + blockIdx.x * kWarpgroup + thread();
    for (int64_t i = first; i < p.m * vectors; i += gridDim.x * kWarpgroup) {
      static_cast<uint4*>(p.out)[i] = {};
    }
  }

  const Arguments& a_;
  Position at_;
};

}  // namespace oprack::grouped
