#include "pairs/token_rows.h"

#include "oprack/warp.cuh"
#include "pairs/chunks.cuh"

namespace oprack {
namespace {

// Calls `body(slot, row, values)` for each slot in order, with the loads of several in flight.
// `values` is this lane's share of the routed row if `kRead` and the slot is live, else zeros.
template <int kAhead, bool kRead, typename T, int kWidth, typename Body>
__device__ __forceinline__ void visit_slots(const TokenRows& p, const Lane<T, kWidth>& lane,
                                            IndexView slot_rows, Range slots, const Body& body) {
  for (int64_t first = slots.begin; first < slots.end; first += kAhead) {
    const int count = clamp(slots.end - first, 1, kAhead);
    int64_t rows[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) rows[i] = fetch(slot_rows, first + min(i, count - 1));
    Chunk<T, kWidth> values[kAhead];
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

template <typename T, int kWidth>
__device__ __forceinline__ void post_dot(const DotParts& dots, const ChunkPlan& plan, int64_t chunk,
                                         int64_t slot, bool live, const Chunk<T, kWidth>& a,
                                         const Chunk<T, kWidth>& b) {
  float dot = 0;
#pragma unroll
  for (int v = 0; v < kChunkVectors; ++v) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) dot += a.at(v, i) * b.at(v, i);
  }
  // A constant lets the usual case unroll.
  dot = plan.lanes == kWarp ? sum_lanes(dot, kWarp) : sum_lanes(dot, plan.lanes);
  if ((threadIdx.x & (plan.lanes - 1)) == 0)
    dots.parts[slot * dots.chunks + chunk] = live ? dot : 0;
}

struct WriteDot {
  DotParts parts;
  void* dots;
  DType dtype;

