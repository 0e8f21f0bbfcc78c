// The update's kernels that stream a row through a warp or a block, which works for any width: the
// tiles of wide rows, and the runs that span several tiles.
#include "backward/update_work.cuh"

namespace oprack {
namespace {

// The threads that share a row: one warp, or a whole block.
struct RowThreads {
  int count;

  __device__ __forceinline__ int rank() const { return threadIdx.x & (count - 1); }

  // It is also a barrier.
  __device__ __forceinline__ bool any(bool flag) const {
    if (count > kWarp) return __syncthreads_or(flag);
    __syncwarp();
    return __any_sync(~0u, flag);
  }
  __device__ __forceinline__ float sum(float value) const {
    __shared__ float warp_sums[kUpdateThreads / kWarp];
    value = sum_groups(value, kWarp);
    if (count == kWarp) return value;
    __syncthreads();
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = 0;
    for (int warp = 0; warp < count / kWarp; ++warp) value += warp_sums[warp];
    return value;
  }
};

// Each thread keeps its first `kHeld` vectors of the row in registers. Each pass over the rest
// reads them again, and their gradient. `gradient(sums, column)` adds that to zeros, for as many of
// the thread's vectors as `sums` holds.
template <int kWidth, int kHeld, typename Optimizer, typename Gradient>
struct StreamedRow {
  const RowThreads threads;
  const DType& dtype;
  const Step& h;
  const Target target;
  const int width;
  const Gradient& gradient;
  Columns<kWidth, Optimizer> held[kHeld];
  Floats<kWidth> held_sums[kHeld];

  __device__ __forceinline__ int column_of(int slot) const {
    return (slot * threads.count + threads.rank()) * kWidth;
  }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int s = 0; s < kHeld; ++s) {
      if (column_of(s) < width) held[s].load(target, column_of(s), dtype);
    }
    gradient(held_sums, column_of(0));
#pragma unroll
    for (int s = 0; s < kHeld; ++s) held[s].weights.unpack(dtype);
  }

  template <typename Body>
  __device__ __forceinline__ void each(const Body& body) {
#pragma unroll
    for (int s = 0; s < kHeld; ++s) {
      if (column_of(s) < width) body(column_of(s), held[s], held_sums[s]);
    }
#pragma unroll 1
    for (int column = column_of(kHeld); column < width; column += threads.count * kWidth) {
      Columns<kWidth, Optimizer> columns;
      columns.load(target, column, dtype);
      Floats<kWidth> sum[1];
      gradient(sum, column);
      columns.weights.unpack(dtype);
      body(column, columns, sum[0]);
    }
  }

  template <typename Term>
  __device__ __forceinline__ float sum(const Term& term) {
    float total = 0;
    each([&](int, const auto& columns, const auto& sum) { total += columns.sum(sum, term); });
    return threads.sum(total);
  }
  template <typename Term>
  __device__ __forceinline__ float mean(const Term& term) {
    return sum(term) * target.inverse_width;
  }
  template <typename Change>
  __device__ __forceinline__ void update(const Change& change) {
    each([&](int column, auto& columns, const auto& sum) {
      columns.update(h, target, column, dtype, Noises<kWidth>::from(column), sum, change);
    });
  }
};

// What must be finite: a policy with row state sums the gradient's squares.
template <typename Optimizer, int kWidth>
__device__ __forceinline__ float checked_sum(Floats<kWidth> gradient) {
#pragma unroll
  for (int i = 0; i < kWidth && Optimizer::kHasRowState; ++i) gradient[i] *= gradient[i];
  return gradient.total();
}

// Steps the row of a sorted lookup, unless its gradient is not finite.
template <int kWidth, int kHeld, typename Optimizer, typename Gradient>
__device__ __forceinline__ void step_row(const UpdateWork& p, RowThreads threads, int64_t lookup,
                                         const DType& dtype, const Step& h, const Target& target,
                                         int width, const Gradient& gradient) {
  StreamedRow<kWidth, kHeld, Optimizer, Gradient> row{threads, dtype, h, target, width, gradient};
  float* state = target.row_state<Optimizer>();
  const float old_state = Optimizer::kHasRowState ? *state : 0;
  row.load();
  float total = 0;
  if (h.skips_non_finite) {
    row.each([&](int, const auto&, const auto& sum) { total += checked_sum<Optimizer>(sum); });
  }
  if (threads.any(!isfinite(total))) {
    if (threads.rank() == 0) p.report_not_finite(p.sorted, lookup);
    return;
  }
  const float stepped = Optimizer::step(h, row, old_state);
  if (Optimizer::kHasRowState && threads.rank() == 0) *state = stepped;
}

