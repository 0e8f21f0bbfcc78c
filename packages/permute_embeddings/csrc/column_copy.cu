// Work is dealt out by destination bytes, so narrow features cost no more than wide ones. The plan
// lives on the GPU: each block reads it, finds the widest access that its own segments allow, and
// maps each such unit of its tile to a segment.
#include "column_copy.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;

struct BlockTable {
  static constexpr int kInline = 32;
  Block inline_blocks[kInline];
  const Block* uploaded;  // Used instead when there are more blocks than that.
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
  if (s.destination != tile.destination || !copy.fits(s, tile.blocks)) return {};
  const int64_t start = s.destination_column * copy.element_bytes;
  const int64_t begin = max(start, tile.begin);
  const int64_t end = min(start + s.width * copy.element_bytes, tile.end);
  if (begin >= end) return {};
  const Block& source = tile.blocks[s.source];
  return {static_cast<int>(begin - tile.begin), static_cast<int>(end - tile.begin),
          source.data + s.source_column * copy.element_bytes + (begin - start),
          source.stride * copy.element_bytes};
}

// The rare unit that several segments cover: the gradient of a repeated key.
template <typename T, int kBytes>
__device__ __noinline__ void add_covers(const ColumnCopy& copy, const Tile& tile, Cover cover,
                                        int byte, int64_t first_row, int rows, char* out,
                                        int64_t out_stride) {
  if constexpr (kBytes >= sizeof(T)) {
    constexpr int kWidth = kBytes / sizeof(T);
    constexpr int kRows = 2;
    using Values = Vector<T, kWidth>;
    for (int r0 = 0; r0 < rows; r0 += kRows) {
      float sums[kRows][kWidth] = {};
      for (int index = cover.first, left = cover.count; left > 0;) {
        const Span span = span_of(copy, tile, index);
        if (span.begin <= byte && byte < span.end) {
          --left;
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            if (r0 + r >= rows) break;
            const char* from = span.source + (first_row + r0 + r) * span.stride + byte - span.begin;
            const Values values = Values::load(reinterpret_cast<const T*>(from));
#pragma unroll
            for (int i = 0; i < kWidth; ++i) sums[r][i] += static_cast<float>(values[i]);
          }
        }
        index = left == 1 ? cover.last : index + 1;
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r0 + r >= rows) break;
        Values result;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) result[i] = sums[r][i];
        result.store(reinterpret_cast<T*>(out + (r0 + r) * out_stride));
      }
    }
  }
}

// `Summand` is the float type in which overlaps add up, or void where they are an error.
template <typename Summand, int kBytes>
__device__ __forceinline__ void fill_tile(const ColumnCopy& copy, const Tile& tile,
                                          const Cover* covers) {
  using Unit = Bits<kBytes>;
  const Block& destination = tile.blocks[copy.sources + tile.destination];
  const int64_t out_stride = destination.stride * copy.element_bytes;
  char* const out_tile = destination.data + tile.begin;
  const int units = static_cast<int>(tile.end - tile.begin) / kBytes;
  const int jobs = units * ((tile.rows + kRowBatch - 1) / kRowBatch);
  Span span{};
  int span_index = -1;
  for (int job = threadIdx.x; job < jobs; job += kThreads) {
    const int byte = job % units * kBytes;
    const int skipped = job / units * kRowBatch;
    const int64_t row = tile.first_row + skipped;
    const int rows = min(kRowBatch, tile.rows - skipped);
    char* out = out_tile + row * out_stride + byte;
    const Cover cover = covers[byte / kBytes];
    Unit values[kRowBatch] = {};
    if (cover.count == 1) {
      if (cover.first != span_index) span = span_of(copy, tile, span_index = cover.first);
      const char* from = span.source + row * span.stride + (byte - span.begin);
#pragma unroll
      for (int r = 0; r < kRowBatch; ++r) {
        if (r < rows) values[r] = __ldca(reinterpret_cast<const Unit*>(from + r * span.stride));
      }
    } else if (cover.count > 1) {
      if constexpr (std::is_void_v<Summand>) {
        copy.overlap.report(cover.first, cover.last);
      } else {
        add_covers<Summand, kBytes>(copy, tile, cover, byte, row, rows, out, out_stride);
        continue;
      }
    }
#pragma unroll
    for (int r = 0; r < kRowBatch; ++r) {
      if (r < rows) __stcs(reinterpret_cast<Unit*>(out + r * out_stride), values[r]);
    }
  }
}