  __device__ void operator()(int64_t slot) const {
    store_float(dots, slot, dtype, parts.sum(slot));
  }
};

template <typename T, int kWidth, bool kWeighted, bool kDots, bool kNotesWriters>
__global__ void __launch_bounds__(kChunkThreads)
    spread_kernel(const __grid_constant__ TokenRows p, ChunkPlan plan, DotParts dots) {
  using Values = Chunk<T, kWidth>;
  const Lane<T, kWidth> lane(plan, p.width);
  enter_kernel();
  if (lane.row >= p.token_count) return;
  const Values token = lane.load(p.tokens.row<T>(lane.row));
  T* out = static_cast<T*>(p.out);
  visit_slots<kDots ? 2 : 4, kDots>(
      p, lane, p.slots.rows, p.slots.of(lane.row), [&](int64_t slot, int64_t row, const Values& y) {
        const bool live = p.slots.live(row);
        if constexpr (kDots) post_dot(dots, plan, lane.chunk, slot, live, token, y);
        if (kNotesWriters && lane.chunk == 0) p.note_writer(slot, row);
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

// `token` is this lane's share of its token if `kDots` or `p.accumulate`, else zeros.
template <bool kDots, int kAhead, typename T, int kWidth>
__device__ __forceinline__ void collect(const TokenRows& p, const ChunkPlan& plan,
                                        const DotParts& dots, const Lane<T, kWidth>& lane,
                                        const Chunk<T, kWidth>& token, IndexView slot_rows,
                                        Range slots) {
  using Values = Chunk<T, kWidth>;
  Accumulator<T> sums[kChunkVectors][kWidth] = {};
  const auto add = [&](int64_t slot, int64_t row, const Values& y) {
    const bool live = p.slots.live(row);
    if constexpr (kDots) post_dot(dots, plan, lane.chunk, slot, live, token, y);
    if (!live) return static_cast<void>(p.slots.skipped(slot, row));
    const float weight = p.slots.weight(slot);
#pragma unroll
    for (int v = 0; v < kChunkVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[v][i] += y.at(v, i) * weight;
    }
  };
  visit_slots<kAhead, true>(p, lane, slot_rows, slots, add);
  const auto total = [&](int v, int i) { return kDots ? sums[v][i] : token.at(v, i) + sums[v][i]; };
  lane.store(Values::from(total), static_cast<T*>(p.out) + lane.row * p.out_stride);
}

template <typename T, int kWidth, bool kDots, int kAhead>
__global__ void __launch_bounds__(kChunkThreads)
    collect_kernel(const __grid_constant__ TokenRows p, ChunkPlan plan, DotParts dots) {
  const Lane<T, kWidth> lane(plan, p.width);
  enter_kernel();
  if (lane.row >= p.token_count) return;
  const Range slots = p.slots.of(lane.row);
  if (p.accumulate && slots.size() == 0) return;
  const auto token = lane.load(p.tokens.row<T>(lane.row), kDots || p.accumulate);
  if constexpr (kDots) {
    // No registers are left to load ahead, so ask L2 for the first rows. Eight are slower than
    // four.
    for (int64_t slot = slots.begin; slot < min(slots.end, slots.begin + 4); ++slot) {
      const int64_t row = fetch(p.slots.rows, slot);
      if (p.slots.live(row)) lane.prefetch(p.routed.row<T>(row));
    }
  }
  collect<kDots, kAhead>(p, plan, dots, lane, token, p.slots.rows, slots);
}

// A chunk has a whole warp here.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kChunkThreads)
    searching_collect_kernel(const __grid_constant__ TokenRows p, ChunkPlan plan,
                             const __grid_constant__ Keys tokens, RankPadding padding) {
  constexpr int kAhead = 4;
  __shared__ int64_t found_by_warp[kChunkThreads / kWarp][kSearchedPairs];
  int64_t* found = found_by_warp[threadIdx.x / kWarp];
  const int place = threadIdx.x % kWarp;
  const Lane<T, kWidth> lane(plan, p.width);
  enter_kernel();
  if (lane.row >= p.token_count) return;
  const auto token = lane.load(p.tokens.row<T>(lane.row), p.accumulate);
  const int pairs = tokens.pairs.get();
  int count = 0;
  for (int first = 0; first < pairs; first += kAhead * kWarp) {
    int64_t owners[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      owners[i] = fetch(tokens.values, min(first + i * kWarp + place, pairs - 1));
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int pair = first + i * kWarp + place;
      const bool mine = pair < pairs && owners[i] == lane.row;
      const unsigned finders = __ballot_sync(~0u, mine);
      if (mine) found[count + __popc(finders & ((1u << place) - 1))] = padding.row_of(pair);
      count += __popc(finders);
    }
  }
  __syncwarp();
  if (count > 0 || !p.accumulate) {
    collect<false, kAhead>(p, plan, {}, lane, token, {found, true}, {0, count});
  }
  if (lane.chunk > 0) return;
  for (int pair = lane.row * kWarp + place; pair < pairs; pair += p.token_count * kWarp) {
    tokens.check(pair, tokens.values[pair]);
  }
}

// The most bytes that one access may move.
int access_bytes(const TokenRows& p) {
  const int size = p.element_bytes;
  return widest_access(p.tokens.data, p.tokens.stride * size, p.routed.data, p.routed.stride * size,
                       p.out, p.out_stride * size, p.width * size);
}

template <typename Kernel>
DotParts launch_move(const Gpu& gpu, Kernel kernel, const TokenRows& p, int64_t vectors_per_row) {
  const ChunkPlan plan(vectors_per_row);
  const int64_t slots = p.dots == nullptr ? 0 : p.slots.count;
  const int64_t chunks = plan.chunks.value;
  const DotParts parts{slots > 0 ? gpu.allocate<float>(slots * chunks) : nullptr, chunks};
  launch(gpu, kernel, plan.blocks(p.token_count), kChunkThreads, p, plan, parts);
  return parts;
}

void launch_dots(const Gpu& gpu, const TokenRows& p, const DotParts& parts) {
  if (p.dots != nullptr)
    launch_each(gpu, p.slots.count, WriteDot{parts, p.dots, p.slots.weight_dtype});
}

// Copies whatever the rows hold, in the widest units that fit.
void launch_plain_spread(const Gpu& gpu, TokenRows p) {
  dispatch_int<1, 2, 4, 8, 16>(access_bytes(p), [&]<int kBytes>() {
    for (int64_t* count : {&p.width, &p.tokens.stride, &p.out_stride}) {
      *count = *count * p.element_bytes / kBytes;
    }
    const auto kernel = p.writers != nullptr ? spread_kernel<Bits<kBytes>, 1, false, false, true>
                                             : spread_kernel<Bits<kBytes>, 1, false, false, false>;
    launch_move(gpu, kernel, p, p.width);
  });
}

template <typename Body>
void dispatch_collect(const TokenRows& p, const Body& body) {
  dispatch_float_or_double(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(access_bytes(p) == kVectorBytes,
                       [&]<int kWidth>() { body.template operator()<T, kWidth>(); });
  });
}

}  // namespace

void launch_spread(const Gpu& gpu, const TokenRows& p) {
  if (p.slots.weights == nullptr) return launch_plain_spread(gpu, p);
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(access_bytes(p) == kVectorBytes, [&]<int kWidth>() {
      const auto kernel = p.dots != nullptr      ? spread_kernel<T, kWidth, true, true, true>
                          : p.writers != nullptr ? spread_kernel<T, kWidth, true, false, true>
                                                 : spread_kernel<T, kWidth, true, false, false>;
      launch_dots(gpu, p, launch_move(gpu, kernel, p, p.width / kWidth));
    });
  });
}

void launch_check_written(const Gpu& gpu, const CheckWritten& check) {
  launch_each(gpu, check.p.slots.row_count, check);
}

DotParts launch_collect_in_parts(const Gpu& gpu, const TokenRows& p) {
  DotParts parts;
  dispatch_collect(p, [&]<typename T, int kWidth>() {
    constexpr bool kTakesWeights = !std::is_same_v<T, double>;
    // Loading several slots ahead takes registers, which pays only for plain sums of several.
    const auto kernel = p.dots != nullptr ? collect_kernel<T, kWidth, kTakesWeights, 1>
                        : p.slots.count < 3 * p.token_count ? collect_kernel<T, kWidth, false, 1>
                                                            : collect_kernel<T, kWidth, false, 4>;
    parts = launch_move(gpu, kernel, p, p.width / kWidth);
  });
  return parts;
}

void launch_collect(const Gpu& gpu, const TokenRows& p) {
  launch_dots(gpu, p, launch_collect_in_parts(gpu, p));
}

void launch_searching_collect(const Gpu& gpu, const TokenRows& p, const Keys& tokens,
                              const RankPadding& padding) {
  dispatch_collect(p, [&]<typename T, int kWidth>() {
    const ChunkPlan plan(std::max<int64_t>(p.width / kWidth, kWarp * kChunkVectors));
    launch(gpu, searching_collect_kernel<T, kWidth>, plan.blocks(p.token_count), kChunkThreads, p,
           plan, tokens, padding);
  });
}

}  // namespace oprack
