// The update's tiles, for rows that a group of lanes can hold in its registers. The kernel is bound
// by instructions as much as by memory, so all that can be is worked out once per lookup, by one
// lane, before the groups start.
#include "backward/update_work.cuh"

namespace oprack {
namespace {

// What stays the same for one lane: its slot s starts at column `first + s * stride`.
template <int kWidth, int kSlots>
struct Lane {
  int lanes, first, stride;
  DType dtype;
  const Noises<kWidth> (*noises)[kWarp];  // By slot and lane. Registers have no room for them.

  __device__ __forceinline__ int column(int slot) const { return first + slot * stride; }
};

// The whole warp steps together, so that it can sum with plain shuffles. A group that has no row
// to step has no columns.
template <int kWidth, int kSlots, typename Optimizer>
struct HeldRow {
  const Step& h;
  const Lane<kWidth, kSlots>& lane;
  const Target& target;
  int last_column;
  const Floats<kWidth> (&gradient)[kSlots];
  Columns<kWidth, Optimizer> (&columns)[kSlots];

  template <typename Term>
  __device__ __forceinline__ float sum(const Term& term) const {
    float total = 0;
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const float part = columns[s].sum(gradient[s], term);
      if (lane.column(s) <= last_column) total = s == 0 ? part : total + part;
    }
    return sum_groups(total, lane.lanes);
  }
  template <typename Term>
  __device__ __forceinline__ float mean(const Term& term) {
    const float total = sum(term);  // Of the gradient's squares, which makes this check free.
    if (!isfinite(total)) last_column = -1;
    return total * target.inverse_width;
  }
  // For policies that take no mean.
  __device__ __forceinline__ void check_gradient() {
    float total = gradient[0].total();
#pragma unroll
    for (int s = 1; s < kSlots; ++s) total += gradient[s].total();
    if (!__any_sync(~0u, !isfinite(total))) [[likely]]
      return;
    total = sum_groups(lane.first <= last_column ? total : 0, lane.lanes);
    if (!isfinite(total) && h.skips_non_finite) last_column = -1;
  }
  template <typename Change>
  __device__ __forceinline__ void update(const Change& change) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      if (lane.column(s) > last_column) continue;
      columns[s].update(h, target, lane.column(s), lane.dtype, lane.noises[s][lane.first / kWidth],
                        gradient[s], change);
    }
  }
};

// A row's weights and state. Loading is apart from stepping so that it can start early.
template <int kWidth, int kSlots, typename Optimizer>
struct LoadedRow {
  Columns<kWidth, Optimizer> columns[kSlots];
  float state = 0;

  __device__ __forceinline__ void load(const Lane<kWidth, kSlots>& lane, const Target& target,
                                       int last_column) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      columns[s].load(target, min(lane.column(s), last_column), lane.dtype);
    }
    if constexpr (Optimizer::kHasRowState) state = *global(target.row_state<Optimizer>());
  }

  // Returns false if there was no row, or its gradient was not finite.
  __device__ __forceinline__ bool step(const Step& h, const Lane<kWidth, kSlots>& lane,
                                       const Target target, int last_column,
                                       const Floats<kWidth> (&gradient)[kSlots]) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) columns[s].weights.unpack(lane.dtype);
    HeldRow<kWidth, kSlots, Optimizer> row{h, lane, target, last_column, gradient, columns};
    if constexpr (!Optimizer::kHasRowState) row.check_gradient();
    state = Optimizer::step(h, row, state);
    if (Optimizer::kHasRowState && lane.first == 0 && row.last_column >= 0) {
      *global(target.row_state<Optimizer>()) = state;
    }
    return row.last_column >= 0;
  }
};

// Side by side, so that one register addresses both.
struct Prepared {
  Visit visit;
  Target target;
};

// A bit for each lookup of a group's chunk.
struct ChunkFlags {
  uint32_t ends;    // Its run ends here,
  uint32_t steps;   // and the row is then to be stepped,
  uint32_t leaves;  // or the sum is left for the chunk where the run started.
  bool inherits;
};

