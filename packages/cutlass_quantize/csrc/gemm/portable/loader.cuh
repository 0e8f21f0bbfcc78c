// Fills the stages. A warp copies its own weights, and a share of the tokens of its step. The sums
// of rows past the end are never stored, so those may hold anything. Columns past it are zeros.
#pragma once

#include "gemm/async_copy.cuh"
#include "gemm/cluster.cuh"
#include "gemm/portable/arguments.cuh"
#include "oprack/vector.cuh"

namespace oprack::portable {

// For a row's last step, and for rows that start anywhere.
__device__ __noinline__ inline void copy_with_care(uint32_t to, const uint8_t* from, int bytes) {
  if (aligned_to(kVectorBytes, from)) return copy_part_async(to, from, bytes);
  Vector<uint8_t, kVectorBytes> values;
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) values[i] = i < bytes ? from[i] : 0;
  values.store(shared_pointer(to));
}

template <Tile kTile>
class Loader {
 public:
  // Touches no global memory.
  __device__ __forceinline__ Loader(const Arguments& a, const Place<kTile>& place)
      : a_(a), place_(place), step_(place.step_of(0)) {
    const Gemm& p = a.problem;
#pragma unroll
    for (int i = 0; i < kWPasses; ++i) {
      const Channels its = place.channels_from(p, place.warp_row() + i * kWRows + w_row());
      w_[i] = p.w.row<uint8_t>(int64_t{place.group} * p.n + its.first) + w_column();
    }
    if constexpr (kTile.stages_blocks()) {
      w_block_ =
          p.w_blocks.first_of(place.group, place.channels_from(p, place.warp_row() + lane()).first);
    } else if constexpr (kTile.stages_groups()) {
      // Eight lanes have a group: four for its scales, and four for its zeros.
      const Channels its = place.channels_from(p, place.warp_row() + lane() % 4 * 8);
      const Matrix& source = lane() / 4 % 2 ? p.int4.zeros : p.int4.scales;
      groups_ = source.row<BFloat16>(int64_t{place.group} * p.int4.count) + its.first;
      groups_stride_ = source.stride;
      has_scales_ = its.count > 0;
    }
  }

  // The previous kernel may still be writing the weights, but L2 is where its writes land, so a
  // prefetch cannot go stale. It keeps memory busy between kernels.
  __device__ __forceinline__ void prefetch() const {
    const Gemm& p = a_.problem;
    const Channels its = place_.channels_from(p, place_.warp_row() + lane());
    const uint8_t* row = p.w.row<uint8_t>(int64_t{place_.group} * p.n + its.first);
#pragma unroll 1
    for (int i = 0; i < a_.prefetched && place_.step_of(i) < place_.end_step; ++i) {
      prefetch_to_l2(row + int64_t{place_.step_of(i)} * kTile.w_row_bytes());
    }
  }

  __device__ __forceinline__ void find_tokens() {
    const Gemm& p = a_.problem;
#pragma unroll
    for (int i = 0; i < kXPasses; ++i) {
      const int token = x_row() + i * kXRows;
      x_[i] =
          p.x.row<uint8_t>(token < place_.tokens ? p.x_row(place_.token + token) : 0) + x_column();
    }
    if (kTile.stages_blocks() && p.x_blocks.data && in_step() < place_.tokens) {
      x_block_ = p.x_blocks.first_of(p.x_row(place_.token + in_step()));
    }
  }

  __device__ __forceinline__ void load_next(uint32_t stage) {
    if (step_ < place_.end_step) {
      if (step_ < a_.whole_steps) {
        const auto copy = [](uint32_t to, const uint8_t* from) { copy_async(to, from); };
        each_of_w(stage, copy);
        each_of_x(stage, copy);
      } else {
        each_of_w(stage, careful_copy(a_.problem.w.width - w_column()));
        each_of_x(stage, careful_copy(a_.problem.x.width - x_column()));
      }
      if constexpr (kTile.stages_blocks()) load_block_scales(stage);
      if constexpr (kTile.stages_groups()) load_group_scales(stage);
    }
    __pipeline_commit();
    step_ += kTile.warps_along();
#pragma unroll
    for (const uint8_t*& from : w_) from += kTile.warps_along() * kTile.w_row_bytes();
#pragma unroll
    for (const uint8_t*& from : x_) from += kTile.warps_along() * kTile.x_row_bytes();
  }

