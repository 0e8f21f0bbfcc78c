// What the update kernels share.
//
// The sorted lookups are cut into equal tiles, one per block, and each tile into equal chunks, one
// per group of lanes, so a hot row costs the same per lookup as a cold one. A row's run of lookups
// belongs to the chunk where it starts. That chunk adds the later parts in order: those of its own
// tile through shared memory, and those of later tiles in a last kernel.
#pragma once

#include "backward/update.h"
#include "oprack/launch.cuh"
#include "tables/rounding.cuh"

namespace oprack {

// One lookup, ready to be summed.
struct alignas(16) Visit {
  const char* gradient;
  float scale;
  int last_column;  // Where the row's last vector starts.
};

// A lookup's place in its row's run. One that this sweep skips is a run of its own.
struct RunFlags {
  bool trains, starts, ends;
};

// One sweep, over the rows of a range of widths.
struct UpdateWork : Update {
  SortedLookups sorted;
  Range widths;
  UpdatePlan plan;
  float* partials;
  const Step* step;

  __device__ __forceinline__ int widest() const { return widths.end - 1; }

  __device__ __forceinline__ bool tile_is_padding() const {
    return int64_t{blockIdx.x} * plan.tile >= sorted.size();
  }

  // Each tile can leave two partial sums: that of a run that it inherited, and that of a run that
  // it starts but does not end.
  __device__ __forceinline__ char* partial(int64_t tile, bool inherited) const {
    return reinterpret_cast<char*>(partials + (2 * tile + inherited) * widest());
  }

  template <int kWidth, typename Optimizer, typename Rows>
  __device__ __forceinline__ RunFlags prepare(const Rows& rows, int64_t i, DType dtype,
                                              const Step& h, Visit& visit, Target& target) const {
    visit = {partial(0, false), 0, 0};  // Anything that can be read.
    const int64_t size = sorted.size();
    if (i >= size) return {false, true, true};
    const bool first = i == 0, last = i + 1 == size;
    const uint64_t* entry = sorted.entries + i;
    const int64_t before = entry[first ? 0 : -1] >> sorted.tag_bits;
    const int64_t row = entry[0] >> sorted.tag_bits, after = entry[last ? 0 : 1] >> sorted.tag_bits;
    const uint32_t tag = sorted.tag(i);
    if (!sorted.trains(row)) return {false, true, true};
    const Source source = source_of(sorted.bag_of(tag), tag);
    const Feature& feature = tables.features[source.feature];
    if (!widths.holds(feature.width)) return {false, true, true};
    visit = {source.gradient, source.scale * batch.sample_weight(tag) * h.inverse_scale,
             static_cast<int>(feature.width) - kWidth};
    target = target_of<Optimizer>(rows, feature, row, dtype, h);
    return {true, first || before != row, last || after != row};
  }
};

// Loads `gradients[i]` from `address(i)`, a row and a column, and readies them to be summed.
template <int kWidth, int kCount, typename Address>
__device__ __forceinline__ void load_gradients(Floats<kWidth> (&gradients)[kCount], DType dtype,
                                               const Step& h, const Address& address) {
  const auto load_all = [&](DType known) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [row, column] = address(i);
      gradients[i].load(row, column, known);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) gradients[i].unpack(known);
  };
  if (dtype == DType::kFloat32) {
    load_all(DType::kFloat32);
  } else if (dtype == DType::kFloat16) {
    load_all(DType::kFloat16);
  } else {
    load_all(DType::kBFloat16);
  }
  if (!h.clips) return;
#pragma unroll
  for (int i = 0; i < kCount * kWidth; ++i) {
    gradients[i / kWidth][i % kWidth] = h.clipped(gradients[i / kWidth][i % kWidth]);
  }
}

struct RowColumn {
  const char* row;
  int column;
};

// Adjacent columns of a row: their weights and their state.
template <int kWidth, typename Optimizer>
struct Columns {
  Floats<kWidth> weights, first, second;

  // The weights stay packed; see Floats::load.
  __device__ __forceinline__ void load(const Target& target, int column, DType dtype) {
    weights.load(target.weights, column, dtype);
    if (Optimizer::kHasFirst) first.load(target.first, column, DType::kFloat32);
    if (Optimizer::kHasSecond) second.load(target.second, column, DType::kFloat32);
  }

  template <typename Term>
  __device__ __forceinline__ float sum(const Floats<kWidth>& gradient, const Term& term) const {
    float total = term(Element{gradient[0], weights[0], first[0], second[0]});
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      total += term(Element{gradient[i], weights[i], first[i], second[i]});
    }
    return total;
  }

  template <typename Change>
  __device__ __forceinline__ void update(const Step& h, const Target& target, int column,
                                         DType dtype, const Noises<kWidth>& noises,
                                         const Floats<kWidth>& gradient, const Change& change) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Element e{gradient[i], weights[i], first[i], second[i]};
      change(e);
      weights[i] = e.weight;
      first[i] = e.first;
      second[i] = e.second;
    }
    if (dtype != DType::kFloat32 && h.dithers) {
      store_dithered(weights, target.weights, column, dtype, target.noise, noises);
    } else {
      weights.store(target.weights, column, dtype);
    }
    if (Optimizer::kHasFirst) first.store(target.first, column, DType::kFloat32);
    if (Optimizer::kHasSecond) second.store(target.second, column, DType::kFloat32);
  }
};

// For plans with slots.
void launch_held_tiles(const Gpu& gpu, const UpdateWork& work, const RowAccessor& rows,
                       int64_t tiles);

}  // namespace oprack
