// The sorted lookups are cut into equal tiles, one per block, and each tile into equal chunks, one
// per group of lanes, so a hot row costs the same per lookup as a cold one. A row's run of lookups
// belongs to the chunk where it starts. That chunk adds the later parts in order: those of its
// own tile through shared memory, and those of later tiles in a second kernel.
#include "oprack/launch.cuh"
#include "row_sum.cuh"
#include "sorted_lookups.h"

namespace oprack {
namespace {

constexpr int kTile = 256;

struct alignas(16) Entry {
  const float* gradient;
  float scale;
  short columns;   // Of this slab; 0 for a lookup that trains nothing.
  bool ends_run;   // The next lookup has another row.
  bool inherited;  // The run started before this chunk.
};

template <typename Part>
__device__ __forceinline__ int slab_columns(const Feature& feature, Slab slab) {
  return clamp(feature.width - slab.first_column, 0, Part::kColumns);
}

__device__ __forceinline__ RowTarget target_of(const Update& p, const Feature& feature, int64_t row,
                                               Slab slab) {
  return {p.weights_of(feature, row) + slab.first_column, row, static_cast<int>(feature.width)};
}

// Each tile can leave two partial sums: that of a run that it inherited, and that of a run that
// it starts but does not end.
template <typename Part>
__device__ __forceinline__ float* partial(float* partials, int64_t tile, bool inherited) {
  return partials + (2 * tile + inherited) * Part::kColumns;
}

template <typename Part, typename Optimizer>
__global__ void __launch_bounds__(kTile, Part::kSlots == 1 ? 4 : 3)
    update_tiles_kernel(Update p, SortedLookups sorted, Slab slab, float* partials) {
  constexpr int kChunk = Part::kLanes;
  constexpr int kGroups = kTile / kChunk;
  constexpr int kDepth = 4 / Part::kSlots;  // Lookups whose loads are in flight together.
  __shared__ Entry entries[kTile];
  __shared__ RowTarget targets[kTile];
  __shared__ alignas(16) float inherited_sums[kGroups][Part::kColumns];
  enter_kernel();

  // Each thread prepares one lookup for its group.
  const int group = threadIdx.x / kChunk;
  {
    const int64_t position = global_thread();
    const int64_t row = sorted.row(position);
    const int64_t next_row = sorted.row(position + 1);
    const int64_t row_before_chunk = sorted.row(position - threadIdx.x % kChunk - 1);
    const uint32_t bag = position < sorted.count ? sorted.bags[position] : 0;
    Entry entry{};
    RowTarget target{nullptr, -1, 0};
    if (row != sorted.total_rows) {
      const Feature& feature = p.feature_of(bag);
      entry = {p.gradient_of(bag) + slab.first_column, p.scale_of(bag),
               static_cast<short>(slab_columns<Part>(feature, slab)), next_row != row,
               row_before_chunk == row};
      target = target_of(p, feature, row, slab);
    }
    entries[threadIdx.x] = entry;
    targets[threadIdx.x] = target;
  }
  const Hyperparameters hyper = *p.hyperparameters;
  __syncwarp();

  Part sum;
  const int last = (group + 1) * kChunk - 1;
#pragma unroll 1
  for (int first = group * kChunk; first <= last; first += kDepth) {
    Part gradients[kDepth];
    LoadedRow<Part, Optimizer> rows[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Entry entry = entries[first + i];
      if (entry.ends_run && !entry.inherited) rows[i].load(p, targets[first + i], entry.columns);
      gradients[i] = Part::load(entry.gradient, entry.columns);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Entry& entry = entries[first + i];
      sum.add(gradients[i], entry.scale);
      if (!entry.ends_run) continue;
      if (entry.inherited) {
        sum.store(inherited_sums[group]);
      } else {
        rows[i].step(p, hyper, slab, targets[first + i], entry.columns, sum);
      }
      sum = {};
    }
  }
  const auto passes_through = [&](int g) {
    const Entry& entry = entries[(g + 1) * kChunk - 1];
    return entry.inherited && !entry.ends_run;
  };
  if (passes_through(group)) sum.store(inherited_sums[group]);
  __syncthreads();

  // Adds the inherited parts from chunk `g` on; says whether the run ends in this tile.
  const auto add_rest_of_run = [&](int g) {
    for (; g < kGroups; ++g) {
      sum.add(Part::load(inherited_sums[g]));
      if (!passes_through(g)) return true;
    }
    return false;
  };
  const Entry tail = entries[last];
  if (targets[last].row >= 0 && !tail.ends_run && !tail.inherited) {
    if (add_rest_of_run(group + 1)) {
      LoadedRow<Part, Optimizer> row;
      row.load(p, targets[last], tail.columns);
      row.step(p, hyper, slab, targets[last], tail.columns, sum);
    } else {
      sum.store(partial<Part>(partials, blockIdx.x, false));
    }
  }
  if (group == 0 && entries[0].inherited) {
    sum = {};
    add_rest_of_run(0);
    sum.store(partial<Part>(partials, blockIdx.x, true));
  }
}

// One group per tile, for the run that the tile starts but does not end, if it has one.
template <typename Part, typename Optimizer>
__global__ void __launch_bounds__(kTile, 2)
    update_long_runs_kernel(Update p, SortedLookups sorted, Slab slab, float* partials) {
  constexpr int kDepth = 16 / Part::kSlots;
  enter_kernel();
  const int64_t tile = global_thread() / Part::kLanes;
  const int64_t last = (tile + 1) * kTile - 1;
  const int64_t row = sorted.row(last), next_row = sorted.row(last + 1);
  const int64_t row_before_tile = sorted.row(last - kTile);
  if (row == sorted.total_rows || next_row != row || row_before_tile == row) return;

  const Feature& feature = p.feature_of(sorted.bags[last]);
  const RowTarget target = target_of(p, feature, row, slab);
  const int columns = slab_columns<Part>(feature, slab);
  LoadedRow<Part, Optimizer> loaded;
  loaded.load(p, target, columns);
  Part sum = Part::load(partial<Part>(partials, tile, false));
  // Tiles tile + 1 to `reach` inherit the run. Most runs are short, so gallop, then bisect.
  const auto inherits = [&](int64_t later) { return sorted.row(later * kTile) == row; };
  int64_t reach = tile + 1, stride = 1;
  for (; inherits(reach + stride); stride *= 4) reach += stride;
  while ((stride /= 2) > 0) reach += inherits(reach + stride) ? stride : 0;
  for (int64_t next = tile + 1; next <= reach; next += kDepth) {
    Part parts[kDepth];  // Loads past the run repeat its last, which keeps all free of branches.
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      parts[i] = Part::load(partial<Part>(partials, min(next + i, reach), true));
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (next + i <= reach) sum.add(parts[i]);
    }
  }
  loaded.step(p, *p.hyperparameters, slab, target, columns, sum);
}

template <typename Part, typename Optimizer>
void update_slabs(const Gpu& gpu, const Update& p, const SortedLookups& sorted, int64_t slabs) {
  const int64_t tiles = ceil_div(sorted.count, kTile);
  float* partials = gpu.allocate<float>(2 * tiles * Part::kColumns);
  const auto sweep = [&](bool measure, bool step) {
    for (int i = 0; i < slabs; ++i) {
      const Slab slab{i * Part::kColumns, measure, step};
      launch(gpu, update_tiles_kernel<Part, Optimizer>, tiles, kTile, p, sorted, slab, partials);
      launch(gpu, update_long_runs_kernel<Part, Optimizer>,
             ceil_div((tiles - 1) * Part::kLanes, kTile), kTile, p, sorted, slab, partials);
    }
  };
  const bool measure_first = Optimizer::kHasState && slabs > 1;
  if (measure_first) sweep(true, false);
  sweep(!measure_first, true);
}

}  // namespace

void launch_update(const Gpu& gpu, const Update& p) {
  const SortedLookups sorted = sort_lookups(gpu, p);
  const bool vectorized = p.tables.quad_aligned && p.grad.vectorizable<float>();
  const UpdatePlan plan = plan_update(p.tables.max_width, vectorized);
  dispatch_optimizer(p.optimizer, [&]<typename Optimizer>() {
    if (!vectorized) {
      update_slabs<RowPart<1, kWarp, 4>, Optimizer>(gpu, p, sorted, plan.slabs);
    } else if (plan.slots > 1) {
      dispatch_int<2, 4>(plan.slots, [&]<int kSlots>() {
        update_slabs<RowPart<4, kWarp, kSlots>, Optimizer>(gpu, p, sorted, plan.slabs);
      });
    } else {
      dispatch_int<4, 8, 16, 32>(plan.lanes, [&]<int kLanes>() {
        update_slabs<RowPart<4, kLanes, 1>, Optimizer>(gpu, p, sorted, plan.slabs);
      });
    }
  });
}

}  // namespace oprack
