#include "activation/silu_mul.h"

#include "oprack/codecs/fp8_rows.cuh"
#include "pairs/chunks.cuh"

namespace oprack {
namespace {

template <typename T, int kWidth>
__global__ void __launch_bounds__(kChunkThreads)
    silu_mul_kernel(const __grid_constant__ SiluMul p, ChunkPlan plan, T* out) {
  const Lane<T, kWidth> lane(plan, p.x0.width);
  enter_kernel();
  if (lane.row >= p.rows.get()) {
    if (lane.row < p.rows.all) lane.store({}, out + lane.row * p.x0.width);
    return;
  }
  const auto x0 = lane.load(p.x0.row<T>(lane.row)), x1 = lane.load(p.x1.row<T>(lane.row));
  const auto product = [&](int v, int i) { return silu_times(x0.at(v, i), x1.at(v, i)); };
  lane.store(Chunk<T, kWidth>::from(product), out + lane.row * p.x0.width);
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kChunkThreads)
    silu_mul_backward_kernel(const __grid_constant__ SiluMul p, Matrix grad_out, ChunkPlan plan,
                             T* grads) {
  using Values = Chunk<T, kWidth>;
  const Lane<T, kWidth> lane(plan, p.x0.width);
  enter_kernel();
  if (lane.row >= p.rows.all) return;
  const bool valid = lane.row < p.rows.get();
  const Values x0 = lane.load(p.x0.row<T>(lane.row), valid);
  const Values x1 = lane.load(p.x1.row<T>(lane.row), valid);
  const Values g = lane.load(grad_out.row<T>(lane.row), valid);
  grads += 2 * lane.row * p.x0.width;
  const Values first =
      Values::from([&](int v, int i) { return g.at(v, i) * by_x0(x0.at(v, i), x1.at(v, i)); });
  const Values second = Values::from([&](int v, int i) { return g.at(v, i) * by_x1(x0.at(v, i)); });
  lane.store(first, grads);
  lane.store(second, grads + p.x0.width);
}

template <typename T, int kVectorWidth>
struct ProductSource {
  static constexpr int kWidth = kVectorWidth;
  struct Loaded {
    Vector<T, kWidth> x0, x1;
  };
  const T *x0, *x1;

  __device__ __forceinline__ Loaded load(int64_t column) const {
    return {Vector<T, kWidth>::load(x0 + column), Vector<T, kWidth>::load(x1 + column)};
  }
  __device__ __forceinline__ static Array<float, kWidth> values(const Loaded& loaded) {
    Array<float, kWidth> products;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) products.values[i] = silu_times(loaded.x0[i], loaded.x1[i]);
    return products;
  }
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads)
    silu_mul_quant_kernel(const __grid_constant__ SiluMul p, const __grid_constant__ Fp8Rows out) {
  enter_kernel();
  if (blockIdx.x >= p.rows.get()) return zero_row<kWidth>(out, blockIdx.x);
  HeldRow<ProductSource<T, kWidth>> row;
  row.load({p.x0.row<T>(blockIdx.x), p.x1.row<T>(blockIdx.x)}, out.width);
  const float limit = out.limit.get();
  row.write(out, blockIdx.x, 1.0f, row.find_amax(), limit);
}

// Calls `body.operator()<T, kWidth>()` with the widest vector that the inputs and `other` allow.
template <typename Body>
void dispatch_inputs(const SiluMul& p, const Matrix& other, const Body& body) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const bool aligned =
        p.x0.vectorizable<T>() && p.x1.vectorizable<T>() && other.vectorizable<T>();
    dispatch_vector<T>(aligned, [&]<int kWidth>() { body.template operator()<T, kWidth>(); });
  });
}

}  // namespace

void launch_silu_mul(const Gpu& gpu, const SiluMul& p, void* out) {
  dispatch_inputs(p, {}, [&]<typename T, int kWidth>() {
    const ChunkPlan plan(p.x0.width / kWidth);
    launch(gpu, silu_mul_kernel<T, kWidth>, plan.blocks(p.rows.all), kChunkThreads, p, plan,
           static_cast<T*>(out));
  });
}

void launch_silu_mul_quant(const Gpu& gpu, const SiluMul& p, const Fp8Rows& out) {
  dispatch_inputs(p, {}, [&]<typename T, int kWidth>() {
    launch(gpu, silu_mul_quant_kernel<T, kWidth>, p.rows.all, plan_row_threads(out.width / kWidth),
           p, out);
  });
}

void launch_silu_mul_backward(const Gpu& gpu, const SiluMul& p, const Matrix& grad_out,
                              void* grads) {
  dispatch_inputs(p, grad_out, [&]<typename T, int kWidth>() {
    const ChunkPlan plan(p.x0.width / kWidth);
    launch(gpu, silu_mul_backward_kernel<T, kWidth>, plan.blocks(p.rows.all), kChunkThreads, p,
           grad_out, plan, static_cast<T*>(grads));
  });
}

}  // namespace oprack
