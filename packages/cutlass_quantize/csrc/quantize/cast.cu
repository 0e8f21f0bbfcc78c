#include "oprack/arithmetic.h"
#include "oprack/codecs/fp8.cuh"
#include "oprack/launch.cuh"
#include "quantize/cast.h"
#include "quantize/int8.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;
// Vectors for each thread. The rules with a second operand run out of registers at 4.
template <CastRule kRule>
constexpr int kInFlightOf = kRule == kFp8ByColumn || kRule == kInt8OfSiluMul ? 2 : 4;

// Blocks go from the end, where a first pass over the input has left it in L2.
template <CastRule kRule, typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) cast_kernel(Cast p, Divisor width) {
  using Input = Vector<T, kWidth>;
  constexpr int kInFlight = kInFlightOf<kRule>;
  enter_kernel();
  const int64_t count = p.input.rows * p.input.width;
  const auto place = [&](int i) {
    return ((int64_t{gridDim.x - 1 - blockIdx.x} * kInFlight + i) * kThreads + threadIdx.x) *
           kWidth;
  };
  Input inputs[kInFlight], others[kInFlight];
  int64_t columns[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = min(place(i), count - kWidth);  // A branch would make each read wait.
    const int64_t row =
        kRule == kFp8ByTensor || kRule == kInt8ByTensor ? 0 : width.divide(at).quotient;
    columns[i] = at - row * p.input.width;
    inputs[i] = Input::load(p.input.row<T>(row) + columns[i]);
    if (kRule == kInt8OfSiluMul) others[i] = Input::load(p.other.row<T>(row) + columns[i]);
  }
  const float first = p.factor<kRule>(0);
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (place(i) >= count) return;
    Array<float, kWidth> factors, x;
    if constexpr (kRule == kFp8ByColumn) {
      const float* scales = static_cast<const float*>(p.scales) + columns[i];
      std::memcpy(&factors, __builtin_assume_aligned(scales, kWidth > 1 ? kVectorBytes : 4),
                  sizeof(factors));
    }
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      x.values[j] = Cast::rescale<kRule>(inputs[i][j], others[i][j],
                                         kRule == kFp8ByColumn ? factors[j] : first);
    }
    const auto q = gives_int8(kRule) ? to_int8(x) : quantize<__NV_E4M3>(x, std::identity{});
    q.store(p.output + place(i));
  }
}

}  // namespace

void launch_cast(const Gpu& gpu, const Cast& p) {
  dispatch_float(p.input_dtype, [&]<typename T>() {
    dispatch_vector<T>(p.input.vectorizable<T>() && p.other.vectorizable<T>(), [&]<int kWidth>() {
      dispatch_rule(p.rule, [&]<CastRule kRule>() {
        const int64_t blocks =
            ceil_div(p.input.rows * p.input.width, kThreads * kInFlightOf<kRule> * kWidth);
        launch(gpu, cast_kernel<kRule, T, kWidth>, blocks, kThreads, p, Divisor(p.input.width));
      });
    });
  });
}

}  // namespace oprack
