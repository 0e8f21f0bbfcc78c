// One lane's share of a piece.
#pragma once

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "pieces.h"

namespace oprack {

template <typename T, int kWidth>
struct Piece {
  Vector<T, kWidth> vectors[kPieceVectors];

  __device__ __forceinline__ Accumulator<T> at(int v, int i) const {
    return static_cast<Accumulator<T>>(vectors[v][i]);
  }
  // Element `i` of vector `v` is `value(v, i)`, rounded to T.
  template <typename Value>
  __device__ __forceinline__ static Piece from(const Value& value) {
    Piece piece;
#pragma unroll
    for (int v = 0; v < kPieceVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) piece.vectors[v][i] = value(v, i);
    }
    return piece;
  }
};

// The row and the columns of this thread, in a grid of `cut.blocks(rows)` blocks.
template <typename T, int kWidth>
class Lane {
 public:
  int64_t row, piece;

  __device__ __forceinline__ Lane(const Cut& cut, int64_t width) : step_(cut.lanes * kWidth) {
    const Divisor::Result job = cut.pieces.divide(global_thread() >> (__ffs(cut.lanes) - 1));
    row = job.quotient;
    piece = job.rest;
    first_ = piece * step_ * kPieceVectors + (threadIdx.x & (cut.lanes - 1)) * kWidth;
    left_ = clamp(width - first_, 0, step_ * kPieceVectors);
  }

  // Zeros past the row's end, and unless `wanted`.
  __device__ __forceinline__ Piece<T, kWidth> load(const T* from, bool wanted = true) const {
    Piece<T, kWidth> values;
#pragma unroll
    for (int v = 0; v < kPieceVectors; ++v) {
      if (wanted && v * step_ < left_) {
        values.vectors[v] = Vector<T, kWidth>::load(from + first_ + v * step_);
      }
    }
    return values;
  }

  __device__ __forceinline__ void prefetch(const T* from) const {
#pragma unroll
    for (int v = 0; v < kPieceVectors; ++v) {
      if (v * step_ < left_) prefetch_to_l2(from + first_ + v * step_);
    }
  }

  // nvcc 13.0 splits a plain store of computed values into four; it cannot split a streaming one.
  __device__ __forceinline__ void store(const Piece<T, kWidth>& values, T* to) const {
#pragma unroll
    for (int v = 0; v < kPieceVectors; ++v) {
      if (v * step_ < left_) values.vectors[v].store_streaming(to + first_ + v * step_);
    }
  }

 private:
  int64_t first_;
  int step_, left_;
};

}  // namespace oprack
