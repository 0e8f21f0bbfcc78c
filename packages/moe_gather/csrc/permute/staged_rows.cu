#include "permute/staged_rows.h"

#include "oprack/arithmetic.h"
#include "oprack/launch.cuh"
#include "oprack/vector.cuh"

namespace oprack {
namespace {

constexpr int kLanes = 4;  // Of a row.

// A thread reads the pair and the token that have its number, and then adds up that token's pairs.
template <typename T>
__global__ void __launch_bounds__(kStagedRows* kLanes)
    staged_collect_kernel(const __grid_constant__ TokenRows p,
                          const __grid_constant__ Keys tokens) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  using Values = Vector<T, kWidth>;
  __shared__ typename Values::Raw rows[kStagedRows][kLanes];
  __shared__ uint32_t pairs_of[kStagedRows][kStagedRows / kWarp];  // A bit for each.
  const int row = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int64_t column = (int64_t{blockIdx.x} * kLanes + lane) * kWidth;
  if (lane < kStagedRows / kWarp) pairs_of[row][lane] = 0;
  __syncthreads();
  enter_kernel();

  const bool is_pair = row < tokens.pairs.all, is_token = row < p.token_count && column < p.width;
  T* const out = static_cast<T*>(p.out) + row * p.out_stride + column;
  const int64_t owner = is_pair ? fetch(tokens.values, row) : 0;
  const Values pair =
      is_pair && column < p.width ? Values::load(p.routed.row<T>(row) + column) : Values{};
  Values token = is_token ? Values::load(out) : Values{};
  const bool valid = lane == 0 && row < tokens.pairs.get();
  if (valid && in_range(owner, p.token_count))
    atomicOr(&pairs_of[owner][row / kWarp], 1u << row % kWarp);
  rows[row][lane] = pair.raw;
  __syncthreads();

  uint64_t left = uint64_t{pairs_of[row][1]} << kWarp | pairs_of[row][0];
  if (is_token && left != 0) {
    float sums[kWidth] = {};
    for (; left != 0; left &= left - 1) {
      const Values more{rows[__ffsll(left) - 1][lane]};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] += float(more[i]);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) token[i] = float(token[i]) + sums[i];
    token.store_streaming(out);
  }
  if (valid && blockIdx.x == 0) tokens.check(row, owner);
}

}  // namespace

void launch_staged_collect(const Gpu& gpu, const TokenRows& p, const Keys& tokens) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const int64_t blocks = ceil_div(p.width * sizeof(T), kLanes * kVectorBytes);
    launch(gpu, staged_collect_kernel<T>, blocks, kStagedRows * kLanes, p, tokens);
  });
}

}  // namespace oprack
