#include "backward/sample_gradient.h"

#include "lookup/lanes.h"
#include "oprack/launch.cuh"
#include "tables/row_accessor.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;
constexpr int kDepth = 4;

// Each lane finds the two rows of one position, and then its group multiplies them.
template <typename Rows, int kWidth>
__global__ void __launch_bounds__(kThreads)
    sample_gradient_kernel(const __grid_constant__ SampleGradient p,
                           const __grid_constant__ Rows rows, RowLanes group) {
  __shared__ SampleGradient::Product products[kThreads];
  enter_kernel();
  const int64_t position = global_thread();
  SampleGradient::Product mine;
  if (p.batch.owned().holds(position)) {
    mine = p.product_of(rows, p.batch.owner_of(position), position);
  }
  products[threadIdx.x] = mine;
  const Hyperparameters h = *p.hyperparameters;
  __syncwarp();

  const int lane = threadIdx.x & (group.lanes - 1);
  float result = 0;
  for (int done = 0; done < group.lanes; done += kDepth) {
    float sums[kDepth] = {};
    for (int column = lane * kWidth; column < p.tables.max_width; column += group.lanes * kWidth) {
      Floats<kWidth> weights[kDepth], gradients[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const auto& product = products[threadIdx.x - lane + done + i];
        if (column >= product.width) continue;
        load_row(rows, weights[i], product.weights, column);
        gradients[i].load(product.gradient, column, p.grad_dtype);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        unpack_row(rows, weights[i], nullptr);
        gradients[i].unpack(p.grad_dtype);
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          sums[i] += weights[i][c] * (h.clips ? h.clipped(gradients[i][c]) : gradients[i][c]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const float sum = sum_groups(sums[i], group.lanes);
      if (lane == done + i) result = sum;
    }
  }
  if (position < p.batch.lookups) p.output[position] = result * mine.scale;
}

}  // namespace

void launch_sample_gradient(const Gpu& gpu, const SampleGradient& p, const RowAccessor& accessor) {
  dispatch_rows(accessor, [&]<typename Rows>(const Rows& rows) {
    dispatch_vector<float>(p.tables.width_divisor % 4 == 0, [&]<int kWidth>() {
      launch(gpu, sample_gradient_kernel<Rows, kWidth>, ceil_div(p.batch.lookups, kThreads),
             kThreads, p, rows, RowLanes(p.tables.max_width / kWidth, kDepth));
    });
  });
}

}  // namespace oprack
