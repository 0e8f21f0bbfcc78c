#include "sums/scan.h"

#include <cuda_pipeline.h>

#include "oprack/vector.cuh"
#include "sparse/tile_sums.cuh"
#include "sums/scan_plan.h"

namespace oprack {
namespace {

// A warp moves `kCount` elements between global and shared memory, of which `valid` exist in the
// row. Whole aligned spans go as vectors; the last of a row, or a misaligned one, by elements.
template <int kCount, typename T>
__device__ __forceinline__ void stage_in(T* staged, const T* from, int valid) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  const int lane = threadIdx.x % kWarp;
  if (valid == kCount && aligned_to(kVectorBytes, from)) {
#pragma unroll
    for (int run = 0; run < kCount; run += kWarp * kWidth) {
      const int i = run + lane * kWidth;
      __pipeline_memcpy_async(staged + i, from + i, kVectorBytes);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
  } else {
#pragma unroll 8
    for (int run = 0; run < kCount; run += kWarp) {
      staged[run + lane] = run + lane < valid ? from[run + lane] : T{};
    }
  }
  __syncwarp();
}

template <int kCount, typename T>
__device__ __forceinline__ void stage_out(T* to, const T* staged, int valid) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  const int lane = threadIdx.x % kWarp;
  __syncwarp();
  if (valid == kCount && aligned_to(kVectorBytes, to)) {
#pragma unroll 4
    for (int run = 0; run < kCount; run += kWarp * kWidth) {
      const int i = run + lane * kWidth;
      Vector<T, kWidth>::load(staged + i).store(to + i);
    }
  } else {
    for (int i = lane; i < valid; i += kWarp) to[i] = staged[i];
  }
}

// A block scans one tile, in place in shared memory. A thread owns `kVectors` adjacent vectors.
template <typename T, int kVectors>
__global__ void __launch_bounds__(kBlockThreads, 5)
    scan_kernel(Scan scan, unsigned tiles_per_row, TileStates look_back) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  constexpr int kPerThread = kVectors * kWidth, kPerWarp = kPerThread * kWarp;
  using Sum = SumOf<T>;
  using Values = Vector<T, kWidth>;
  __shared__ Sum warp_sums[kBlockWarps];
  __shared__ uint4 storage[kBlockThreads * kVectors];

  if (!look_back.after_zero) enter_kernel();
  const int64_t row = blockIdx.x / tiles_per_row;
  const int64_t tile = blockIdx.x % tiles_per_row;
  const int warp = threadIdx.x / kWarp;
  const int64_t first = tile * kBlockThreads * kPerThread + warp * kPerWarp;
  T* staged = reinterpret_cast<T*>(storage) + warp * kPerWarp;
  stage_in<kPerWarp>(staged, scan.input.row<T>(row) + first,
                     clamp(scan.input.width - first, 0, kPerWarp));

  const int mine = threadIdx.x % kWarp * kPerThread;
  Sum total = 0;
#pragma unroll 4
  for (int at = 0; at < kPerThread; at += kWidth) {
    const Values values = Values::load(staged + mine + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) total += upconvert(values[i]);
  }
  auto [running, tile_total] = scan_block(total, warp_sums);
  if (look_back.after_zero) enter_kernel();
  if (tiles_per_row > 1) {
    TileState* totals = look_back.states + row * tile_states_for(tiles_per_row);
    running += sum_before_tile(totals, look_back.tag, tiles_per_row, tile, tile_total);
  }

  const int outputs = clamp(scan.output_width - first, 0, kPerWarp);
  int first_misfit = outputs;
#pragma unroll 2
  for (int at = 0; at < kPerThread; at += kWidth) {
    Values values = Values::load(staged + mine + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Sum next = running + upconvert<T>(values[i]);
      bool fits;
      values[i] = narrow<T>(scan.inclusive ? next : running, fits);
      if (!fits) first_misfit = min(first_misfit, mine + at + i);
      running = next;
    }
    values.store(staged + mine + at);
  }
  const int64_t flat_first = row * scan.output_width + first;
  stage_out<kPerWarp>(static_cast<T*>(scan.output) + flat_first, staged, outputs);
  if (first_misfit < outputs) scan.overflow.report(flat_first + first_misfit);
}

constexpr int kShortLoads = 4;  // In flight for each lane.

template <typename T>
__global__ void __launch_bounds__(kBlockThreads) short_rows_kernel(Scan scan, int lanes) {
  using Sum = SumOf<T>;
  enter_kernel();
  const int64_t row = global_thread() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1), outputs = scan.output_width;
  const bool active = row < scan.input.rows;
  const int inputs = active ? scan.input.width : 0;
  const T* input = scan.input.row<T>(row) - !scan.inclusive;
  Sum carry = 0;
  for (int first = 0; first < outputs; first += kShortLoads * lanes) {
    T values[kShortLoads];
#pragma unroll
    for (int k = 0; k < kShortLoads; ++k) {
      const int i = first + k * lanes + lane;
      values[k] = in_range(i - !scan.inclusive, inputs) ? input[i] : T{};
    }
#pragma unroll
    for (int k = 0; k < kShortLoads; ++k) {
      const Sum sum = carry + scan_lanes(upconvert(values[k]), lanes);
      carry = from_last_lane(sum, lanes);
      const int i = first + k * lanes + lane;
      if (!active || i >= outputs) continue;
      bool fits;
      static_cast<T*>(scan.output)[row * outputs + i] = narrow<T>(sum, fits);
      if (!fits) scan.overflow.report(row * outputs + i);
    }
  }
}

}  // namespace

void launch_scan(const Gpu& gpu, const Scan& scan) {
  dispatch_number(scan.dtype, [&]<typename T>() {
    const int64_t rows = scan.input.rows;
    if (rows > 1 && scan.output_width <= kShortRow) {
      const int lanes = plan_lanes(scan.output_width, kShortLoads);
      return launch(gpu, short_rows_kernel<T>, ceil_div(rows * lanes, kBlockThreads), kBlockThreads,
                    scan, lanes);
    }
    const ScanPlan plan =
        plan_scan(rows, ceil_div(scan.output_width * sizeof(T), kVectorBytes), gpu.sm_count);
    const int64_t tiles = plan.tiles_per_row;
    const TileStates look_back = take_tile_states(gpu, rows * tile_states_for(tiles));
    dispatch_int<1, 5, 11>(plan.vectors_per_thread, [&]<int kVectors>() {
      launch(gpu, scan_kernel<T, kVectors>, rows * tiles, kBlockThreads, scan, tiles, look_back);
    });
  });
}

}  // namespace oprack
