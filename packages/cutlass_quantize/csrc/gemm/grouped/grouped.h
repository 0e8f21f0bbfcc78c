// The Hopper GEMM for experts with many rows. It gathers its tokens, sizes each tile by its
// expert's rows, and can apply an activation and quantize that.
#pragma once

#include "gemm/gemm.h"

namespace oprack::grouped {

// A tile has two halves of 128 channels: gates and their partners, or else adjacent channels.
inline constexpr int kHalf = 128, kChannels = 2 * kHalf;

// Whether the kernel can run this.
inline bool takes(const Gemm& p) {
  const BlockScales& w = p.w_blocks;
  const bool blocks_fit =
      p.x_blocks.depth == 128 && w.rows % 64 == 0 && (!p.gated() || p.activated_width() % 64 == 0);
  const bool layout_fits = !p.w_is_transposed || (p.policies == kBf16 && p.k % 64 == 0);
  const bool has_kernel =
      p.policies == kBf16 || p.policies == kFp8 || (p.policies == kFp8Blocks && blocks_fit);
  return has_kernel && layout_fits && p.groups.sizes.data && p.groups.count > 0 && !p.x_is_e5m2 &&
         !p.w_is_e5m2 && p.k > 0 && p.operands_are_aligned() && p.x.width % kVectorBytes == 0 &&
         p.activated_width() % 8 == 0 && std::max(p.w.rows, p.w.width) <= INT32_MAX - 1024;
}

void launch_gemm(const Gpu& gpu, const Gemm& problem);

}  // namespace oprack::grouped