// As many blocks as fit an SM without spilling. On an H100, 4 is 5% quicker than 3 on Zipf ids.
template <int kSlots, typename Optimizer>
constexpr int kBlocks = Optimizer::kHasFirst || kSlots == 4 ? 2 : 5 - kSlots;

template <typename Rows, int kWidth, int kSlots, typename Optimizer, bool kFp32>
__global__ void __launch_bounds__(kUpdateThreads, kBlocks<kWidth == 1 ? 2 : kSlots, Optimizer>)
    held_tiles_kernel(const __grid_constant__ UpdateWork p, const __grid_constant__ Rows accessor) {
  constexpr int kDepth = kWidth == 1 ? 2 : 4 / kSlots;  // Lookups whose loads are in flight.
  using Row = LoadedRow<kWidth, kSlots, Optimizer>;
  __shared__ Prepared prepared[kMostTile];
  __shared__ Bits<kWidth * sizeof(float)> inherited_sums[kSlots][kUpdateThreads];
  __shared__ Noises<kWidth> noises[kSlots][kWarp];
  __shared__ bool passes_through[kUpdateThreads];
  const int lanes = p.plan.lanes, chunk = p.plan.chunk;
  const DType dtype = kFp32                               ? DType::kFloat32
                      : accessor.dtype == DType::kFloat16 ? DType::kFloat16
                                                          : DType::kBFloat16;
  const Lane<kWidth, kSlots> lane{lanes, int(threadIdx.x & (lanes - 1)) * kWidth, lanes * kWidth,
                                  dtype, noises};
  if constexpr (!kFp32) {
    if (const int s = threadIdx.x / kWarp; s < kSlots) {
      noises[s][threadIdx.x % kWarp] = Noises<kWidth>::from(lane.column(s));
    }
    __syncthreads();
  }
  const int begin = (threadIdx.x >> (__ffs(lanes) - 1)) * chunk;
  enter_kernel();
  const Step h = *p.step;
  if (p.tile_is_padding()) return;

  // Each warp prepares the lookups of its own groups.
  const int share = p.plan.tile / (kUpdateThreads / kWarp),
            warp_begin = threadIdx.x / kWarp * share;
  ChunkFlags flags{};
  bool idle = true;
#pragma unroll 1
  for (int done = 0; done < share; done += kWarp) {
    const int at = warp_begin + done + threadIdx.x % kWarp;
    RunFlags run{};
    if (at < warp_begin + share) {
      run = p.prepare<kWidth, Optimizer>(accessor, int64_t{blockIdx.x} * p.plan.tile + at, dtype, h,
                                         prepared[at].visit, prepared[at].target);
    }
    const uint32_t trains = __ballot_sync(~0u, run.trains), ends = __ballot_sync(~0u, run.ends);
    const uint32_t starts = __ballot_sync(~0u, run.starts), shift = begin - warp_begin - done;
    idle &= trains == 0;
    if (shift >= kWarp) continue;
    flags.ends = ends >> shift & ~0u >> (kWarp - chunk);
    flags.inherits = !(starts >> shift & 1);
    flags.leaves = flags.inherits ? flags.ends & -flags.ends : 0;
    flags.steps = flags.ends & trains >> shift & ~flags.leaves;
  }
  __syncwarp();
  const bool starts_long_run = !(flags.ends >> (chunk - 1)) && (flags.ends || !flags.inherits);
  passes_through[threadIdx.x] = flags.inherits && !flags.ends;

  Floats<kWidth> sum[kSlots];
  const auto leave_sum = [&] {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) inherited_sums[s][threadIdx.x] = sum[s].values.raw;
  };
  const auto clear_sum = [&] {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) sum[s] = {};
  };
  // Lanes past a row's width read its last vector, and their sums go unused.
  const Prepared* next = prepared + begin;
  uint32_t any_ends = __reduce_or_sync(~0u, flags.ends);
