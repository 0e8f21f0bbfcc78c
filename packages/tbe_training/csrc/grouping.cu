// Each segment is cut into tiles, one per block. A radix pass counts each tile's digits, sums the
// counts along each segment, and then moves each tile's entries to their places.
//
// CUB's sorts do not fit: its segmented sort gives a whole segment to one block, and its plain sort
// needs twice the passes.
#include "grouping.h"

#include <cub/block/block_scan.cuh>

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kItems = 16;  // Per thread.
constexpr int kRadixTile = kThreads * kItems;
constexpr int kCountingTile = kWarp;

struct Tile {
  uint32_t begin, size;
  uint32_t segment, segment_begin, segment_end;
};

struct TileRange {
  uint32_t first, count;
};

struct Problem {
  Tables tables;
  Batch batch;
  GroupedLookups grouped;
  Tile* tiles;
  TileRange* segments;

  __device__ bool trains(const Tile& tile) const {
    return in_range(tile.segment - int64_t{1}, tables.feature_count);
  }
};

// A warp per segment, with a level of the bisection in each lane. Numbering its tiles from `begin /
// size + segment` leaves room for the earlier segments without a scan, and at most one empty tile
// per number.
__global__ void cut_tiles_kernel(const __grid_constant__ Problem p, uint32_t size) {
  enter_kernel();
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
  for (int64_t i = threadIdx.x; first + i < end / size + segment.next; i += blockDim.x) {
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
    if (writes) p.grouped.entries[position] = p.grouped.pack(p.grouped.total_rows, 0);
    return;
  }
  const Feature feature = p.tables.features[tile.segment - 1];
  const auto key_of = [&](uint32_t at) {
    return static_cast<uint64_t>(row_for(p.batch.indices[at], feature.rows)) << 16 | at;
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
  p.grouped.entries[places[lane]] =
      p.grouped.enter(p.grouped.row_of(feature, key >> 16), bag, position);
}

// `Batch::owner_of` for one position of a whole warp, which takes five levels per load.
__device__ __forceinline__ uint32_t warp_owner_of(const Batch& batch, int64_t position) {
  const uint32_t lane = threadIdx.x % kWarp;
  uint32_t low = 0;
  for (int level = (batch.levels() + 4) / 5 * 5 - 5; level >= 0; level -= 5) {
    const int64_t bag = low + (int64_t{lane} << level);
    const unsigned right = __ballot_sync(~0u, bag < batch.bags && batch.offsets[bag] <= position);
    uint32_t node = 0;
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) node += (right >> (node + step) & 1) * step;
    low += node << level;
  }
  return low;
}

// Finds the owner of each place in a tile. Each bag marks its first place, and a scan fills in the
// rest. If the offsets decrease here, or nearly all bags are empty, each place is bisected instead.
__device__ __forceinline__ void find_owners(const Batch& batch, const Tile& tile, uint4* owners) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_memory;
  __shared__ uint32_t outer[2];
  uint32_t* marks = &owners->x;
  const int64_t first = tile.begin, last = first + tile.size - 1;
#pragma unroll
  for (int i = 0; i < kItems / 4; ++i) owners[i * kThreads + threadIdx.x] = {};
  if (const int warp = threadIdx.x / kWarp; warp < 2) {
    const uint32_t bag = warp_owner_of(batch, warp == 0 ? first : last);
    if (threadIdx.x % kWarp == 0) outer[warp] = bag;
  }
  __syncthreads();

  const uint32_t low = outer[0], count = outer[1] - low;
  bool bisects = count > 4 * kRadixTile;
  if (!bisects) {
    with_pointer(batch.offsets, [&](const auto* offsets) {
#pragma unroll 4
      for (uint32_t i = threadIdx.x + 1; i <= count; i += kThreads) {
        const int64_t begin = offsets[low + i], end = offsets[low + i + 1];
        const bool inside = first < begin && begin <= last;
        bisects |= !inside || (i < count && end < begin);
        if (inside && (i == count || begin < end)) atomicMax(&marks[begin - first], i);
      }
    });
  }
  if (__syncthreads_or(bisects)) {
    for (uint32_t i = threadIdx.x; i < tile.size; i += kThreads)
      marks[i] = batch.owner_of(first + i);
  } else {
    union {
      uint4 words[kItems / 4];
      uint32_t bags[kItems];
    } mine;
#pragma unroll
    for (int i = 0; i < kItems / 4; ++i) mine.words[i] = owners[threadIdx.x * kItems / 4 + i];
    Scan(scan_memory).InclusiveScan(mine.bags, mine.bags, [](auto a, auto b) { return max(a, b); });
#pragma unroll
    for (int i = 0; i < kItems; ++i) mine.bags[i] += low;
#pragma unroll
    for (int i = 0; i < kItems / 4; ++i) owners[threadIdx.x * kItems / 4 + i] = mine.words[i];
  }
  __syncthreads();
}

