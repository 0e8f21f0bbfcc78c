// Work is dealt out by destination bytes, so narrow features cost no more than wide ones. The plan
// lives on the GPU: each block reads it, finds the widest access that its own segments allow, and
// maps each such unit of its tile to a segment.
#include "columns/column_copy.h"

#include "columns/column_copy_plan.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;

struct BlockTable {
  Block inline_blocks[kInlineBlocks];
  const Block* uploaded;  // Used instead when there are more blocks than that.
};

// A wrong plan is an error even where there is nothing to copy.
struct Audit {
  ColumnCopy copy;
  const Block* blocks;

  __device__ void operator()(int64_t worker) const { copy.audit(blocks, worker, kThreads); }
};

// The segments that cover one unit. `first` and `last` hold only if `count` is not zero.
struct Cover {
  int first, last, count;
};

struct Tile {
  const Block* blocks;
  int destination;
  int64_t begin, end;  // Bytes within a row.
  int64_t first_row;
  int rows;
};

// Where a segment meets a tile, in bytes: the range within the tile, and where its source starts.
struct Span {
  int begin, end;
  const char* source;
  int64_t stride;
};

__device__ __forceinline__ Span span_of(const ColumnCopy& copy, const Tile& tile, int index) {
  const Segment s = copy.segment(index);
  // Most segments miss the tile, so that is tested first. It may wrap for one that does not fit.
  const int64_t start = static_cast<uint64_t>(s.destination_column) * copy.element_bytes;
  const int64_t begin = max(start, tile.begin);
  const int64_t end = min(
      static_cast<int64_t>(start + static_cast<uint64_t>(s.width) * copy.element_bytes), tile.end);
  if (s.destination != tile.destination || begin >= end || !copy.fits(s, tile.blocks)) return {};
  const Block& source = tile.blocks[s.source];
  return {static_cast<int>(begin - tile.begin), static_cast<int>(end - tile.begin),
          source.data + s.source_column * copy.element_bytes + (begin - start),
          source.stride * copy.element_bytes};
}

// Calls `body(byte, first row, rows, where that unit goes, its row stride)` for this thread's
// share.
template <int kBytes, int kRows, typename Body>
__device__ __forceinline__ void for_units(const ColumnCopy& copy, const Tile& tile,
                                          const Body& body) {
  const Block& destination = tile.blocks[copy.sources + tile.destination];
  const int64_t stride = destination.stride * copy.element_bytes;
  char* const out = destination.data + tile.begin;
  const int units = static_cast<int>(tile.end - tile.begin) / kBytes;
  const int jobs = units * ((tile.rows + kRows - 1) / kRows);
  for (int job = threadIdx.x; job < jobs; job += kThreads) {
    const int byte = job % units * kBytes, skipped = job / units * kRows;
    const int64_t row = tile.first_row + skipped;
    body(byte, row, min(kRows, tile.rows - skipped), out + row * stride + byte, stride);
  }
}

// The rare units that several segments cover: the gradients of repeated keys.
template <typename T, int kBytes>
__device__ __forceinline__ void add_covers(const ColumnCopy& copy, const Tile& tile,
                                           const Cover* covers) {
  constexpr int kWidth = kBytes / sizeof(T), kRows = 2;
  using Values = Vector<T, kWidth>;
  for_units<kBytes, kRows>(
      copy, tile, [&](int byte, int64_t row, int rows, char* out, int64_t stride) {
        const Cover cover = covers[byte / kBytes];
        if (cover.count < 2) return;
        Accumulator<T> sums[kRows][kWidth] = {};
        for (int index = cover.first, left = cover.count; left > 0;) {
          const Span span = span_of(copy, tile, index);
          if (span.begin <= byte && byte < span.end) {
            --left;
#pragma unroll
            for (int r = 0; r < kRows; ++r) {
              const char* from =
                  span.source + (row + min(r, rows - 1)) * span.stride + byte - span.begin;
              const Values values = Values::load(reinterpret_cast<const T*>(from));
#pragma unroll
              for (int i = 0; i < kWidth; ++i) sums[r][i] += static_cast<Accumulator<T>>(values[i]);
            }
          }
          index = left == 1 ? cover.last : index + 1;
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          Values result;
#pragma unroll
          for (int i = 0; i < kWidth; ++i) result[i] = sums[r][i];
          if (r < rows) result.store(reinterpret_cast<T*>(out + r * stride));
        }
      });
}