 private:
  static constexpr int kWLanes = kTile.w_row_bytes() / kVectorBytes, kWRows = kWarp / kWLanes;
  static constexpr int kWPasses = kWarpChannels / kWRows;
  static constexpr int kXLanes = kTile.x_row_bytes() / kVectorBytes;
  static constexpr int kXRows = kTile.channels / kXLanes, kXPasses = ceil_div(kTile.tokens, kXRows);
  static_assert(kTile.tokens <= kTile.channels, "a thread copies one token's block scales");

  __device__ __forceinline__ static int w_row() { return lane() / kWLanes; }
  __device__ __forceinline__ static int w_byte() { return lane() % kWLanes * kVectorBytes; }
  // Among the threads that have the same step.
  __device__ __forceinline__ static int in_step() { return threadIdx.x % kTile.channels; }
  __device__ __forceinline__ static int x_row() { return in_step() / kXLanes; }
  __device__ __forceinline__ static int x_byte() { return in_step() % kXLanes * kVectorBytes; }

  __device__ __forceinline__ int64_t w_column() const {
    return int64_t{step_} * kTile.w_row_bytes() + w_byte();
  }
  __device__ __forceinline__ int64_t x_column() const {
    return int64_t{step_} * kTile.x_row_bytes() + x_byte();
  }

  __device__ __forceinline__ static auto careful_copy(int64_t left) {
    return [bytes = int(clamp(left, 0, kVectorBytes))](uint32_t to, const uint8_t* from) {
      kTile.general ? copy_with_care(to, from, bytes) : copy_part_async(to, from, bytes);
    };
  }

  template <typename Copy>
  __device__ __forceinline__ void each_of_w(uint32_t stage, const Copy& copy) const {
#pragma unroll
    for (int i = 0; i < kWPasses; ++i) {
      copy(stage + w_offset<kTile>(place_.warp(), i * kWRows + w_row(), w_byte()), w_[i]);
    }
  }

  template <typename Copy>
  __device__ __forceinline__ void each_of_x(uint32_t stage, const Copy& copy) const {
#pragma unroll
    for (int i = 0; i < kXPasses; ++i) {
      const int token = x_row() + i * kXRows;
      if (token >= place_.tokens) continue;
      copy(stage + x_offset<kTile>(place_.warp_along, token, x_byte()), x_[i]);
    }
  }

  __device__ __forceinline__ void load_block_scales(uint32_t stage) const {
    const BlockScales &x = a_.problem.x_blocks, &w = a_.problem.w_blocks;
    if (w.data == nullptr) return;
    const int block = step_ * kTile.depth() >> a_.group_shift;
    const uint32_t to = stage + kTile.scales_at();
    copy_float_async(to + 4 * threadIdx.x, w.data + (w_block_ + block * w.depth_stride));
    if (x_block_ < 0) return;
    copy_float_async(to + 4 * (kThreads + place_.warp_along * kTile.tokens + in_step()),
                     x.data + (x_block_ + block * x.depth_stride));
  }

  // Each 32 columns get their own copy. Groups past the last are zeros, since stale scales could
  // make NaN of the zeros in x.
  __device__ __forceinline__ void load_group_scales(uint32_t stage) const {
    const unsigned chunk = lane() / 8, group = step_ * kTile.depth() + chunk * 32 >> a_.group_shift;
    const int to = kTile.scales_at() + (place_.warp() * kWarp + lane()) * kVectorBytes;
    copy_async_if(stage + to, groups_ + uint64_t{group} * groups_stride_,
                  group < a_.problem.int4.count && has_scales_);
  }

  const Arguments& a_;
  const Place<kTile>& place_;
  int step_;  // The next one to load. The pointers are for this one.
  const uint8_t* w_[kWPasses];
  const uint8_t* x_[kXPasses];
  int w_block_, x_block_ = -1;
  const BFloat16* groups_;
  uint32_t groups_stride_;
  bool has_scales_;
};

}  // namespace oprack::portable
