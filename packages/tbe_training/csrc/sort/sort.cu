#include <utility>

#include "sort/tiles.cuh"

namespace oprack::sort_by_row {
namespace {

constexpr int kCountingTile = kWarp;

// A warp per segment, with a level of the bisection in each lane. Numbering its tiles from `begin /
// size + segment` leaves room for the earlier segments without a scan, and at most one empty tile
// per number. One more block starts the step.
__global__ void cut_tiles_kernel(const __grid_constant__ Problem p, uint32_t size, StepStart start,
                                 Step* step) {
  enter_kernel();
  if (blockIdx.x + 1 == gridDim.x) {
    if (threadIdx.x > 0) return;
    *p.sorted.listed = p.batch.owned().end;
    *step = start.next();
    return start.advance();
  }
  const Segment segment =
      Segment::numbered(blockIdx.x, p.tables, p.batch, [&](uint32_t first, uint32_t end) {
        const uint32_t splits[] = {uint32_t(p.batch.split(first, threadIdx.x)),
                                   uint32_t(p.batch.split(end, threadIdx.x))};
        return Range{
            p.batch.first_owned(first, [&](int i) { return __shfl_sync(~0u, splits[0], i); }),
            p.batch.first_owned(end, [&](int i) { return __shfl_sync(~0u, splits[1], i); })};
      });
  const uint32_t begin = segment.positions.begin, end = segment.positions.end;
  const uint32_t first = begin / size + blockIdx.x;
  if (threadIdx.x == 0) p.segments[blockIdx.x] = {first, uint32_t(ceil_div(end - begin, size))};
  const bool last = blockIdx.x + 2 == gridDim.x;  // It takes the tiles that padding leaves over.
  const int64_t limit = (last ? uint32_t(p.batch.lookups) : end) / size + segment.next;
  for (int64_t i = threadIdx.x; first + i < limit; i += blockDim.x) {
    const uint32_t start = min(begin + i * size, int64_t{end});
    p.tiles[first + i] = {start, min(end - start, size), blockIdx.x, begin, end};
  }
}

// Each lane has one lookup, and each warp compares it with a share of the segment.
__global__ void __launch_bounds__(kThreads)
    place_by_counting_kernel(const __grid_constant__ Problem p) {
  __shared__ alignas(16) uint64_t others[kThreads];
  __shared__ uint32_t places[kWarp];
  enter_kernel();
  const Tile tile = p.tiles[blockIdx.x];
  if (tile.size == 0) return;
  const int lane = threadIdx.x % kWarp;
  const uint32_t position = tile.begin + min(uint32_t(lane), tile.size - 1);
  const bool writes = threadIdx.x < tile.size;
  if (!p.trains(tile)) {
    if (writes) p.sorted.entries[position] = p.sorted.pack(p.sorted.total_rows, 0);
    return;
  }
  const Feature feature = p.tables.features[tile.segment - 1];
  const auto key_of = [&](uint32_t at) {
    return min(static_cast<uint64_t>(p.batch.indices[at]), static_cast<uint64_t>(feature.rows))
               << 16 |
           at;
  };
  const uint64_t key = key_of(position);
  if (threadIdx.x < kWarp) places[lane] = tile.segment_begin;
  __syncthreads();

  uint32_t bag = 0;
  if (threadIdx.x < kWarp) {
    bag = p.batch.owner_of(position);
  } else {
    uint32_t smaller = 0;
    const uint64_t* share = others + threadIdx.x / kWarp * kWarp;
    for (uint32_t at = tile.segment_begin + threadIdx.x - kWarp; at - lane < tile.segment_end;
         at += kThreads - kWarp) {
      others[threadIdx.x] = at < tile.segment_end ? key_of(at) : UINT64_MAX;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWarp; ++i) smaller += share[i] < key;
      __syncwarp();
    }
    atomicAdd(&places[lane], smaller);
  }
  __syncthreads();
  if (!writes) return;
  p.sorted.entries[places[lane]] =
      p.sorted.enter(p.sorted.row_of(feature, key >> 16), bag, position);
}

__global__ void advance_kernel(StepStart start) {
  enter_kernel();
  start.advance();
}

}  // namespace
}  // namespace oprack::sort_by_row

void oprack::launch_advance(const Gpu& gpu, const StepStart& start) {
  launch(gpu, sort_by_row::advance_kernel, 1, 1, start);
}

oprack::GpuSortedLookups::GpuSortedLookups(const Gpu& gpu, const Tables& tables, const Batch& batch,
                                           int64_t spare_bytes, const StepStart& start)
    : SortedLookups(tables, batch) {
  using namespace sort_by_row;
  const SortPlan plan = plan_sort(count, tables.feature_count, tables.max_rows, total_rows);
  const bool radix = plan.passes > 0;
  const int tile_size = radix ? kRadixTile : kCountingTile;
  const int64_t segments = Segment::count(tables), tiles = count / tile_size + segments;

  // One allocation, since each takes as much host time as a launch.
  int64_t bytes = 0;
  const auto reserve = [&](int64_t more) {
    return std::exchange(bytes, round_up(bytes + more, 128));
  };
  const int64_t list_bytes = (count + tile_size) * sizeof(uint64_t);
  const int64_t step_at = reserve(sizeof(Step) + sizeof(*listed));
  const int64_t entries_at = reserve(list_bytes);
  const int64_t bags_at = reserve(tags_positions(batch) * count * sizeof(uint32_t));
  const int64_t spare_at = reserve(radix * list_bytes);
  const int64_t counts_at =
      reserve(radix * ((tiles + segments) << plan.digit_bits) * sizeof(uint32_t));
  const int64_t tiles_at = reserve(tiles * sizeof(Tile));
  const int64_t segments_at = reserve(segments * sizeof(TileRange));
  char* memory = gpu.allocate<char>(std::max(bytes, spare_at + spare_bytes));
  entries = reinterpret_cast<uint64_t*>(memory + entries_at);
  if (tags_positions(batch)) bags = reinterpret_cast<uint32_t*>(memory + bags_at);
  spare = memory + spare_at;
  step = reinterpret_cast<Step*>(memory + step_at);
  listed = reinterpret_cast<uint32_t*>(step + 1);

  const Problem p{tables, batch, *this, reinterpret_cast<Tile*>(memory + tiles_at),
                  reinterpret_cast<TileRange*>(memory + segments_at)};
  launch(gpu, cut_tiles_kernel, segments + 1, kWarp, p, tile_size, start, step);
  if (!radix) {
    launch(gpu, place_by_counting_kernel, tiles, kThreads, p);
    return;
  }
  launch_radix_passes(gpu, p, plan, tiles, static_cast<uint64_t*>(spare),
                      reinterpret_cast<uint32_t*>(memory + counts_at));
}
