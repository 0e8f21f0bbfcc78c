// Many tokens can go to cuBLAS, a slab of each operand at a time, upconverted to bf16.
#pragma once

#include <optional>

#include "gemm/shape.h"

namespace oprack {

inline constexpr int64_t kMostExtraBytes = 60'000'000;  // That a portable GEMM allocates.

struct SlabPlan {
  int tokens, channels;
  int64_t x_bytes, w_bytes, product_bytes;
};

// cuBLAS has instructions that are quicker than mma.sync on sm_90 and sm_100. On sm_89 and sm_120,
// mma.sync multiplies FP8 at twice the rate of bf16, and on all of them INT8. With `direct`, cuBLAS
// writes the output itself.
inline std::optional<SlabPlan> plan_slabs(const GemmShape& shape, int arch, int sm_count,
                                          bool direct) {
  const Operands operands = shape.policies.operands;
  const bool native_fp8 = arch == 89 || arch >= 120;
  const bool pays = shape.policies == kBf16Int4 || (operands == kFp8Operands && !native_fp8);
  if (!pays || shape.policies.scales_blocks() || shape.groups != 1 || shape.uneven) return {};
  if (shape.k == 0 || shape.k % 16 != 0) return {};

  const int64_t x_row_bytes = operands.x == Element::kFp8 ? 2 * shape.k : 0;
  const int64_t most = std::min<int64_t>(kMostExtraBytes / 2 / (x_row_bytes + 1) / 128 * 128, 2048);
  if (most < 512 || shape.m < 512) return {};
  const int64_t tokens = round_up(ceil_div(shape.m, ceil_div(shape.m, most)), 128);
  const int sum_bytes = direct ? 0 : 4;
  // A slab should be whole waves of tiles of 128 tokens by 256 channels.
  const int64_t wave = std::max<int64_t>(sm_count / (tokens / 128), 1) * 256;
  const int64_t room =
      (kMostExtraBytes - tokens * x_row_bytes) / (2 * shape.k + sum_bytes * tokens);
  const int64_t channels = std::min(room >= wave ? room / wave * wave : room / 256 * 256, shape.n);
  if (channels < 1024) return {};
  return SlabPlan{int(tokens), int(channels), tokens * x_row_bytes, channels * shape.k * 2,
                  tokens * channels * sum_bytes};
}

}  // namespace oprack
