// Brings a block's part of x into shared memory, in the order in which its lanes read it.
#pragma once

#include <cuda_pipeline.h>

#include "gemm/skinny/arguments.cuh"

namespace oprack::skinny {

// A group of at least 16 adjacent threads takes each token, and so a whole step at a time.
class TokenLoader {
 public:
  __device__ __forceinline__ TokenLoader(const Arguments& a, const Place& place) {
    const int shift = __clz(a.problem.m - 1) - __clz(kSkinnyThreads - 1),
              token = threadIdx.x >> shift;
    threads_ = 1 << shift;
    lane_ = threadIdx.x & (threads_ - 1);
    count_ = token < a.problem.m ? place.steps * kStepVectors : 0;
    from_ = reinterpret_cast<const uint4*>(a.problem.x.row<uint8_t>(token)) +
            place.first_step * kStepVectors;
    row_ = shared_at<uint4>(a.memory.x_at + token * a.memory.x_pitch);
  }

  // Lanes that copied in another order than that of memory would take five times as long.
  __device__ __forceinline__ void start() const {
#pragma unroll 1
    for (int at = lane_; at < count_; at += threads_) {
      __pipeline_memcpy_async(row_ + at, from_ + at, kVectorBytes);
    }
    __pipeline_commit();
  }

  // A lane multiplies four adjacent vectors in turn, and those of a quad's turn come side by side.
  // A mask takes the nibbles i and i + 4 from a word of weights, so x is paired likewise.
  __device__ __forceinline__ void finish() const {
    const int move = lane_ % 4 * 4 + lane_ / 4 % 4 - lane_ % kStepVectors;
    __pipeline_wait_prior(0);
#pragma unroll 1
    for (int at = lane_; at < count_; at += threads_) {
      const uint4 x = row_[at];
      __syncwarp(0xffffu << (threadIdx.x & kStepVectors));
      row_[at + move] = {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
                         __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
    }
  }

 private:
  static constexpr int kStepVectors = kStepColumns * 2 / kVectorBytes;

  int threads_, lane_, count_;
  const uint4* from_;
  uint4* row_;
};

}  // namespace oprack::skinny