// Makes the entries of a tile, and hands each to `take` with its place.
template <typename Take>
__device__ __forceinline__ void list_tile(const Problem& p, const Tile& tile, const Take& take) {
  __shared__ uint4 owners[kRadixTile / 4];
  const uint32_t* bags = &owners->x;
  if (!p.trains(tile)) {
    for (uint32_t i = threadIdx.x; i < tile.size; i += kThreads) {
      take(i, p.grouped.pack(p.grouped.total_rows, 0));
    }
    return;
  }
  const Feature table = p.tables.features[tile.segment - 1];
  if (p.tables.max_rows < 0) {  // The segment holds several tables.
    find_owners(p.batch, tile, owners);
    for (uint32_t i = threadIdx.x; i < tile.size; i += kThreads) {
      const Feature& feature = p.tables.features[p.batch.feature_of(p.batch.slice_of(bags[i]))];
      const int64_t row = p.grouped.row_of(feature, p.batch.indices[tile.begin + i]);
      take(i, p.grouped.enter(row, bags[i], tile.begin + i));
    }
    return;
  }
  const int left = tile.size - threadIdx.x;
  with_pointer(p.batch.indices, [&](const auto* indices) {
    std::remove_cvref_t<decltype(*indices)> ids[kItems];
    indices += int64_t{tile.begin} + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kItems; ++i) ids[i] = i * kThreads < left ? indices[i * kThreads] : 0;
    find_owners(p.batch, tile, owners);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * kThreads >= left) break;
      const uint32_t place = i * kThreads + threadIdx.x;
      take(place,
           p.grouped.enter(p.grouped.row_of(table, ids[i]), bags[place], tile.begin + place));
    }
  });
}

// One radix pass over the digit at `shift`.
struct Pass {
  uint64_t *from, *to;  // A whole tile can be read from any place in them.
  int shift;
  uint32_t* counts;  // [tiles, digits]; after the sum, of the segment's earlier tiles.
  uint32_t* totals;  // [segments, digits]
};

// The first pass makes the entries too.
template <int kBits, bool kFirst>
__global__ void __launch_bounds__(kThreads, 5)
    count_digits_kernel(const __grid_constant__ Problem p, Pass pass) {
  constexpr int kDigits = 1 << kBits;
  __shared__ uint32_t counts[kDigits];
  for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) counts[digit] = 0;
  enter_kernel();
  const Tile tile = p.tiles[blockIdx.x];
  if (tile.size == 0) return;
  __syncthreads();
  uint64_t* entries = pass.from + tile.begin;
  const auto count = [&](uint64_t entry) {
    atomicAdd(&counts[(entry >> pass.shift) % kDigits], 1);
  };
  if constexpr (kFirst) {
    list_tile(p, tile, [&](uint32_t place, uint64_t entry) {
      entries[place] = entry;
      count(entry);
    });
  } else {
    const int left = tile.size - threadIdx.x;
    uint64_t mine[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) mine[i] = (entries + threadIdx.x)[i * kThreads];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * kThreads < left) count(mine[i]);
    }
  }
  __syncthreads();
  for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) {
    pass.counts[int64_t{blockIdx.x} * kDigits + digit] = counts[digit];
  }
}

