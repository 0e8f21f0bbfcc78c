#include "permute/gather_scale.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "permute/gather_plan.h"
#include "routing/scores.h"

namespace oprack {
namespace {

constexpr int kVectors = 2;  // Of each lane.

// A block moves the same chunk of `blockDim.x / lanes` adjacent output rows.
template <typename T, int kWidth>
__global__ void gather_scale_kernel(GatherScale p, GatherPlan plan, unsigned row_blocks, T* out) {
  using Values = Vector<T, kWidth>;
  const auto [chunk, row_block] = plan.locate(blockIdx.x, row_blocks);
  const int64_t pair = (row_block * blockDim.x + threadIdx.x) >> (__ffs(plan.lanes) - 1);
  const int step = plan.lanes * kWidth;
  const int64_t first = chunk * step * kVectors + (threadIdx.x & (plan.lanes - 1)) * kWidth;
  enter_kernel();
  if (pair >= p.routing.pairs.all) return;

  Values values[kVectors];
  float score = 0;
  if (int64_t token, expert; pair < p.routing.pairs.get() && p.routing.read(pair, token, expert)) {
    const T* x = p.x.row<T>(token) + first;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (first + v * step < p.x.width) values[v] = Values::load(x + v * step);
    }
    score = load_score(p.scores, token, expert);
  }
  out += pair * p.x.width + first;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (first + v * step >= p.x.width) break;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[v][i] = static_cast<float>(values[v][i]) * score;
    values[v].store_streaming(out + v * step);
  }
}

}  // namespace

void launch_gather_scale(const Gpu& gpu, const GatherScale& p, void* out) {
  constexpr int kThreads = 128;
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(p.x.vectorizable<T>(), [&]<int kWidth>() {
      const GatherPlan plan =
          plan_gather(p.routing.pairs.all, p.routing.tokens, p.x.width / kWidth, kVectors);
      const int64_t row_blocks = ceil_div(p.routing.pairs.all, kThreads / plan.lanes);
      launch(gpu, gather_scale_kernel<T, kWidth>, row_blocks * plan.chunks_per_row, kThreads, p,
             plan, row_blocks, static_cast<T*>(out));
    });
  });
}

}  // namespace oprack
