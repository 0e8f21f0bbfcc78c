// The GPU side of segment_copy.h. Rows are contiguous, so a segment is just a run of units, each
// as wide as the pointers and the row size allow.
#pragma once

#include "oprack/vector.cuh"
#include "sparse/segment_copy.h"
#include "sparse/tile_map.cuh"

namespace oprack {
namespace segment_copy_detail {

template <int kBytes>
struct CopyUnits {
  using Unit = Bits<kBytes>;
  const Unit* source;
  Unit fill;
  __device__ __forceinline__ Unit operator()(int64_t i) const { return __ldcs(source + i); }
};

template <typename Index>
struct NumberUnits {
  using Unit = Index;
  Unit fill;
  __device__ __forceinline__ Unit operator()(int64_t i) const { return static_cast<Index>(i); }
};

struct Sizes {
  int64_t units, source_units;
  Divisor per_row;
  int tile_units;
  int auditors;  // The first blocks have no tile, so that a short audit delays no copy.
};

// The loads that a thread keeps in flight. On an H100, 8 full vectors are 2% slower than 4.
template <typename Unit>
inline constexpr int kPerThread = sizeof(Unit) == kVectorBytes ? 4 : 16;

// Such a Fetch also has an `operand` of the output's shape, and `combine(operands, fetched)`
// changes what is stored.
template <typename Fetch>
concept Combining = requires(Fetch fetch) { fetch.operand; };

template <typename Layout, typename Fetch>
__global__ void __launch_bounds__(
    kBlockThreads, sizeof(typename Fetch::Unit) == kVectorBytes && !Combining<Fetch> ? 5 : 4)
    segment_copy_kernel(const __grid_constant__ Layout layout, Fetch fetch,
                        typename Fetch::Unit* output, Sizes sizes) {
  using Unit = typename Fetch::Unit;
  // A note is what to add to a place to get its source unit.
  constexpr int64_t kNoSource = INT64_MIN;
  __shared__ TileMap<int64_t, kPerThread<Unit> * kBlockThreads> map;
  const UnitTile tile = UnitTile::numbered(int64_t{blockIdx.x} - sizes.auditors, sizes.tile_units,
                                           sizes.units, sizes.per_row);
  enter_kernel();
  if (tile.units > 0) {
    map.build(layout, layout.segments, tile.rows, [&](int64_t segment, Range own) {
      const Range run = segment < layout.segments ? layout.source(segment) : Range{};
      const int begin = tile.place_of(own.begin), end = tile.place_of(own.end);
      const int filled = tile.place_of(own.begin + min(run.size(), own.size()));
      if (begin < filled) map.mark(begin, tile.first + (run.begin - own.begin) * tile.per_row);
      if (filled < end) map.mark(filled, kNoSource);
    });

    Unit values[kPerThread<Unit>];
#pragma unroll
    for (int k = 0; k < kPerThread<Unit>; ++k) {
      const int place = k * kBlockThreads + threadIdx.x;
      const int64_t from = map.note_or(place, kNoSource) + place;
      values[k] = fetch.fill;
      if (place < tile.units && in_range(from, sizes.source_units)) values[k] = fetch(from);
    }
    if constexpr (Combining<Fetch>) {
      Unit operands[kPerThread<Unit>];
#pragma unroll
      for (int k = 0; k < kPerThread<Unit>; ++k) {
        operands[k] = __ldcs(fetch.operand + tile.first +
                             min(k * kBlockThreads + int(threadIdx.x), tile.units - 1));
      }
      fetch.combine(operands, values);
    }
    Unit* mine = output + tile.first + threadIdx.x;
#pragma unroll
    for (int k = 0; k < kPerThread<Unit>; ++k) {
      if (k * kBlockThreads + threadIdx.x < tile.units) __stcs(mine + k * kBlockThreads, values[k]);
    }
  }
  const int64_t threads = int64_t{gridDim.x} * kBlockThreads;
  for (int64_t i = global_thread(); i < layout.audits(); i += threads) layout.audit(i);
}

template <typename Layout, typename Fetch>
void launch_units(const Gpu& gpu, const Layout& layout, const Fetch& fetch, void* output,
                  Sizes sizes) {
  using Unit = typename Fetch::Unit;
  sizes.tile_units = plan_tile_units(sizes.units, kPerThread<Unit> * kBlockThreads, gpu.sm_count);
  sizes.auditors = std::min<int64_t>(ceil_div(layout.audits(), kBlockThreads), 16);
  const int64_t blocks = std::max(sizes.auditors + ceil_div(sizes.units, sizes.tile_units),
                                  ceil_div(layout.audits(), 8 * kBlockThreads));
  launch(gpu, segment_copy_kernel<Layout, Fetch>, blocks, kBlockThreads, layout, fetch,
         static_cast<Unit*>(output), sizes);
}

}  // namespace segment_copy_detail

template <typename Layout>
void launch_segment_copy(const Gpu& gpu, const SegmentCopy& copy, const Layout& layout) {
  using namespace segment_copy_detail;
  const int bytes = widest_access(copy.source, copy.output, copy.row_bytes);
  const int64_t per_row = copy.row_bytes / bytes;
  dispatch_int<1, 2, 4, 8, 16>(bytes, [&]<int kBytes>() {
    CopyUnits<kBytes> fetch{static_cast<const Bits<kBytes>*>(copy.source)};
    std::memcpy(&fetch.fill, &copy.fill, kBytes);
    launch_units(gpu, layout, fetch, copy.output,
                 {copy.rows * per_row, copy.source_rows * per_row, Divisor(per_row)});
  });
}

template <typename Layout>
void launch_segment_numbers(const Gpu& gpu, const SegmentNumbers& numbers, const Layout& layout) {
  using namespace segment_copy_detail;
  const Sizes sizes{numbers.rows, INT64_MAX, Divisor(1)};
  void* output = numbers.output.data;
  numbers.output.wide ? launch_units(gpu, layout, NumberUnits<int64_t>{}, output, sizes)
                      : launch_units(gpu, layout, NumberUnits<int32_t>{}, output, sizes);
}

}  // namespace oprack
