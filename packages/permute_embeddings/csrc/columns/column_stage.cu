// The column copy for features of a few bytes, which device memory would serve in part-used
// sectors. A block loads whole source rows into shared memory, and reorders them from there. A
// first launch turns the plan into a map, while the first blocks of the second already load.
#include <cuda_pipeline.h>

#include "columns/column_copy.h"
#include "columns/column_copy_plan.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256, kMapThreads = 1024;
constexpr int kMostUnits = kStageBytes / 2;  // Elements have at least two bytes.
constexpr uint16_t kZero = UINT16_MAX;

// All sizes are in bytes.
struct Stage {
  Block blocks[kInlineBlocks];
  int start[kInlineBlocks];  // Within a staged row of all sources, or a row of all destinations.
  int source_row, destination_row;
  int rows_per_block;
};

// For each unit of a row of all destinations, its byte in a staged row, or kZero.
struct RowMap {
  int shift;  // A unit is 2^shift bytes.
  uint16_t source[kMostUnits];
};

// Block 0 makes the map, and block 1 checks the plan.
__global__ void __launch_bounds__(kMapThreads, 1)
    map_kernel(const __grid_constant__ ColumnCopy copy, const __grid_constant__ Stage stage,
               RowMap* map) {
  constexpr uint32_t kFree = UINT32_MAX;
  __shared__ uint32_t claims[kMostUnits];  // A segment's number, above its byte in a staged row.
  __shared__ unsigned offset_bits;
  for (int unit = threadIdx.x; unit < kMostUnits; unit += kMapThreads) claims[unit] = kFree;
  if (threadIdx.x == 0) offset_bits = kVectorBytes;
  __syncthreads();
  enter_kernel();
  if (blockIdx.x == 1) return copy.audit(stage.blocks, threadIdx.x, kMapThreads);

  // Calls `body(number, source byte, destination byte, bytes)` for this thread's sound segments.
  const auto for_segments = [&](const auto& body) {
    for (int i = threadIdx.x; i < copy.segments; i += kMapThreads) {
      const Segment s = copy.segment(i);
      if (!copy.fits(s, stage.blocks) || s.width == 0) continue;
      body(i, stage.start[s.source] + static_cast<int>(s.source_column) * copy.element_bytes,
           stage.start[copy.sources + s.destination] +
               static_cast<int>(s.destination_column) * copy.element_bytes,
           static_cast<int>(s.width) * copy.element_bytes);
    }
  };
  unsigned bits = stage.destination_row;
  if (threadIdx.x < copy.destinations) bits |= stage.start[copy.sources + threadIdx.x];
  for_segments([&](int, int from, int to, int bytes) { bits |= from | to | bytes; });
  bits = __reduce_or_sync(~0u, bits);
  if (threadIdx.x % kWarp == 0) atomicOr(&offset_bits, bits);
  __syncthreads();
  const int shift = __ffs(offset_bits) - 1;
  for_segments([&](int number, int from, int to, int bytes) {
    for (int byte = 0; byte < bytes; byte += 1 << shift) {
      uint32_t* claim = &claims[(to + byte) >> shift];
      const uint32_t earlier = atomicCAS(claim, kFree, number << 16 | (from + byte));
      if (earlier == kFree) continue;
      atomicOr(claim, kZero);
      copy.overlap.report(min(number, earlier >> 16), max(number, earlier >> 16));
    }
  });
  __syncthreads();
  for (int unit = threadIdx.x; unit < stage.destination_row >> shift; unit += kMapThreads) {
    map->source[unit] = static_cast<uint16_t>(claims[unit]);
  }
  if (threadIdx.x == 0) map->shift = shift;
}

template <int kBytes>
__device__ __forceinline__ void load_row(char* staged, const char* from, int bytes) {
  for (int at = threadIdx.x * kBytes; at < bytes; at += kThreads * kBytes) {
    __pipeline_memcpy_async(staged + at, from + at, kBytes);
  }
}