__device__ __forceinline__ void operator+=(uint4& a, const uint4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// A block takes 128 digits of a segment, and each of its warps a stretch of the tiles.
__global__ void __launch_bounds__(kThreads)
    sum_counts_kernel(const TileRange* segments, Pass pass, uint32_t digits) {
  constexpr int kDepth = 4;
  __shared__ uint4 sums[kWarps][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const uint32_t quads = digits / 4, segment = blockIdx.x / (quads / kWarp);
  const uint32_t quad = blockIdx.x % (quads / kWarp) * kWarp + lane;
  enter_kernel();
  const TileRange tiles = segments[segment];
  if (tiles.count == 0) return;
  const int stretch = (tiles.count + kWarps - 1) / kWarps;
  const int count = min(stretch, static_cast<int>(tiles.count) - warp * stretch);
  const auto sweep = [&](uint4 sum, bool writes) {
    uint4* at = reinterpret_cast<uint4*>(pass.counts) +
                int64_t{tiles.first + warp * stretch} * quads + quad;
#pragma unroll 1
    for (int left = count; left > 0; left -= kDepth, at += kDepth * quads) {
      uint4 values[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) values[i] = i < left ? at[i * quads] : uint4{};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (writes && i < left) at[i * quads] = sum;
        sum += values[i];
      }
    }
    return sum;
  };
  sums[warp][lane] = sweep({}, false);
  __syncthreads();
  uint4 earlier{};
  for (int w = 0; w < warp; ++w) earlier += sums[w][lane];
  const uint4 total = sweep(earlier, true);
  if (warp == kWarps - 1)
    reinterpret_cast<uint4*>(pass.totals)[int64_t{segment} * quads + quad] = total;
}

// The lanes of this warp whose `digit` equals this lane's. From C++, nvcc makes three times as
// many instructions of it, and they bound the whole kernel.
template <int kBits>
__device__ __forceinline__ unsigned lanes_with(uint32_t digit) {
  unsigned lanes = ~0u;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    unsigned alike;
    asm volatile(
        "{ .reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, -1;"
        "  @!set not.b32 %0, %0; }"
        : "=r"(alike)
        : "r"(digit & 1 << bit));
    lanes &= alike;
  }
  return lanes;
}

// Sorts the tile in shared memory first, so that entries which go together are written together.
template <int kBits>
__global__ void __launch_bounds__(kThreads, 5) move_entries_kernel(const Tile* tiles, Pass pass) {
  constexpr int kDigits = 1 << kBits;
  constexpr int kPairs = kDigits / 2;  // Counts are 16 bits, and are summed two to a word.
  constexpr int kOwn = kPairs > kThreads ? kPairs / kThreads : 1;  // The pairs of each thread.
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Pairs = Vector<uint32_t, kOwn>;
  __shared__ union alignas(16) {
    uint16_t counts[kWarps][kDigits];
    uint32_t pairs[kWarps][kPairs];
    uint4 words[kWarps * kDigits / 8];
    uint64_t sorted[kRadixTile];
  } memory;
  __shared__ uint2 moves[kPairs];  // Per digit, from a place in `sorted` to one in the list.
  __shared__ typename Scan::TempStorage scan_memory;
#pragma unroll
  for (int i = 0; i < kDigits / kThreads; ++i) memory.words[i * kThreads + threadIdx.x] = {};
  enter_kernel();
  const Tile tile = tiles[blockIdx.x];
  if (__syncthreads_or(tile.size == 0)) return;

  // Each warp ranks a stretch of its own, in order. Places past the end take the last digit.
  const int first = threadIdx.x / kWarp * kItems * kWarp + threadIdx.x % kWarp;
  const int left = tile.size - first;
  const uint64_t* entries = pass.from + tile.begin + first;
  const auto digit_of = [&](uint64_t entry) { return uint32_t(entry >> pass.shift) % kDigits; };
  uint16_t* counts = memory.counts[threadIdx.x / kWarp];
  const unsigned lower_lanes = (1u << threadIdx.x % kWarp) - 1;
  uint32_t ranks[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const uint32_t digit = digit_of(entries[i * kWarp]);
    ranks[i] = i * kWarp < left ? digit : kDigits - 1;
  }
  if (__any_sync(~0u, left > 0)) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t digit = ranks[i];
      const unsigned peers = lanes_with<kBits>(digit);
      const uint32_t rank = counts[digit] + __popc(peers & lower_lanes);
      __syncwarp();
      if (peers >> threadIdx.x % kWarp == 1) counts[digit] = rank + 1;
      __syncwarp();
      ranks[i] = rank << 16 | digit;
    }
  }
  __syncthreads();

  // One scan serves the tile, in the low half, and the segment, in the high half.
  const int own = threadIdx.x * kOwn;
  const bool sums = own < kPairs;
  const uint2* totals =
      reinterpret_cast<uint2*>(pass.totals) + int64_t{tile.segment} * kPairs + own;
  const uint2* earlier = reinterpret_cast<uint2*>(pass.counts) + int64_t{blockIdx.x} * kPairs + own;
  Pairs pairs;
  uint32_t in_tile = 0, in_segment = 0;
  if (sums) {
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const Pairs more = Pairs::load(&memory.pairs[w][own]);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) pairs[i] += more[i];
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      in_tile += (pairs[i] & 0xffff) + (pairs[i] >> 16);
      in_segment += totals[i].x + totals[i].y;
      moves[own + i] = earlier[i];
    }
  }
  uint64_t starts = uint64_t{in_segment} << 32 | in_tile;
  Scan(scan_memory).ExclusiveSum(starts, starts);
  if (sums) {
    in_tile = starts;
    in_segment = tile.segment_begin + (starts >> 32);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t odd_start = in_tile + (pairs[i] & 0xffff), end = odd_start + (pairs[i] >> 16);
      const uint2 move = moves[own + i], total = totals[i];
      moves[own + i] = {move.x + in_segment - in_tile, move.y + in_segment + total.x - odd_start};
      pairs[i] = odd_start << 16 | in_tile;
      in_tile = end;
      in_segment += total.x + total.y;
    }
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {  // Each warp's counts become its starts.
      const Pairs more = Pairs::load(&memory.pairs[w][own]);
      pairs.store(&memory.pairs[w][own]);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) pairs[i] += more[i];
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) ranks[i] = (ranks[i] >> 16) + counts[ranks[i] & 0xffff];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {  // Reading them again spares 32 registers.
    const uint64_t entry = __ldcs(entries + i * kWarp);
    if (i * kWarp < left) memory.sorted[ranks[i]] = entry;
  }
  __syncthreads();
