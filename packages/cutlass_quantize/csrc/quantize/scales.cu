// Each block finds the maxima of its part of the input, and a second kernel joins them.
#include "oprack/codecs/fp8.cuh"
#include "oprack/launch.cuh"
#include "quantize/scales.h"

namespace oprack {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;
constexpr int kBlocksPerSm = 6;

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) tensor_amax_kernel(FindScales p, float* maxima) {
  using Input = Vector<T, kWidth>;
  enter_kernel();
  const T* values = p.input.row<T>(0);
  const int64_t count = p.counted_rows() * p.input.width, vectors = count / kWidth;
  const int64_t step = int64_t{gridDim.x} * kThreads,
                left_over = vectors * kWidth + global_thread();
  float amax = left_over < count ? magnitude(Vector<T, 1>::load(values + left_over)) : 0;
  for (int64_t first = global_thread(); first < vectors; first += kInFlight * step) {
    Input loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < vectors) loaded[i] = Input::load(values + (first + i * step) * kWidth);
    }
#pragma unroll
    for (const Input& input : loaded) amax = fmaxf(amax, magnitude(input));
  }
  amax = largest_in_group(amax, kThreads);
  if (threadIdx.x == 0) maxima[blockIdx.x] = amax;
}

// A block has 32 vectors of columns, and each of its warps takes every so many rows.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    column_amax_kernel(FindScales p, float* maxima, int parts) {
  using Input = Vector<T, kWidth>;
  constexpr int kWarps = kThreads / kWarp, kColumns = kWarp * kWidth;
  __shared__ float by_warp[kWarps][kColumns];
  enter_kernel();
  const int warp = threadIdx.x / kWarp, part = blockIdx.x % parts;
  const int64_t left = int64_t{blockIdx.x / parts} * kColumns, step = parts * kWarps;
  const int in_block = threadIdx.x % kWarp * kWidth;
  const int64_t rows = left + in_block < p.input.width ? p.counted_rows() : 0;
  float amax[kWidth] = {};
  for (int64_t first = part * kWarps + warp; first < rows; first += kInFlight * step) {
    Input loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = first + i * step;
      if (row < rows) loaded[i] = Input::load(p.input.row<T>(row) + left + in_block);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kWidth; ++i) {
      const float value = loaded[i / kWidth][i % kWidth];
      amax[i % kWidth] = fmaxf(amax[i % kWidth], fabsf(value));
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) by_warp[warp][in_block + i] = amax[i];
  __syncthreads();
  if (threadIdx.x >= kColumns || left + threadIdx.x >= p.input.width) return;
  float most = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) most = fmaxf(most, by_warp[i][threadIdx.x]);
  maxima[(left + threadIdx.x) * parts + part] = most;
}

__global__ void __launch_bounds__(kThreads)
    set_scales_kernel(FindScales p, const float* maxima, int64_t count, int parts, int group_size) {
  enter_kernel();
  const int64_t i = global_thread() / group_size;
  const int lane = threadIdx.x % group_size;
  float amax = 0;
  for (int part = lane; i < count && part < parts; part += group_size) {
    amax = fmaxf(amax, maxima[i * parts + part]);
  }
  amax = largest_in_group(amax, group_size);
  if (i < count && lane == 0) p.set(i, amax);
}

}  // namespace

void launch_find_scales(const Gpu& gpu, const FindScales& p) {
  const int64_t count = p.by_column ? p.input.width : 1, most = kBlocksPerSm * gpu.sm_count;
  if (count == 0) return;
  dispatch_float(p.input_dtype, [&]<typename T>() {
    const bool aligned =
        p.by_column ? p.input.vectorizable<T>() : aligned_to(kVectorBytes, p.input.data);
    dispatch_vector<T>(aligned, [&]<int kWidth>() {
      const int64_t across = ceil_div(count, kWarp * kWidth);
      const int64_t loads =
          p.by_column ? p.input.rows * kWarp : p.input.rows * p.input.width / kWidth;
      const int parts = clamp(ceil_div(loads, kThreads * kInFlight), 1, ceil_div(most, across));
      float* maxima = gpu.allocate<float>(count * parts);
      if (p.by_column) {
        launch(gpu, column_amax_kernel<T, kWidth>, across * parts, kThreads, p, maxima, parts);
      } else {
        launch(gpu, tensor_amax_kernel<T, kWidth>, parts, kThreads, p, maxima);
      }
      const int group_size = power_of_two_within(parts, 1, kThreads);
      launch(gpu, set_scales_kernel, ceil_div(count * group_size, kThreads), kThreads, p, maxima,
             count, parts, group_size);
    });
  });
}

}  // namespace oprack