template <int kBytes>
__device__ __forceinline__ void store_rows(char* out, int row_bytes, int rows, const char* staged,
                                           int staged_row, const uint16_t* sources) {
  using Unit = Bits<kBytes>;
  constexpr int kLookups = 4;  // In flight together.
  const int units = row_bytes / kBytes;
  for (int first = threadIdx.x; first < units; first += kLookups * kThreads) {
    uint16_t source[kLookups];
#pragma unroll
    for (int k = 0; k < kLookups; ++k) source[k] = sources[min(first + k * kThreads, units - 1)];
    for (int r = 0; r < rows; ++r) {
#pragma unroll
      for (int k = 0; k < kLookups; ++k) {
        Unit value{};
        if (source[k] != kZero)
          value = *reinterpret_cast<const Unit*>(staged + r * staged_row + source[k]);
        const int unit = first + k * kThreads;
        if (unit < units) __stcs(reinterpret_cast<Unit*>(out) + r * units + unit, value);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, 6)
    stage_kernel(const __grid_constant__ Stage stage, int sources, int destinations,
                 int element_bytes, int64_t all_rows, const RowMap* map) {
  __shared__ uint4 storage[kStageBytes / kVectorBytes];
  char* staged = reinterpret_cast<char*>(storage);
  const int64_t first_row = int64_t{blockIdx.x} * stage.rows_per_block;
  const int rows = clamp(all_rows - first_row, 0, stage.rows_per_block);
  // The predecessor is `map_kernel`, which has waited for the sources.
  for (int s = 0; s < sources; ++s) {
    const Block& source = stage.blocks[s];
    const int bytes = source.width * element_bytes;
    for (int r = 0; r < rows; ++r) {
      const char* from = source.data + (first_row + r) * source.stride * element_bytes;
      char* to = staged + r * stage.source_row + stage.start[s];
      if (aligned_to(16, from, bytes)) {
        load_row<16>(to, from, bytes);
      } else {
        aligned_to(8, from, bytes) ? load_row<8>(to, from, bytes) : load_row<4>(to, from, bytes);
      }
    }
  }
  __pipeline_commit();
  enter_kernel();
  const int shift = map->shift;
  __pipeline_wait_prior(0);
  __syncthreads();

  for (int d = sources; d < sources + destinations; ++d) {
    const int bytes = stage.blocks[d].width * element_bytes;
    const auto store = [&]<int kBytes>() {
      store_rows<kBytes>(stage.blocks[d].data + first_row * bytes, bytes, rows, staged,
                         stage.source_row, map->source + stage.start[d] / kBytes);
    };
    if (shift >= 3) {
      shift == 4 ? store.operator()<16>() : store.operator()<8>();
    } else {
      shift == 2 ? store.operator()<4>() : store.operator()<2>();
    }
  }
}

}  // namespace

bool try_staged_column_copy(const Gpu& gpu, const ColumnCopy& copy,
                            const std::vector<Block>& blocks) {
  if (copy.reverse || copy.element_bytes < 2 || blocks.size() > kInlineBlocks) return false;
  Stage stage{};
  int64_t source_row = 0, destination_row = 0;
  for (int i = 0; const Block& block : blocks) {
    const int64_t bytes = block.width * copy.element_bytes;
    const bool source = i < copy.sources;
    if (source && !aligned_to(4, block.data, bytes, block.stride * copy.element_bytes))
      return false;
    stage.blocks[i] = block;
    stage.start[i++] = source ? source_row : destination_row;
    source ? source_row += round_up(bytes, kVectorBytes) : destination_row += bytes;
  }
  stage.rows_per_block =
      plan_staged_rows(copy.rows, copy.segments, source_row, destination_row, blocks.size());
  if (stage.rows_per_block == 0) return false;
  stage.source_row = source_row;
  stage.destination_row = destination_row;
  RowMap* map = gpu.allocate<RowMap>(1);
  launch(gpu, map_kernel, 2, kMapThreads, copy, stage, map);
  launch(gpu, stage_kernel, ceil_div(copy.rows, stage.rows_per_block), kThreads, stage,
         copy.sources, copy.destinations, copy.element_bytes, copy.rows, map);
  return true;
}

}  // namespace oprack