#pragma unroll 1
  for (int done = idle ? chunk : 0; done < chunk;
       done += kDepth, next += kDepth, any_ends >>= kDepth) {
    const uint32_t steps = flags.steps >> done;
    Row rows[kDepth];
    if (any_ends % (1 << kDepth)) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (steps & 1 << i) rows[i].load(lane, next[i].target, next[i].visit.last_column);
      }
    }
    Floats<kWidth> gradients[kDepth * kSlots];
    load_gradients(gradients, p.grad_dtype, h, [&](int i) {
      const Visit its = next[i / kSlots].visit;
      return RowColumn{its.gradient, min(lane.column(i % kSlots), its.last_column)};
    });
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
#pragma unroll
      for (int s = 0; s < kSlots; ++s) sum[s].add(gradients[i * kSlots + s], next[i].visit.scale);
      if (!(any_ends & 1 << i)) continue;
      if (flags.leaves >> done & 1 << i) leave_sum();
      if (rows[i].step(h, lane, next[i].target, steps & 1 << i ? next[i].visit.last_column : -1,
                       sum)) {
        flags.steps ^= 1u << done << i;  // What stays set was not finite.
      }
      if (flags.ends >> done & 1 << i) clear_sum();
    }
  }
  if (passes_through[threadIdx.x]) leave_sum();
  const int last = begin + chunk - 1, last_column = prepared[last].visit.last_column;
  Row row;
  if (starts_long_run) row.load(lane, prepared[last].target, last_column);
  __syncthreads();

  // Adds the inherited parts from this thread's on; says whether the run ends in this tile.
  const auto add_rest_of_run = [&](int thread) {
    for (; thread < kUpdateThreads; thread += lanes) {
#pragma unroll
      for (int s = 0; s < kSlots; ++s) sum[s].add({{inherited_sums[s][thread]}});
      if (!passes_through[thread]) return true;
    }
    return false;
  };
  const auto leave_partial = [&](bool inherited, int limit) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      if (lane.column(s) > limit) continue;
      sum[s].store(p.partial(blockIdx.x, inherited), lane.column(s), DType::kFloat32);
    }
  };
  const bool whole = starts_long_run && add_rest_of_run(threadIdx.x + lanes);
  if (starts_long_run && !whole) leave_partial(false, last_column);
  if (__any_sync(~0u, whole)) {
    const bool stepped = row.step(h, lane, prepared[last].target, whole ? last_column : -1, sum);
    if (whole && !stepped) flags.steps |= 1u << (chunk - 1);
  }
  if (begin == 0 && flags.inherits) {
    clear_sum();
    add_rest_of_run(threadIdx.x);
    leave_partial(true, prepared[0].visit.last_column);
  }
  if (flags.steps && lane.first == 0) {
    p.report_not_finite(p.sorted,
                        int64_t{blockIdx.x} * p.plan.tile + begin + __ffs(flags.steps) - 1);
  }
}

template <typename Optimizer, bool kFp32, typename Rows>
void launch_held(const Gpu& gpu, const UpdateWork& p, const Rows& rows, int64_t tiles) {
  if (!p.vectorizable(rows)) {
    return launch(gpu, held_tiles_kernel<Rows, 1, 4, Optimizer, kFp32>, tiles, kUpdateThreads, p,
                  rows);
  }
  dispatch_int<1, 2, 4>(p.plan.slots, [&]<int kSlots>() {
    launch(gpu, held_tiles_kernel<Rows, 4, kSlots, Optimizer, kFp32>, tiles, kUpdateThreads, p,
           rows);
  });
}

}  // namespace

void launch_held_tiles(const Gpu& gpu, const UpdateWork& p, const RowAccessor& accessor,
                       int64_t tiles) {
  dispatch_rows(accessor, [&](const auto& rows) {
    dispatch_optimizer(p.optimizer, [&]<typename Optimizer>() {
      dispatch_int<0, 1>(rows.dtype == DType::kFloat32,
                         [&]<int kFp32>() { launch_held<Optimizer, kFp32>(gpu, p, rows, tiles); });
    });
  });
}

}  // namespace oprack
