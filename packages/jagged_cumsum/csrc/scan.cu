// A single-pass scan whose order of additions is fixed. CUB's decoupled look-back stops at
// whichever prefix happens to be ready, so its float results vary between runs; it also cannot
// see overflow. Here each tile publishes its total, and adds up those of all earlier tiles of its
// group, one per thread, plus one carry into the group.
#include "scan.h"

#include <cuda_pipeline.h>

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kWarps = kScanThreads / kWarp;
constexpr int kGroupTiles = kScanThreads;

// A sum and its ready flag, zeroed before the launch and then moved in one 16-byte access.
struct alignas(16) Mailbox {
  uint64_t low;
  uint64_t high;  // The flag is bit 0.

  template <typename Sum>
  __device__ void post(Sum sum) {
    uint64_t words[2] = {};
    std::memcpy(words, &sum, sizeof(Sum));
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(this), "l"(words[0]),
                 "l"(words[1] << 1 | 1)
                 : "memory");
  }

  // Blocks start in order, so the sender is running or done.
  template <typename Sum>
  __device__ Sum await() const {
    int64_t words[2];
    do {
      asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(words[0]), "=l"(words[1])
                   : "l"(this)
                   : "memory");
    } while ((words[1] & 1) == 0);
    words[1] >>= 1;
    Sum sum;
    std::memcpy(&sum, words, sizeof(Sum));
    return sum;
  }
};

template <typename Sum>
__device__ __forceinline__ Sum shuffle_up(Sum value, int lanes) {
  if constexpr (sizeof(Sum) == 16) {
    const uint64_t low = __shfl_up_sync(~0u, static_cast<uint64_t>(value), lanes);
    return Sum{__shfl_up_sync(~0u, static_cast<int64_t>(value >> 64), lanes)} << 64 | low;
  } else {
    return __shfl_up_sync(~0u, value, lanes);
  }
}

template <typename Sum>
struct BlockSums {
  Sum before_thread, total;
};

// Not cub::BlockScan, which passes 128-bit sums through local memory at every shuffle.
template <typename Sum>
__device__ __forceinline__ BlockSums<Sum> scan_block(Sum value, Sum (&warp_sums)[kWarps]) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const Sum earlier = shuffle_up(value, step);
    if (lane >= step) value += earlier;
  }
  if (lane == kWarp - 1) warp_sums[warp] = value;
  value = shuffle_up(value, 1);
  __syncthreads();
  BlockSums<Sum> sums{lane > 0 ? value : 0, 0};
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    if (w == warp) sums.before_thread += sums.total;
    sums.total += warp_sums[w];
  }
  return sums;
}

// The sum of all tiles before `tile` in a row, for every thread of the block.
template <typename Sum>
__device__ Sum sum_before_tile(Mailbox* totals, Mailbox* carries, int64_t tile, Sum tile_total) {
  __shared__ Sum warp_sums[kWarps];
  const int64_t group = tile / kGroupTiles;
  const int place = tile % kGroupTiles;
  if (threadIdx.x == 0) totals[tile].post(tile_total);
  Sum part = 0;
  if (threadIdx.x < place + (group > 0)) {
    part = (threadIdx.x < place ? totals[tile - place + threadIdx.x] : carries[group - 1])
               .template await<Sum>();
  }
  const Sum before = scan_block(part, warp_sums).total;
  if (threadIdx.x == 0 && place == kGroupTiles - 1) carries[group].post(before + tile_total);
  return before;
}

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
__global__ void __launch_bounds__(kScanThreads, 5)
    scan_kernel(Scan scan, unsigned tiles_per_row, Mailbox* mailboxes) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  constexpr int kPerThread = kVectors * kWidth, kPerWarp = kPerThread * kWarp;
  using Sum = SumOf<T>;
  using Values = Vector<T, kWidth>;
  __shared__ Sum warp_sums[kWarps];
  __shared__ uint4 storage[kScanThreads * kVectors];

  // With several tiles the predecessor is `zero`, so the input may be read before entering.
  if (tiles_per_row == 1) enter_kernel();
  const int64_t row = blockIdx.x / tiles_per_row;
  const int64_t tile = blockIdx.x % tiles_per_row;
  const int warp = threadIdx.x / kWarp;
  const int64_t first = tile * kScanThreads * kPerThread + warp * kPerWarp;
  T* staged = reinterpret_cast<T*>(storage) + warp * kPerWarp;
  stage_in<kPerWarp>(staged, scan.input.row<T>(row) + first,
                     clamp(scan.input.width - first, 0, kPerWarp));

  const int mine = threadIdx.x % kWarp * kPerThread;
  Sum total = 0;
#pragma unroll 4
  for (int at = 0; at < kPerThread; at += kWidth) {
    const Values values = Values::load(staged + mine + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) total += widen(values[i]);
  }
  auto [running, tile_total] = scan_block(total, warp_sums);
  if (tiles_per_row > 1) {
    enter_kernel();
    Mailbox* totals = mailboxes + row * (tiles_per_row + tiles_per_row / kGroupTiles);
    running += sum_before_tile(totals, totals + tiles_per_row, tile, tile_total);
  }

  const int outputs = clamp(scan.output_width - first, 0, kPerWarp);
  int first_misfit = outputs;
#pragma unroll 2
  for (int at = 0; at < kPerThread; at += kWidth) {
    Values values = Values::load(staged + mine + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Sum next = running + widen<T>(values[i]);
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

}  // namespace

void launch_scan(const Gpu& gpu, const Scan& scan) {
  dispatch_number(scan.dtype, [&]<typename T>() {
    const int64_t rows = scan.input.rows;
    const ScanPlan plan =
        plan_scan(rows, ceil_div(scan.output_width * sizeof(T), kVectorBytes), gpu.sm_count);
    const int64_t tiles = plan.tiles_per_row;
    Mailbox* mailboxes = nullptr;
    if (tiles > 1) {
      const int64_t count = rows * (tiles + tiles / kGroupTiles);
      mailboxes = gpu.allocate<Mailbox>(count);
      zero(gpu, mailboxes, count * sizeof(Mailbox));
    }
    dispatch_int<1, 5, 11>(plan.vectors_per_thread, [&]<int kVectors>() {
      launch(gpu, scan_kernel<T, kVectors>, rows * tiles, kScanThreads, scan, tiles, mailboxes);
    });
  });
}

}  // namespace oprack
