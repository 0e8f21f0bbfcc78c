// One lane's share of a chunk.
#pragma once

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "pairs/chunks_plan.h"

namespace oprack {

template <typename T, int kWidth>
struct Chunk {
  Vector<T, kWidth> vectors[kChunkVectors];

  __device__ __forceinline__ Accumulator<T> at(int v, int i) const {
    return static_cast<Accumulator<T>>(vectors[v][i]);
  }
  // Element `i` of vector `v` is `value(v, i)`, rounded to T.
  template <typename Value>
  __device__ __forceinline__ static Chunk from(const Value& value) {
    Chunk chunk;
#pragma unroll
    for (int v = 0; v < kChunkVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) chunk.vectors[v][i] = value(v, i);
    }
    return chunk;
  }
};

// The row and the columns of this thread, in a grid of `plan.blocks(rows)` blocks.
template <typename T, int kWidth>
class Lane {
 public:
  int64_t row, chunk;

  __device__ __forceinline__ Lane(const ChunkPlan& plan, int64_t width)
      : step_(plan.lanes * kWidth) {
    const Divisor::Result job = plan.chunks.divide(global_thread() >> (__ffs(plan.lanes) - 1));
    row = job.quotient;
    chunk = job.rest;
    first_ = chunk * step_ * kChunkVectors + (threadIdx.x & (plan.lanes - 1)) * kWidth;
    left_ = clamp(width - first_, 0, step_ * kChunkVectors);
  }

  // Zeros past the row's end, and unless `wanted`.
  __device__ __forceinline__ Chunk<T, kWidth> load(const T* from, bool wanted = true) const {
    Chunk<T, kWidth> values;
#pragma unroll
    for (int v = 0; v < kChunkVectors; ++v) {
      if (wanted && v * step_ < left_) {
        values.vectors[v] = Vector<T, kWidth>::load(from + first_ + v * step_);
      }
    }
    return values;
  }

  __device__ __forceinline__ void prefetch(const T* from) const {
#pragma unroll
    for (int v = 0; v < kChunkVectors; ++v) {
      if (v * step_ < left_) prefetch_to_l2(from + first_ + v * step_);
    }
  }

  // nvcc 13.0 splits a plain store of computed values into four; it cannot split a streaming one.
  __device__ __forceinline__ void store(const Chunk<T, kWidth>& values, T* to) const {
#pragma unroll
    for (int v = 0; v < kChunkVectors; ++v) {
      if (v * step_ < left_) values.vectors[v].store_streaming(to + first_ + v * step_);
    }
  }

 private:
  int64_t first_;
  int step_, left_;
};

}  // namespace oprack
