#include "sparse/selection.h"

#include "sparse/inverse_index.cuh"
#include "sparse/offsets.cuh"
#include "sparse/segment_copy.cuh"

namespace oprack {
namespace {

constexpr int kPerThread = 8;

struct ListItems {
  SelectionGradient gradient;
  uint32_t* item_of;
  __device__ void operator()(int64_t s) const { item_of[s] = gradient.item_of(s); }
};

struct alignas(16) PickedBy {
  int64_t shift;  // From a place to its unit in the first pick.
  uint32_t first, last;
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 3)
    selection_gradient_kernel(const __grid_constant__ SelectionGradient gradient,
                              InverseIndex inverse, Divisor by_row, int tile_units) {
  using Values = Vector<T, kWidth>;
  __shared__ TileMap<PickedBy, kPerThread * kBlockThreads> map;
  const Selection& selection = gradient.selection;
  const int64_t per_row = by_row.value, inputs = selection.picks.inputs();
  const UnitTile tile =
      UnitTile::numbered(blockIdx.x, tile_units, selection.source_rows * per_row, by_row);
  enter_kernel();
  map.build(selection.input, inputs, tile.rows, [&](int64_t item, Range own) {
    PickedBy note{};
    if (item < inputs) note = {0, inverse.starts[item], inverse.starts[item + 1]};
    if (note.first < note.last) {
      note.shift = tile.first + (selection[inverse.picks[note.first]] - own.begin) * per_row;
    }
    map.mark(tile.place_of(own.begin), note);
  });

  // Offsets that are out of order can stretch a note past its segment.
  const auto load = [&](int64_t unit) {
    if (!in_range(unit, selection.rows * per_row)) return Values{};
    return Values::load_streaming(static_cast<const T*>(gradient.grad) + unit * kWidth);
  };
  T* result = static_cast<T*>(gradient.result) + tile.first * kWidth;
  Values values[kPerThread];
  bool repeats = false;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int place = k * kBlockThreads + threadIdx.x;
    const PickedBy note = map.note_or(place, {});
    if (place < tile.units && note.first < note.last) values[k] = load(note.shift + place);
    repeats |= note.last - note.first > 1;
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int place = k * kBlockThreads + threadIdx.x;
    if (place < tile.units) values[k].store(result + place * kWidth);
  }
  for (int place = threadIdx.x; repeats && place < tile.units; place += kBlockThreads) {
    const PickedBy note = map.note_or(place, {});
    if (note.last - note.first < 2) continue;
    const int64_t within = note.shift + place - selection[inverse.picks[note.first]] * per_row;
    auto sums = VectorSums<T, kWidth>::of(Values::load(result + place * kWidth));
    sums.add(note.first + 1, note.last,
             [&](uint32_t at) { return load(selection[inverse.picks[at]] * per_row + within); });
    sums.rounded().store(result + place * kWidth);
  }
}

}  // namespace

template void launch_segment_copy(const Gpu&, const SegmentCopy&, const Selection&);
template void launch_segment_numbers(const Gpu&, const SegmentNumbers&, const Selection&);

void launch_selection_offsets(const Gpu& gpu, const PrefixSum<Lengths>& input,
                              const PrefixSum<PickedLengths>& output) {
  launch_prefix_sums(gpu, input, output);
}

void launch_selection_gradient(const Gpu& gpu, const SelectionGradient& gradient) {
  const Selection& selection = gradient.selection;
  uint32_t* item_of = gpu.allocate<uint32_t>(selection.segments);
  launch_each(gpu, selection.segments, ListItems{gradient, item_of});
  const InverseIndex inverse =
      invert_index(gpu, item_of, selection.segments, selection.picks.inputs());
  dispatch_float_or_double(gradient.dtype, [&]<typename T>() {
    const bool aligned = aligned_to(kVectorBytes, gradient.grad, gradient.width * sizeof(T));
    dispatch_vector<T>(aligned, [&]<int kWidth>() {
      const int64_t units = selection.source_rows * gradient.width / kWidth;
      const int tile_units = plan_tile_units(units, kPerThread * kBlockThreads, gpu.sm_count);
      launch(gpu, selection_gradient_kernel<T, kWidth>, ceil_div(units, tile_units), kBlockThreads,
             gradient, inverse, Divisor(gradient.width / kWidth), tile_units);
    });
  });
}

}  // namespace oprack