// Blocks of the same rows run together, so that sectors shared by two features are read once.
template <typename Summand>
__global__ void __launch_bounds__(kThreads, 3)
    column_copy_kernel(const __grid_constant__ ColumnCopy copy,
                       const __grid_constant__ BlockTable table, unsigned column_tiles,
                       int rows_per_block) {
  __shared__ Cover covers[kTileBytes];
  __shared__ unsigned offset_bits;
  __shared__ Block staged[BlockTable::kInline];
  if (threadIdx.x < BlockTable::kInline) staged[threadIdx.x] = table.inline_blocks[threadIdx.x];
  if (threadIdx.x == 0) offset_bits = kVectorBytes;
  __syncthreads();
  enter_kernel();
  const Block* blocks = table.uploaded ? table.uploaded : staged;
  if (blockIdx.x == 0) copy.audit(blocks, threadIdx.x, kThreads);

  const unsigned column_tile = blockIdx.x % column_tiles;
  int low = 0;  // The last destination that starts at or before this tile.
  for (int high = copy.destinations; high - low > 1;) {
    const int middle = (low + high) / 2;
    (blocks[copy.sources + middle].first_tile <= column_tile ? low : high) = middle;
  }
  const Block& destination = blocks[copy.sources + low];
  const int64_t row_bytes = destination.width * copy.element_bytes;
  const int64_t begin = (column_tile - destination.first_tile) * kTileBytes;
  const int64_t first_row = int64_t{blockIdx.x / column_tiles} * rows_per_block;
  const Tile tile{blocks,    low,
                  begin,     min(begin + kTileBytes, row_bytes),
                  first_row, static_cast<int>(clamp(copy.rows - first_row, 0, rows_per_block))};

  unsigned bits = row_bytes;  // Destinations are fresh, so their base is aligned.
  for (int index = threadIdx.x; index < copy.segments; index += kThreads) {
    const Span span = span_of(copy, tile, index);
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
  for (int index = threadIdx.x; index < copy.segments; index += kThreads) {
    const Span span = span_of(copy, tile, index);
    for (int unit = span.begin >> shift; unit < span.end >> shift; ++unit) {
      atomicMin(&covers[unit].first, index);
      atomicMax(&covers[unit].last, index);
      atomicAdd(&covers[unit].count, 1);
    }
  }
  __syncthreads();

  switch (shift) {
    case 4:
      return fill_tile<Summand, 16>(copy, tile, covers);
    case 3:
      return fill_tile<Summand, 8>(copy, tile, covers);
    case 2:
      return fill_tile<Summand, 4>(copy, tile, covers);
    case 1:
      return fill_tile<Summand, 2>(copy, tile, covers);
    default:
      return fill_tile<Summand, 1>(copy, tile, covers);
  }
}

}  // namespace

void launch_column_copy(const Gpu& gpu, const ColumnCopy& copy, std::vector<Block> blocks) {
  int64_t column_tiles = 0, row_bytes = 0;
  for (size_t i = copy.sources; i < blocks.size(); ++i) {
    blocks[i].first_tile = column_tiles;
    column_tiles += ceil_div(blocks[i].width * copy.element_bytes, kTileBytes);
    row_bytes += blocks[i].width * copy.element_bytes;
  }
  if (column_tiles == 0 || copy.rows == 0) return;

  BlockTable table{};
  if (blocks.size() <= BlockTable::kInline) {
    std::ranges::copy(blocks, table.inline_blocks);
  } else {
    Block* uploaded = gpu.allocate<Block>(blocks.size());
    upload(gpu, uploaded, blocks.data(), blocks.size() * sizeof(Block));
    table.uploaded = uploaded;
  }
  auto kernel = column_copy_kernel<void>;
  if (copy.reverse)
    dispatch_float(copy.dtype, [&]<typename T>() { kernel = column_copy_kernel<T>; });
  const int rows_per_block = plan_rows_per_block(copy.rows, column_tiles, row_bytes, gpu.sm_count);
  launch(gpu, kernel, column_tiles * ceil_div(copy.rows, rows_per_block), kThreads, copy, table,
         column_tiles, rows_per_block);
}

}  // namespace oprack