template <typename Optimizer>
__device__ __forceinline__ void prefetch_row(const Target& target, int width, DType dtype) {
  const int column = threadIdx.x * 32;  // A cache line of floats for each thread.
  if (column >= width) return;
  prefetch_to_l2(target.weights + column * float_bytes(dtype));
  if (Optimizer::kHasFirst) prefetch_to_l2(target.first + column * sizeof(float));
  if (Optimizer::kHasSecond) prefetch_to_l2(target.second + column * sizeof(float));
  if (Optimizer::kHasRowState && column == 0) prefetch_to_l2(target.row_state<Optimizer>());
}

// A tile is one chunk here.
template <typename Rows, int kWidth, typename Optimizer>
__global__ void __launch_bounds__(kUpdateThreads, Optimizer::kHasFirst ? 2 : 3)
    streamed_tiles_kernel(const __grid_constant__ UpdateWork p, const __grid_constant__ Rows rows) {
  constexpr int kAhead = 3;  // Lookups. Their rows are on the way to L2 while this one is stepped.
  __shared__ Visit visits[kMostStreamedTile];
  __shared__ Target targets[kMostStreamedTile];
  __shared__ RunFlags flags[kMostStreamedTile];
  enter_kernel();
  const Step h = *p.step;
  if (p.tile_is_padding()) return;
  if (const int i = threadIdx.x; i < p.plan.tile) {
    flags[i] = p.prepare<kWidth, Optimizer>(rows, int64_t{blockIdx.x} * p.plan.tile + i, rows.dtype,
                                            h, visits[i], targets[i]);
  }
  if (!__syncthreads_or(threadIdx.x < p.plan.tile && flags[threadIdx.x].trains)) return;

  for (int begin = 0, last = 0; last < p.plan.tile; ++last) {
    if (const int later = last + kAhead;
        later < p.plan.tile && flags[later].trains && flags[later].ends) {
      prefetch_row<Optimizer>(targets[later], visits[later].last_column + kWidth, rows.dtype);
    }
    if (!flags[last].ends && last + 1 < p.plan.tile) continue;
    const int width = visits[last].last_column + kWidth;
    const auto gradient = [&]<int kCount>(Floats<kWidth>(&sums)[kCount], int column) {
      constexpr int kDepth = 4 / kCount;
#pragma unroll 1
      for (int first = begin; first <= last; first += kDepth) {
        Floats<kWidth> parts[kDepth * kCount];  // Loads past the run or the row repeat its last.
        load_gradients(parts, p.grad_dtype, h, [&](int i) {
          return RowColumn{visits[min(first + i / kCount, last)].gradient,
                           min(column + i % kCount * int(blockDim.x) * kWidth, width - kWidth)};
        });
#pragma unroll
        for (int i = 0; i < kDepth * kCount; ++i) {
          const int lookup = first + i / kCount;
          if (lookup <= last) sums[i % kCount].add(parts[i], visits[lookup].scale);
        }
      }
    };
    if (!flags[begin].starts || !flags[last].ends) {
      for (int c = threadIdx.x * kWidth; c < width; c += blockDim.x * kWidth) {
        Floats<kWidth> sum[1];
        gradient(sum, c);
        sum[0].store(p.partial(blockIdx.x, !flags[begin].starts), c, DType::kFloat32);
      }
    } else if (flags[last].trains) {
      step_row<kWidth, 2, Optimizer>(p, {int(blockDim.x)}, int64_t{blockIdx.x} * p.plan.tile + last,
                                     rows.dtype, h, targets[last], width, gradient);
    }
    begin = last + 1;
  }
}

// A hot row spans hundreds of tiles. Wherever kFold aligned tiles all inherit one run, this adds
// their partial sums into that of the first.
constexpr int kFold = 16;

template <int kWidth>
__global__ void fold_partials_kernel(const __grid_constant__ UpdateWork p) {
  enter_kernel();
  const int64_t tile = int64_t{blockIdx.x + 1} * kFold;
  const int64_t row = p.sorted.row(tile * p.plan.tile - 1);
  if (p.sorted.row((tile + kFold - 1) * p.plan.tile) != row || !p.sorted.trains(row)) return;
  // Columns past this row's width hold nothing, and are never used.
  for (int c = threadIdx.x * kWidth; c < p.widest(); c += blockDim.x * kWidth) {
    Floats<kWidth> parts[kFold];
#pragma unroll
    for (int i = 0; i < kFold; ++i) parts[i].load(p.partial(tile + i, true), c, DType::kFloat32);
#pragma unroll
    for (int i = 1; i < kFold; ++i) parts[0].add(parts[i]);
    parts[0].store(p.partial(tile, true), c, DType::kFloat32);
  }
}

