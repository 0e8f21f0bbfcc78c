#include "quantize/dequantize_int4.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

// A thread writes a vector, or a byte's two values where rows do not split into vectors.
template <typename T, int kWidth>
struct DequantizeJob {
  static constexpr int kColumns = std::max(kWidth, 2);
  DequantizeInt4 p;

  __device__ void operator()(int64_t i) const {
    const int64_t across = ceil_div(p.width, kColumns), row = i / across;
    const int column = i % across * kColumns;
    T* to = static_cast<T*>(p.output) + row * p.width + column;
    if constexpr (kWidth == 1) {
      p.read(row, column, min(p.width - column, int64_t{2}), [&](int j, float x) { to[j] = x; });
    } else {
      Vector<T, kWidth> values;
      p.read(row, column, kWidth, [&](int j, float x) { values[j] = x; });
      values.store_streaming(to);
    }
  }
};

}  // namespace

void launch_dequantize_int4(const Gpu& gpu, const DequantizeInt4& p) {
  dispatch_float(p.output_dtype, [&]<typename T>() {
    dispatch_vector<T>(aligned_to(kVectorBytes, p.width * sizeof(T)), [&]<int kWidth>() {
      using Job = DequantizeJob<T, kWidth>;
      launch_each(gpu, p.packed.rows * ceil_div(p.width, Job::kColumns), Job{p});
    });
  });
}

}  // namespace oprack
