// Turns a tile of ids into entries, which means finding the bag of each.
#pragma once

#include <cub/block/block_scan.cuh>

#include "sort/tiles.cuh"

namespace oprack::sort_by_row {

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
      take(i, p.sorted.pack(p.sorted.total_rows, 0));
    }
    return;
  }
  const Feature table = p.tables.features[tile.segment - 1];
  if (p.tables.max_rows < 0) {  // The segment holds several tables.
    find_owners(p.batch, tile, owners);
    for (uint32_t i = threadIdx.x; i < tile.size; i += kThreads) {
      const Feature& feature = p.tables.features[p.batch.feature_of(p.batch.slice_of(bags[i]))];
      const int64_t row = p.sorted.row_of(feature, p.batch.indices[tile.begin + i]);
      take(i, p.sorted.enter(row, bags[i], tile.begin + i));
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
      take(place, p.sorted.enter(p.sorted.row_of(table, ids[i]), bags[place], tile.begin + place));
    }
  });
}

}  // namespace oprack::sort_by_row
