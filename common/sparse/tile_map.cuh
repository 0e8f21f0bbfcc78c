// Work on segments is dealt out by position, in equal tiles, so that no spread of lengths can leave
// one block with more than another. This tells each place of a tile which segment it lies in.
#pragma once

#include "oprack/arithmetic.h"
#include "sparse/tile_sums.cuh"

namespace oprack {

// A range of at most `slack` values that holds last_at_most(starts, count, row), or begins at 0.
// The whole warp calls it, and probes 32 values a round.
template <typename Starts>
__device__ __forceinline__ Range narrow_down(const Starts& starts, int64_t count, int64_t row,
                                             int slack) {
  Range range{0, count};
  while (range.size() > slack) {
    const int64_t step = (range.size() + kWarp - 1) >> 5;
    const int64_t probe = range.begin + step * (threadIdx.x % kWarp + 1);
    const bool reached = starts[min(probe, range.end - 1)] <= row && probe < range.end;
    const int64_t begin = range.begin + step * __popc(__ballot_sync(~0u, reached));
    range = {begin, min(begin + step, range.end)};
  }
  return range;
}

// Lives in shared memory. A place takes the note of the nearest mark at or before it.
template <typename Note, int kPlaces>
class TileMap {
 public:
  // The whole block calls this. `starts[0]` to `starts[segments]` are where each segment starts,
  // and where the last ends; what follows that counts as segment number `segments`. For each
  // segment that meets `rows`, some thread calls `visit(segment, its rows)`, which calls `mark`.
  // Starts that are out of order leave any of their claims, or none.
  template <typename Starts, typename Visit>
  __device__ __forceinline__ void build(const Starts& starts, int64_t segments, Range rows,
                                        const Visit& visit) {
    const int warp = threadIdx.x / kWarp;
    if (threadIdx.x < kWords) heads_[threadIdx.x] = 0;
    if (warp < 2) {
      const Range near = narrow_down(starts, segments + 1, warp == 0 ? rows.begin : rows.end - 1,
                                     segments < kBlockThreads ? kBlockThreads : kBlockThreads / 4);
      if (threadIdx.x == 0) candidates_.begin = near.begin;
      if (threadIdx.x == kWarp) candidates_.end = near.end;
    }
    __syncthreads();

    // Where most candidates are empty, it is quicker to search for each row's segment.
    const Range candidates = candidates_;
    const bool by_rows = candidates.size() > 4 * rows.size() + 4 * kBlockThreads;
    const Range jobs = by_rows ? rows : candidates;
    for (int64_t job = jobs.begin + threadIdx.x; job < jobs.end; job += kBlockThreads) {
      int64_t segment = job;
      if (by_rows) {
        const Shifted<Starts> later{starts, candidates.begin + 1};
        segment = candidates.begin + 1 + last_at_most(later, candidates.size() - 1, job);
      }
      const int64_t next = starts[min(segment + 1, segments)];
      const Range own{starts[segment], segment < segments ? next : INT64_MAX};
      if (own.begin >= 0 && max(own.begin, rows.begin) < min(own.end, rows.end))
        visit(segment, own);
    }
    __syncthreads();
    if (warp == 0) link_words();
    __syncthreads();
  }

  __device__ __forceinline__ void mark(int place, const Note& note) {
    const uint32_t bit = 1u << place % kWarp;
    if ((atomicOr(&heads_[place / kWarp], bit) & bit) == 0) notes_[place] = note;
  }

  // The place of the nearest mark, or -1.
  __device__ __forceinline__ int head_of(unsigned place) const {
    const uint32_t marks = heads_[place / kWarp] << (kWarp - 1 - place % kWarp);
    const int earlier = earlier_[place / kWarp];
    return marks != 0 ? place - __clz(marks) : earlier;
  }

  __device__ __forceinline__ Note note_at(int head) const { return notes_[head]; }

  __device__ __forceinline__ Note note_or(unsigned place, const Note& unmarked) const {
    const int head = head_of(place);
    if (head < 0) return unmarked;
    return notes_[head];
  }

 private:
  static constexpr int kWords = kPlaces / kWarp, kPerLane = kWords / kWarp;
  static_assert(kPerLane * kWarp * kWarp == kPlaces && kWords <= kBlockThreads);

  template <typename Starts>
  struct Shifted {
    const Starts& starts;
    int64_t by;
    __device__ __forceinline__ int64_t operator[](int64_t i) const { return starts[i + by]; }
  };

  __device__ __forceinline__ void link_words() {
    const int lane = threadIdx.x;
    int last[kPerLane + 1] = {-1};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int word = lane * kPerLane + i;
      last[i + 1] = heads_[word] != 0 ? word * kWarp + kWarp - 1 - __clz(heads_[word]) : last[i];
    }
    const uint32_t marked = __ballot_sync(~0u, last[kPerLane] >= 0) & ((1u << lane) - 1);
    const int nearest = __shfl_sync(~0u, last[kPerLane], kWarp - 1 - __clz(marked | 1));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      earlier_[lane * kPerLane + i] = max(last[i], marked != 0 ? nearest : -1);
    }
  }

  Note notes_[kPlaces];
  Range candidates_;
  uint32_t heads_[kWords];  // A bit per place.
  int earlier_[kWords];     // The last mark before each word.
};

// One block's share of rows that are `per_row` units wide.
struct UnitTile {
  int64_t first, per_row;
  int units;
  Range rows;  // Those that it meets.

  __device__ __forceinline__ static UnitTile numbered(int64_t number, int tile_units,
                                                      int64_t all_units, const Divisor& per_row) {
    const int64_t first = number * tile_units;
    const int units = clamp(all_units - first, 0, tile_units);
    if (number < 0 || units == 0) return {};
    const int64_t first_row = per_row.divide(first).quotient;
    const int64_t last_row = per_row.divide(first + units - 1).quotient;
    return {first, static_cast<int64_t>(per_row.value), units, {first_row, last_row + 1}};
  }

  // Where a row starts, held to [0, units].
  __device__ __forceinline__ int place_of(int64_t row) const {
    return clamp(clamp(row, rows.begin, rows.end) * per_row - first, 0, units);
  }
};

}  // namespace oprack