// `Summand` is the float type in which overlaps add up, or void where they are an error.
template <typename Summand, int kBytes>
__device__ __forceinline__ void fill_tile(const ColumnCopy& copy, const Tile& tile,
                                          const Cover* covers, bool overlaps) {
  using Unit = Bits<kBytes>;
  constexpr int kRows = kBytes == kVectorBytes ? 4 : 8;  // Whose loads are in flight together.
  Span span{};
  int span_index = -1;
  for_units<kBytes, kRows>(
      copy, tile, [&](int byte, int64_t row, int rows, char* out, int64_t stride) {
        const Cover cover = covers[byte / kBytes];
        Unit values[kRows] = {};
        if (cover.count == 1) {
          if (cover.first != span_index) span = span_of(copy, tile, span_index = cover.first);
          const char* from = span.source + row * span.stride + (byte - span.begin);
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            if (r < rows) values[r] = __ldca(reinterpret_cast<const Unit*>(from + r * span.stride));
          }
        } else if (cover.count > 1) {
          if (!std::is_void_v<Summand>) return;
          copy.overlap.report(cover.first, cover.last);
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (r < rows) __stcs(reinterpret_cast<Unit*>(out + r * stride), values[r]);
        }
      });
  if constexpr (!std::is_void_v<Summand>) {
    if constexpr (kBytes >= sizeof(Summand)) {
      if (overlaps) add_covers<Summand, kBytes>(copy, tile, covers);
    }
  }
}

// Asks L2 for whole source rows, in order, while the plan is read. Device memory serves that better
// than the scattered loads that follow. All blocks of these rows share the job. L2 is
// coherent, so this may run before `enter_kernel`.
__device__ __forceinline__ void prefetch(const Block& source, int element_bytes, int64_t first_row,
                                         int rows, unsigned worker, unsigned workers) {
  constexpr int kLine = 128;
  const unsigned lines = ceil_div(source.width * element_bytes, kLine);
  for (unsigned i = worker; i < lines * rows; i += workers) {
    const char* row = source.data + (first_row + i / lines) * source.stride * element_bytes;
    prefetch_to_l2(row + i % lines * kLine);
  }
}