// A warp or a block per tile, for the run that the tile starts but does not end, if it has one.
template <typename Rows, int kWidth, typename Optimizer>
__global__ void __launch_bounds__(kUpdateThreads, 4)
    long_runs_kernel(const __grid_constant__ UpdateWork p, const __grid_constant__ Rows rows,
                     RowThreads threads, bool folded) {
  constexpr int kDepth = 8;
  enter_kernel();
  const int64_t tile = global_thread() >> (__ffs(threads.count) - 1),
                last = (tile + 1) * p.plan.tile - 1;
  const auto row_at_start_of = [&](int64_t later) { return p.sorted.row(later * p.plan.tile); };
  const int64_t row = p.sorted.row(last), row_before_tile = p.sorted.row(last - p.plan.tile);
  const int64_t next_row = row_at_start_of(tile + 1);
  if (!p.sorted.trains(row) || row == row_before_tile || row != next_row) return;
  const uint32_t bag = p.sorted.bag_of(p.sorted.tag(last));
  const Step h = *p.step;

  // The last tile that inherits the run. Most runs are short, so the stride starts at 1.
  int64_t reach = tile + 1;
  const auto advance = [&](int stride) {
    const int64_t later = reach + (1 + threadIdx.x % kWarp) * stride;
    const int heirs = __popc(__ballot_sync(~0u, row_at_start_of(later) == row));
    reach += heirs * stride;
    return heirs == kWarp;
  };
  const Feature feature = p.tables.features[p.batch.feature_of(p.batch.slice_of(bag))];
  if (!p.widths.holds(feature.width)) return;
  if (advance(1)) {
    while (advance(kWarp)) continue;
    advance(1);
  }
  // Each thread reads back only the columns that it has summed.
  const auto gradient = [&](Floats<kWidth>(&sum)[1], int column) {
    if (column < feature.width) sum[0].load(p.partial(tile, false), column, DType::kFloat32);
  };
  for (int column = threads.rank() * kWidth; column < feature.width;
       column += threads.count * kWidth) {
    Floats<kWidth> sum;
    sum.load(p.partial(tile, false), column, DType::kFloat32);
    for (int64_t next = tile + 1; next <= reach;) {
      Floats<kWidth> parts[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (next <= reach) parts[i].load(p.partial(next, true), column, DType::kFloat32);
        next += folded && next % kFold == 0 && next + kFold - 1 <= reach ? kFold : 1;
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) sum.add(parts[i]);
    }
    sum.store(p.partial(tile, false), column, DType::kFloat32);
  }
  step_row<kWidth, 1, Optimizer>(p, threads, last, rows.dtype, h,
                                 target_of<Optimizer>(rows, feature, row, rows.dtype, h),
                                 feature.width, gradient);
}

template <typename Optimizer, typename Rows>
void launch_streamed(const Gpu& gpu, const UpdateWork& p, const Rows& rows, int64_t tiles) {
  dispatch_vector<float>(p.vectorizable(rows), [&]<int kWidth>() {
    if (p.plan.slots == 0) {
      launch(gpu, streamed_tiles_kernel<Rows, kWidth, Optimizer>, tiles, p.plan.lanes, p, rows);
    }
    const int threads = power_of_two_within((p.widths.end - 1) / kWidth, kWarp, kUpdateThreads);
    const bool folds = tiles > 32 * kFold;  // Otherwise the launch costs more than it can save.
    if (folds) launch(gpu, fold_partials_kernel<kWidth>, tiles / kFold - 1, threads, p);
    // Most tiles have nothing to do, and then take as long as starting a block does.
    const int each = threads == kWarp ? 4 : 1;
    launch(gpu, long_runs_kernel<Rows, kWidth, Optimizer>, ceil_div(tiles - 1, each),
           each * threads, p, rows, RowThreads{threads}, folds);
  });
}

}  // namespace

void launch_sweep(const Gpu& gpu, const Update& update, const RowAccessor& accessor,
                  const GpuSortedLookups& sorted, const Sweep& sweep) {
  const UpdateWork p{
      update, sorted, sweep.widths, sweep.plan, static_cast<float*>(sorted.spare), sorted.step};
  if (p.plan.slots > 0) launch_held_tiles(gpu, p, accessor, sweep.tiles);
  dispatch_rows(accessor, [&](const auto& rows) {
    dispatch_optimizer(p.optimizer, [&]<typename Optimizer>() {
      launch_streamed<Optimizer>(gpu, p, rows, sweep.tiles);
    });
  });
}

}  // namespace oprack
