// The forward without pooling: a gather of one row per position. It branches on the rows' format as
// it runs. The accessor's `load_row(rows, floats, row, column)` starts a load, and its
// `unpack_row(rows, floats, row)` comes after all the loads, so that none has to wait for another.
#pragma once

#include "lookup/floats.cuh"
#include "lookup/lanes.h"
#include "lookup/lookup.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace sequence_detail {

constexpr int kThreads = 128;
constexpr int kDepth = 4;

// The row that a position reads, or null if it reads none.
template <typename Rows>
__device__ __forceinline__ typename Rows::Row locate(const Lookup& p, const Rows& rows,
                                                     int64_t position, bool audits) {
  if (position >= p.batch.lookups) return {};
  const int64_t id = p.batch.indices[position];
  if (!p.batch.owned().holds(position)) {
    if (audits) p.audit_padding(position, id);
    return {};
  }
  const uint32_t slice = p.batch.slice_of(p.batch.owner_of(position));
  const Feature& feature = p.tables.features[slice];
  if (!in_range(id, feature.rows)) {
    if (audits) p.audit_id(position, slice);
    return {};
  }
  return rows.table(feature).find(id, position);
}

// A warp takes one span of 32 positions. Each lane finds one row, and then its groups copy them.
template <typename Rows, int kWidth>
__global__ void __launch_bounds__(kThreads)
    sequence_lookup_kernel(const __grid_constant__ Lookup p, const __grid_constant__ Rows rows,
                           RowLanes group) {
  __shared__ typename Rows::Row addresses[kThreads];
  enter_kernel();
  if (blockIdx.x == 0) p.snapshot.take(threadIdx.x);
  for (int64_t bag = global_thread(); bag < p.batch.bags; bag += int64_t{gridDim.x} * kThreads) {
    p.audit_offsets(bag);
  }

  const unsigned block = blockIdx.x / group.spans, span = blockIdx.x % group.spans;
  const int64_t first_position = int64_t{block} * kThreads;
  addresses[threadIdx.x] = locate(p, rows, first_position + threadIdx.x, span == 0);
  __syncwarp();

  const int width = p.tables.max_width;
  const int column = (span * kWarp + (threadIdx.x & (group.lanes - 1))) * kWidth;
  if (column >= width) return;
  const int groups = kWarp >> group.shift;
  int place = threadIdx.x / kWarp * kWarp + (threadIdx.x % kWarp >> group.shift);
  for (int done = 0; done < group.lanes; done += kDepth) {
    Floats<kWidth> loaded[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const auto row = addresses[place + i * groups];
      if (row) load_row(rows, loaded[i], row, column);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i, place += groups) {
      const int64_t position = first_position + place;
      if (position >= p.batch.lookups) return;
      unpack_row(rows, loaded[i], addresses[place]);
      loaded[i].template store<true>(p.output_at(position * width), column, p.output_dtype);
    }
  }
}

}  // namespace sequence_detail

template <typename Rows>
void launch_sequence_lookup(const Gpu& gpu, const Lookup& p, const Rows& rows) {
  using namespace sequence_detail;
  dispatch_vector<float>(p.tables.width_divisor % 4 == 0, [&]<int kWidth>() {
    const RowLanes group(p.tables.max_width / kWidth, kDepth);
    // Without ids, there are still offsets to check and a snapshot to take.
    const int64_t threads = std::max<int64_t>({1, p.batch.lookups, p.batch.bags / 8});
    launch(gpu, sequence_lookup_kernel<Rows, kWidth>, ceil_div(threads, kThreads) * group.spans,
           kThreads, p, rows, group);
  });
}

}  // namespace oprack