#pragma unroll 4
  for (uint32_t place = threadIdx.x; place < tile.size; place += kThreads) {
    const uint64_t entry = memory.sorted[place];
    pass.to[(&moves->x)[digit_of(entry)] + place] = entry;
  }
}

template <int kBits>
uint64_t* radix_sort(const Gpu& gpu, const Problem& p, int64_t tiles, int passes) {
  constexpr int kDigits = 1 << kBits;
  const int64_t segments = Segment::count(p.tables);
  uint32_t* counts = gpu.allocate<uint32_t>((tiles + segments) * kDigits);
  Pass pass{p.grouped.entries, gpu.allocate<uint64_t>(p.grouped.count + kRadixTile),
            p.grouped.tag_bits, counts, counts + tiles * kDigits};
  for (int i = 0; i < passes; ++i) {
    launch(gpu, i == 0 ? count_digits_kernel<kBits, true> : count_digits_kernel<kBits, false>,
           tiles, kThreads, p, pass);
    launch(gpu, sum_counts_kernel, segments * kDigits / (4 * kWarp), kThreads, p.segments, pass,
           kDigits);
    launch(gpu, move_entries_kernel<kBits>, tiles, kThreads, p.tiles, pass);
    std::swap(pass.from, pass.to);
    pass.shift += kBits;
  }
  return pass.from;
}

}  // namespace

GroupedLookups group_lookups(const Gpu& gpu, const Tables& tables, const Batch& batch) {
  const GroupingPlan plan =
      plan_grouping(batch.lookups, tables.feature_count, tables.max_rows, tables.total_rows);
  const int tile_size = plan.passes > 0 ? kRadixTile : kCountingTile;
  const int64_t segments = Segment::count(tables), tiles = batch.lookups / tile_size + segments;

  Problem p{tables, batch, GroupedLookups(tables, batch)};
  p.grouped.entries = gpu.allocate<uint64_t>(batch.lookups + tile_size);
  if (GroupedLookups::tags_positions(batch)) p.grouped.bags = gpu.allocate<uint32_t>(batch.lookups);
  p.tiles = gpu.allocate<Tile>(tiles);
  p.segments = gpu.allocate<TileRange>(segments);
  launch(gpu, cut_tiles_kernel, segments, kWarp, p, tile_size);
  if (plan.passes == 0) {
    launch(gpu, place_by_counting_kernel, tiles, kThreads, p);
    return p.grouped;
  }
  dispatch_int<8, 9, 10, 11>(plan.digit_bits, [&]<int kBits>() {
    p.grouped.entries = radix_sort<kBits>(gpu, p, tiles, plan.passes);
  });
  return p.grouped;
}

}  // namespace oprack
