// A radix pass counts each tile's digits, sums the counts along each segment, and then moves each
// tile's entries to their places.
//
// CUB's sorts do not fit: its segmented sort gives a whole segment to one block, and its plain sort
// needs twice the passes.
#include "oprack/vector.cuh"
#include "sort/entries.cuh"

namespace oprack::sort_by_row {
namespace {

constexpr int kWarps = kThreads / kWarp;

// One radix pass over the digit at `shift`.
struct Pass {
  uint64_t *from, *to;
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

}  // namespace

void launch_radix_passes(const Gpu& gpu, const Problem& p, SortPlan plan, int64_t tiles,
                         uint64_t* spare, uint32_t* counts) {
  dispatch_int<8, 9, 10, 11>(plan.digit_bits, [&]<int kBits>() {
    constexpr int kDigits = 1 << kBits;
    Pass pass{p.sorted.entries, spare, p.sorted.tag_bits, counts, counts + tiles * kDigits};
    if (plan.passes % 2 == 1) std::swap(pass.from, pass.to);
    for (int i = 0; i < plan.passes; ++i) {
      launch(gpu, i == 0 ? count_digits_kernel<kBits, true> : count_digits_kernel<kBits, false>,
             tiles, kThreads, p, pass);
      launch(gpu, sum_counts_kernel, Segment::count(p.tables) * kDigits / (4 * kWarp), kThreads,
             p.segments, pass, kDigits);
      launch(gpu, move_entries_kernel<kBits>, tiles, kThreads, p.tiles, pass);
      std::swap(pass.from, pass.to);
      pass.shift += kBits;
    }
  });
}

}  // namespace oprack::sort_by_row
