#include "lookup.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// One thread per output vector, so a bag takes as many threads as its own width needs. Features
// run one after another, which keeps each table's hot rows in cache.
template <int kWidth, int kDepth>
__global__ void __launch_bounds__(kThreads) lookup_kernel(Lookup p, unsigned blocks_per_feature) {
  using Values = Vector<float, kWidth>;
  enter_kernel();
  if (global_thread() == 0) *p.snapshot = *p.hyperparameters;
  const unsigned number = blockIdx.x / blocks_per_feature;
  const Feature feature = p.tables.features[number];
  const int width = feature.width;
  const int64_t job = int64_t{blockIdx.x - number * blocks_per_feature} * kThreads + threadIdx.x;
  const int64_t sample = static_cast<uint64_t>(job) / static_cast<unsigned>(width / kWidth);
  if (sample >= p.batch.size) return;
  const int column = job * kWidth - sample * width;
  const int64_t bag_number = number * p.batch.size + sample;
  const Bag bag = p.batch.bag(bag_number);

  const float* table = p.weights + feature.first_weight + column;
  Values sum;
  bool faulty = bag.repaired || (feature.rows == 0 && bag.end > bag.begin);
  const int64_t end = feature.rows > 0 ? bag.end : bag.begin;
  for (int64_t first = bag.begin; first < end; first += kDepth) {
    const int count = min(end - first, int64_t{kDepth});
    int64_t ids[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) ids[i] = i < count ? p.batch.indices[first + i] : 0;
    Values rows[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      faulty |= !in_range(ids[i], feature.rows);
      if (i < count) rows[i] = Values::load(table + row_for(ids[i], feature.rows) * width);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) sum[c] += rows[i][c];
    }
  }

  const float scale = p.batch.scale(bag);
  const int64_t at = sample * p.tables.total_width + feature.first_column + column;
  const auto write = [&]<typename T>(T* output) {
    Vector<T, kWidth> result;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) result[c] = sum[c] * scale;
    result.store_streaming(output + at);
  };
  if (p.output_dtype == DType::kFloat32) {
    write(static_cast<float*>(p.output));
  } else if (p.output_dtype == DType::kFloat16) {
    write(static_cast<Half*>(p.output));
  } else {
    write(static_cast<BFloat16*>(p.output));
  }
  if (faulty && column == 0) p.audit(bag_number, bag, feature.rows);
}

}  // namespace

void launch_lookup(const Gpu& gpu, const Lookup& p) {
  dispatch_vector<float>(p.tables.quad_aligned, [&]<int kWidth>() {
    // Even an empty batch needs a block, for the snapshot.
    const int64_t blocks_per_feature =
        std::max<int64_t>(1, ceil_div(p.batch.size * (p.tables.max_width / kWidth), kThreads));
    const int64_t blocks = p.tables.feature_count * blocks_per_feature;
    const int depth =
        plan_lookup_depth(p.batch.lookups, p.batch.bags, blocks * kThreads, gpu.sm_count);
    dispatch_int<2, 8>(depth, [&]<int kDepth>() {
      launch(gpu, lookup_kernel<kWidth, kDepth>, blocks, kThreads, p, blocks_per_feature);
    });
  });
}

}  // namespace oprack
