#include "quantize_rows.h"

#include "oprack/fp8.cuh"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

// `threads_per_row` threads share a row: part of a warp, or whole warps. What does not fit their
// registers is read twice.
template <typename T, int kWidth, int kHeld, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(1024) quantize_rows_kernel(QuantizeRows p, int threads_per_row) {
  using Input = Vector<T, kWidth>;
  __shared__ float warp_amax[kWarp];
  enter_kernel();
  const int lane = threadIdx.x & (threads_per_row - 1);
  const int64_t row = global_thread() >> (__ffs(threads_per_row) - 1);
  const int64_t width = row < p.input.rows ? p.input.width : 0;
  const T* input = p.input.row<T>(row);
  const int first = lane * kWidth;
  const int step = threads_per_row * kWidth;

  Input held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < width) held[i] = Input::load(input + first + i * step);
  }
  float amax = 0;
#pragma unroll 2
  for (int64_t at = first + kHeld * step; at < width; at += step) {
    amax = fmaxf(amax, magnitude(Input::load(input + at)));
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) amax = fmaxf(amax, magnitude(held[i]));

  // Magnitudes order as their bits do, which lets one instruction reduce a whole warp.
  if (threads_per_row < kWarp) {
    amax = reduce_lanes(amax, threads_per_row, [](float a, float b) { return fmaxf(a, b); });
  } else {
    amax = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(amax)));
  }
  if (threads_per_row > kWarp) {
    warp_amax[threadIdx.x / kWarp] = amax;
    __syncthreads();
    const int peer = (threadIdx.x - lane) / kWarp + (lane & (threads_per_row / kWarp - 1));
    amax = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(warp_amax[peer])));
  }
  if (row >= p.input.rows) return;
  const float scale = p.scale_for(amax);
  if (lane == 0) p.scales[row] = scale;

  uint8_t* output = p.output + row * width;
  const auto write_row = [&](auto divide) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * step < width) {
        quantize<kFormat>(held[i], divide).store(output + first + i * step);
      }
    }
#pragma unroll 1
    for (int64_t at = first + kHeld * step; at < width; at += step) {
      quantize<kFormat>(Input::load(input + at), divide).store(output + at);
    }
  };
  if (amax < 1e30f) {
    // A product and one Newton step round as the division does, at a third of its cost, as long
    // as nothing overflows. The signs are arranged to keep -0.
    const float reciprocal = 1.0f / scale;
    write_row([=](float x) {
      const float estimate = x * reciprocal;
      return fmaf(-fmaf(estimate, scale, -x), reciprocal, estimate);
    });
  } else {
    write_row([=](float x) { return x / scale; });
  }
}

}  // namespace

void launch_quantize_rows(const Gpu& gpu, const QuantizeRows& p) {
  dispatch_float(p.input_dtype, [&]<typename T>() {
    dispatch_vector<T>(p.input.vectorizable<T>(), [&]<int kWidth>() {
      const QuantizePlan plan = plan_quantize(p.input.rows, p.input.width / kWidth, gpu.sm_count);
      dispatch_int<4, 8>(plan.held, [&]<int kHeld>() {
        const auto kernel = p.output_dtype == DType::kE4M3
                                ? quantize_rows_kernel<T, kWidth, kHeld, __NV_E4M3>
                                : quantize_rows_kernel<T, kWidth, kHeld, __NV_E5M2>;
        launch(gpu, kernel, ceil_div(p.input.rows, plan.threads / plan.threads_per_row),
               plan.threads, p, plan.threads_per_row);
      });
    });
  });
}

}  // namespace oprack
