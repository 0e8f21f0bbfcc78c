// One row's gradient, spread over the registers of a group of lanes, and its optimizer step.
#pragma once

#include "oprack/vector.cuh"
#include "update.h"

namespace oprack {

// The columns that one launch covers. A row of several slabs must be measured whole before any of
// it is stepped, so it takes one round of launches for each.
struct Slab {
  int first_column;
  bool measure, step;
};

// Where a row's slab and state live.
struct RowTarget {
  float* weights;
  int64_t row;
  int row_width;
};

template <int kWidth, int kLanesIn, int kSlotsIn>
struct RowPart {
  static constexpr int kLanes = kLanesIn, kSlots = kSlotsIn;
  static constexpr int kColumns = kWidth * kLanes * kSlots;
  using Values = Vector<float, kWidth>;
  Values slots[kSlots];

  __device__ __forceinline__ static int column(int slot) {
    return (slot * kLanes + threadIdx.x % kLanes) * kWidth;
  }

  // Columns from `columns` on read as zero and are not written.
  __device__ __forceinline__ static RowPart load(const float* from, int columns = kColumns) {
    RowPart part;
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      if (column(s) < columns) part.slots[s] = Values::load(from + column(s));
    }
    return part;
  }
  __device__ __forceinline__ void store(float* to, int columns = kColumns) const {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      if (column(s) < columns) slots[s].store(to + column(s));
    }
  }

  __device__ __forceinline__ void add(const RowPart& other, float factor = 1.0f) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) slots[s][i] += other.slots[s][i] * factor;
    }
  }

  // The whole group calls this.
  __device__ __forceinline__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += slots[s][i] * slots[s][i];
    }
    return sum_lanes(sum, kLanes);
  }
};

// A row's weights and state. Loading is apart from stepping so that it can start early.
template <typename Part, typename Optimizer>
struct LoadedRow {
  Part weights;
  float state = 0;

  __device__ __forceinline__ void load(const Update& p, const RowTarget& target, int columns) {
    weights = Part::load(target.weights, columns);
    if constexpr (Optimizer::kHasState) state = p.state[target.row];
  }

  __device__ __forceinline__ void step(const Update& p, const Hyperparameters& h, Slab slab,
                                       const RowTarget& target, int columns, const Part& gradient) {
    if constexpr (Optimizer::kHasState) {
      if (slab.measure) {
        state = Optimizer::advance(state, __fdividef(gradient.sum_of_squares(), target.row_width));
        if (threadIdx.x % Part::kLanes == 0) p.state[target.row] = state;
      }
      if (!slab.step) return;
    }
    weights.add(gradient, -Optimizer::step_size(h, state));
    weights.store(target.weights, columns);
  }
};

}  // namespace oprack