// Blocks of the same rows run together, so that sectors shared by two features are read once.
template <typename Summand>
__global__ void __launch_bounds__(kThreads, 4)
    column_copy_kernel(const __grid_constant__ ColumnCopy copy,
                       const __grid_constant__ BlockTable table, unsigned column_tiles,
                       int rows_per_block, int prefetched_rows) {
  __shared__ Cover covers[kTileBytes];
  __shared__ unsigned offset_bits;
  __shared__ Block staged[kInlineBlocks];
  if (threadIdx.x < kInlineBlocks) staged[threadIdx.x] = table.inline_blocks[threadIdx.x];
  if (threadIdx.x == 0) offset_bits = kVectorBytes;
  __syncthreads();
  const unsigned column_tile = blockIdx.x % column_tiles;
  const int64_t first_row = int64_t{blockIdx.x / column_tiles} * rows_per_block;
  const int rows = clamp(copy.rows - first_row, 0, rows_per_block);
  for (int s = 0; prefetched_rows > 0 && s < copy.sources; ++s) {
    prefetch(staged[s], copy.element_bytes, first_row, min(rows, prefetched_rows),
             column_tile * kThreads + threadIdx.x, column_tiles * kThreads);
  }
  enter_kernel();
  const Block* blocks = table.uploaded ? table.uploaded : staged;
  if (blockIdx.x == 0) copy.audit(blocks, threadIdx.x, kThreads);

  int low = 0;  // The last destination that starts at or before this tile.
  for (int high = copy.destinations; high - low > 1;) {
    const int middle = (low + high) / 2;
    (blocks[copy.sources + middle].first_tile <= column_tile ? low : high) = middle;
  }
  const Block& destination = blocks[copy.sources + low];
  const int64_t row_bytes = destination.width * copy.element_bytes;
  const int64_t begin = (column_tile - destination.first_tile) * kTileBytes;
  const Tile tile{blocks, low, begin, min(begin + kTileBytes, row_bytes), first_row, rows};

  unsigned bits = row_bytes;  // Destinations are fresh, so their base is aligned.
  unsigned hits = 0;          // Bit i is for this thread's turns i, i + 32 and so on.
  for (int index = threadIdx.x; index < copy.segments; index += kThreads) {
    const Span span = span_of(copy, tile, index);
    hits |= unsigned{span.end > 0} << index / kThreads % 32;
    bits |= span.begin | span.end | span.stride | reinterpret_cast<uintptr_t>(span.source);
  }
  bits = __reduce_or_sync(~0u, bits);
  if (threadIdx.x % kWarp == 0) atomicOr(&offset_bits, bits);
  __syncthreads();
  const int shift = __ffs(offset_bits) - 1;
  for (int unit = threadIdx.x; unit < kTileBytes >> shift; unit += kThreads) {
    covers[unit] = {INT32_MAX, 0, 0};
  }
  __syncthreads();
  bool overlaps = false;
  for (int index = threadIdx.x; index < copy.segments; index += kThreads) {
    if ((hits >> index / kThreads % 32 & 1) == 0) continue;
    const Span span = span_of(copy, tile, index);
    for (int unit = span.begin >> shift; unit < span.end >> shift; ++unit) {
      atomicMin(&covers[unit].first, index);
      atomicMax(&covers[unit].last, index);
      overlaps |= atomicAdd(&covers[unit].count, 1) > 0;
    }
  }
  overlaps = __syncthreads_or(overlaps);

  switch (shift) {
    case 4:
      return fill_tile<Summand, 16>(copy, tile, covers, overlaps);
    case 3:
      return fill_tile<Summand, 8>(copy, tile, covers, overlaps);
    case 2:
      return fill_tile<Summand, 4>(copy, tile, covers, overlaps);
    case 1:
      return fill_tile<Summand, 2>(copy, tile, covers, overlaps);
    default:
      return fill_tile<Summand, 1>(copy, tile, covers, overlaps);
  }
}

}  // namespace

void launch_column_copy(const Gpu& gpu, const ColumnCopy& copy, std::vector<Block> blocks) {
  if (try_staged_column_copy(gpu, copy, blocks)) return;
  int64_t column_tiles = 0, row_bytes = 0;
  for (size_t i = copy.sources; i < blocks.size(); ++i) {
    blocks[i].first_tile = column_tiles;
    column_tiles += ceil_div(blocks[i].width * copy.element_bytes, kTileBytes);
    row_bytes += blocks[i].width * copy.element_bytes;
  }
  const bool empty = column_tiles == 0 || copy.rows == 0;

  BlockTable table{};
  if (blocks.size() <= kInlineBlocks && !empty) {
    std::ranges::copy(blocks, table.inline_blocks);
  } else {
    Block* uploaded = gpu.allocate<Block>(blocks.size());
    upload(gpu, uploaded, blocks.data(), blocks.size() * sizeof(Block));
    table.uploaded = uploaded;
  }
  if (empty) return launch_each(gpu, kThreads, Audit{copy, table.uploaded});
  int64_t source_bytes = 0;
  for (int i = 0; i < copy.sources; ++i) source_bytes += blocks[i].width * copy.element_bytes;
  auto kernel = column_copy_kernel<void>;
  if (copy.reverse) {
    dispatch_float_or_double(copy.dtype, [&]<typename T>() { kernel = column_copy_kernel<T>; });
  }
  // A plan is in the order of the outputs. Read in reverse, a tile's segments lie all over it, and
  // take about twice the work to find.
  const int rows_per_block = plan_rows_per_block(copy.rows, column_tiles, row_bytes, gpu.sm_count,
                                                 copy.segments * (1 + copy.reverse));
  const int prefetched_rows =
      table.uploaded ? 0 : plan_prefetched_rows(column_tiles, source_bytes, row_bytes);
  launch(gpu, kernel, column_tiles * ceil_div(copy.rows, rows_per_block), kThreads, copy, table,
         column_tiles, rows_per_block, prefetched_rows);
}

}  // namespace oprack
