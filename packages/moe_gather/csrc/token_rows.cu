#include "token_rows.h"

#include "pieces.cuh"

namespace oprack {
namespace {

// Calls `body(slot, row, values)` for each slot in order, with the loads of several in flight.
// `values` is this lane's share of the routed row if `kRead` and the slot is live, else zeros.
template <bool kRead, typename T, int kWidth, typename Body>
__device__ __forceinline__ void visit_slots(const TokenRows& p, const Lane<T, kWidth>& lane,
                                            Range slots, const Body& body) {
  constexpr int kAhead = 4;
  for (int64_t first = slots.begin; first < slots.end; first += kAhead) {
    const int count = clamp(slots.end - first, 1, kAhead);
    int64_t rows[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) rows[i] = fetch(p.slots.rows, first + min(i, count - 1));
    Piece<T, kWidth> values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const bool wanted = kRead && i < count && p.slots.live(rows[i]);
      values[i] = lane.load(p.routed.row<T>(wanted ? rows[i] : 0), wanted);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (i < count) body(first + i, rows[i], values[i]);
    }
  }
}

// Each piece of a row adds one part to its slot's dot product.
struct DotParts {
  float* parts;
  int64_t pieces;
  void* dots;
  DType dtype;

  template <typename T, int kWidth>
  __device__ __forceinline__ void post(const Cut& cut, int64_t piece, int64_t slot, bool live,
                                       const Piece<T, kWidth>& a, const Piece<T, kWidth>& b) const {
    float dot = 0;
#pragma unroll
    for (int v = 0; v < kPieceVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) dot += a.at(v, i) * b.at(v, i);
    }
    dot = sum_lanes(dot, cut.lanes);
    if ((threadIdx.x & (cut.lanes - 1)) == 0) parts[slot * pieces + piece] = live ? dot : 0;
  }

  __device__ void operator()(int64_t slot) const {
    float sum = 0;
    for (int64_t piece = 0; piece < pieces; ++piece) sum += parts[slot * pieces + piece];
    store_float(dots, slot, dtype, sum);
  }
};

template <typename T, int kWidth, bool kWeighted, bool kDots>
__global__ void __launch_bounds__(kPieceThreads)
    spread_kernel(const __grid_constant__ TokenRows p, Cut cut, DotParts dots) {
  using Values = Piece<T, kWidth>;
  const Lane<T, kWidth> lane(cut, p.width);
  enter_kernel();
  if (lane.row >= p.token_count) return;
  const Values token = lane.load(p.tokens.row<T>(lane.row));
  T* out = static_cast<T*>(p.out);
  visit_slots<kDots>(
      p, lane, p.slots.of(lane.row), [&](int64_t slot, int64_t row, const Values& y) {
        const bool live = p.slots.live(row);
        if constexpr (kDots) dots.post(cut, lane.piece, slot, live, token, y);
        if (!live) {
          if (p.slots.skipped(slot, row)) lane.store({}, out + ~row * p.out_stride);
        } else if constexpr (kWeighted) {
          const float weight = p.slots.weight(slot);
          lane.store(Values::from([&](int v, int i) { return token.at(v, i) * weight; }),
                     out + row * p.out_stride);
        } else {
          lane.store(token, out + row * p.out_stride);
        }
      });
}

template <typename T, int kWidth, bool kDots>
__global__ void __launch_bounds__(kPieceThreads)
    collect_kernel(const __grid_constant__ TokenRows p, Cut cut, DotParts dots) {
  using Values = Piece<T, kWidth>;
  const Lane<T, kWidth> lane(cut, p.width);
  enter_kernel();
  if (lane.row >= p.token_count) return;
  const Range slots = p.slots.of(lane.row);
  if (p.accumulate && slots.size() == 0) return;
  const Values token = lane.load(p.tokens.row<T>(lane.row), kDots || p.accumulate);
  Accumulator<T> sums[kPieceVectors][kWidth] = {};
  visit_slots<true>(p, lane, slots, [&](int64_t slot, int64_t row, const Values& y) {
    const bool live = p.slots.live(row);
    if constexpr (kDots) dots.post(cut, lane.piece, slot, live, token, y);
    if (!live) return static_cast<void>(p.slots.skipped(slot, row));
    const float weight = p.slots.weight(slot);
#pragma unroll
    for (int v = 0; v < kPieceVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[v][i] += y.at(v, i) * weight;
    }
  });
  const auto total = [&](int v, int i) { return kDots ? sums[v][i] : token.at(v, i) + sums[v][i]; };
  lane.store(Values::from(total), static_cast<T*>(p.out) + lane.row * p.out_stride);
}

// The most bytes that one access may move.
int access_bytes(const TokenRows& p) {
  const int size = p.element_bytes;
  return widest_access(p.tokens.data, p.tokens.stride * size, p.routed.data, p.routed.stride * size,
                       p.out, p.out_stride * size, p.width * size);
}

template <typename Kernel>
void launch_move(const Gpu& gpu, Kernel kernel, const TokenRows& p, int64_t vectors_per_row) {
  const Cut cut(vectors_per_row);
  const int64_t slots = p.dots == nullptr ? 0 : p.token_count * p.slots.each;
  const int64_t pieces = cut.pieces.value;
  const DotParts dots{slots > 0 ? gpu.allocate<float>(slots * pieces) : nullptr, pieces, p.dots,
                      p.slots.weight_dtype};
  launch(gpu, kernel, cut.blocks(p.token_count), kPieceThreads, p, cut, dots);
  launch_each(gpu, slots, dots);
}

// Copies whatever the rows hold, in the widest units that fit.
void launch_plain_spread(const Gpu& gpu, TokenRows p) {
  dispatch_int<1, 2, 4, 8, 16>(access_bytes(p), [&]<int kBytes>() {
    for (int64_t* count : {&p.width, &p.tokens.stride, &p.out_stride}) {
      *count = *count * p.element_bytes / kBytes;
    }
    launch_move(gpu, spread_kernel<Bits<kBytes>, 1, false, false>, p, p.width);
  });
}

}  // namespace

void launch_spread(const Gpu& gpu, const TokenRows& p) {
  if (p.slots.weights == nullptr) return launch_plain_spread(gpu, p);
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(access_bytes(p) == kVectorBytes, [&]<int kWidth>() {
      const auto kernel = p.dots == nullptr ? spread_kernel<T, kWidth, true, false>
                                            : spread_kernel<T, kWidth, true, true>;
      launch_move(gpu, kernel, p, p.width / kWidth);
    });
  });
}

void launch_collect(const Gpu& gpu, const TokenRows& p) {
  dispatch_float_or_double(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(access_bytes(p) == kVectorBytes, [&]<int kWidth>() {
      constexpr bool kTakesWeights = !std::is_same_v<T, double>;
      const auto kernel = p.dots == nullptr ? collect_kernel<T, kWidth, false>
                                            : collect_kernel<T, kWidth, kTakesWeights>;
      launch_move(gpu, kernel, p, p.width / kWidth);
    });
  });
}

}  // namespace oprack
