// The update's kernels that stream a row through a whole block, which works for any width: the
// tiles of wide rows, and the runs that span several tiles.
#include "backward/update_work.cuh"

namespace oprack {
namespace {

// Each pass over the row reads it again, and asks `gradient(column)` again.
template <int kWidth, typename Optimizer, typename Gradient>
struct StreamedRow {
  const DType& dtype;
  const Step& h;
  const Target target;
  const int width;
  const Gradient& gradient;

  template <typename Body>
  __device__ __forceinline__ void each(const Body& body) const {
    for (int column = threadIdx.x * kWidth; column < width; column += blockDim.x * kWidth) {
      Columns<kWidth, Optimizer> columns;
      columns.load(target, column, dtype);
      const Floats<kWidth> sum = gradient(column);
      columns.weights.unpack(dtype);
      body(column, columns, sum);
    }
  }

  template <typename Term>
  __device__ __forceinline__ float sum(const Term& term) const {
    __shared__ float warp_sums[kUpdateThreads / kWarp];
    float total = 0;
    each([&](int, const auto& columns, const auto& sum) { total += columns.sum(sum, term); });
    total = sum_groups(total, kWarp);
    __syncthreads();
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = total;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) total += warp_sums[warp];
    return total;
  }
  template <typename Term>
  __device__ __forceinline__ float mean(const Term& term) const {
    return sum(term) * target.inverse_width;
  }
  template <typename Change>
  __device__ __forceinline__ void update(const Change& change) const {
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

// Whether the row of a sorted lookup is left as it was. `total` is of this thread's columns.
__device__ __forceinline__ bool skips_row(const UpdateWork& p, const Step& h, int64_t lookup,
                                          float total) {
  if (!__syncthreads_or(h.skips_non_finite && !isfinite(total))) return false;
  if (threadIdx.x == 0) p.report_not_finite(p.sorted, lookup);
  return true;
}

template <int kWidth, typename Optimizer, typename Gradient>
__device__ __forceinline__ void step_row(const DType& dtype, const Step& h, const Target& target,
                                         int width, const Gradient& gradient) {
  StreamedRow<kWidth, Optimizer, Gradient> row{dtype, h, target, width, gradient};
  // A policy with row state sums over the block first, so all have read it before it changes.
  float* state = target.row_state<Optimizer>();
  const float stepped = Optimizer::step(h, row, Optimizer::kHasRowState ? *state : 0);
  if (Optimizer::kHasRowState && threadIdx.x == 0) *state = stepped;
}

// A tile is one chunk here.
template <typename Rows, int kWidth, typename Optimizer>
__global__ void __launch_bounds__(kUpdateThreads, 4)
    streamed_tiles_kernel(const __grid_constant__ UpdateWork p, const __grid_constant__ Rows rows) {
  constexpr int kDepth = 4;
  __shared__ Visit visits[kMostStreamedTile];
  __shared__ Target targets[kMostStreamedTile];
  __shared__ RunFlags flags[kMostStreamedTile];
  enter_kernel();
  const Step h = *p.step;
  if (const int i = threadIdx.x; i < p.plan.tile) {
    flags[i] = p.prepare<kWidth, Optimizer>(rows, int64_t{blockIdx.x} * p.plan.tile + i, rows.dtype,
                                            h, visits[i], targets[i]);
  }
  if (!__syncthreads_or(threadIdx.x < p.plan.tile && flags[threadIdx.x].trains)) return;

  for (int begin = 0, last = 0; last < p.plan.tile; ++last) {
    if (!flags[last].ends && last + 1 < p.plan.tile) continue;
    const auto gradient = [&](int column) {
      Floats<kWidth> sum;
#pragma unroll 1
      for (int first = begin; first <= last; first += kDepth) {
        Floats<kWidth> parts[kDepth];  // Loads past the run repeat its last.
        load_gradients(parts, p.grad_dtype, h, [&](int i) {
          return RowColumn{visits[min(first + i, last)].gradient, column};
        });
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          if (first + i <= last) sum.add(parts[i], visits[first + i].scale);
        }
      }
      return sum;
    };
    const int width = visits[last].last_column + kWidth;
    if (!flags[begin].starts || !flags[last].ends) {
      for (int c = threadIdx.x * kWidth; c < width; c += blockDim.x * kWidth) {
        gradient(c).store(p.partial(blockIdx.x, !flags[begin].starts), c, DType::kFloat32);
      }
    } else if (flags[last].trains) {
      float total = 0;
      for (int c = threadIdx.x * kWidth; h.skips_non_finite && c < width;
           c += blockDim.x * kWidth) {
        total += checked_sum<Optimizer>(gradient(c));
      }
      if (!skips_row(p, h, int64_t{blockIdx.x} * p.plan.tile + last, total)) {
        step_row<kWidth, Optimizer>(rows.dtype, h, targets[last], width, gradient);
      }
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

// A block per tile, for the run that the tile starts but does not end, if it has one.
template <typename Rows, int kWidth, typename Optimizer>
__global__ void __launch_bounds__(kUpdateThreads, 4)
    long_runs_kernel(const __grid_constant__ UpdateWork p, const __grid_constant__ Rows rows,
                     bool folded) {
  constexpr int kDepth = 8;
  enter_kernel();
  const int64_t tile = blockIdx.x, last = (tile + 1) * p.plan.tile - 1;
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
  const auto gradient = [&](int column) {
    Floats<kWidth> sum;
    sum.load(p.partial(tile, false), column, DType::kFloat32);
    return sum;
  };
  float total = 0;
  for (int column = threadIdx.x * kWidth; column < feature.width; column += blockDim.x * kWidth) {
    Floats<kWidth> sum = gradient(column);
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
    total += checked_sum<Optimizer>(sum);
  }
  if (skips_row(p, h, last, total)) return;
  step_row<kWidth, Optimizer>(rows.dtype, h,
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
    launch(gpu, long_runs_kernel<Rows, kWidth, Optimizer>, tiles - 1, threads, p, rows, folds);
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
