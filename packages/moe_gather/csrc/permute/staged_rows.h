// A scatter of so few rows that a block can hold some columns of them all. It reads the rows beside
// their indices, where a search must read the indices first.
#pragma once

#include "pairs/token_rows.h"

namespace oprack {

inline constexpr int kStagedRows = 64;

inline bool can_stage_rows(const TokenRows& p, const RankPadding& padding) {
  const int size = p.element_bytes;
  return padding.ranks == 1 && p.accumulate && p.dtype != DType::kFloat64 && p.token_count > 0 &&
         std::max(p.slots.count, p.token_count) <= kStagedRows && p.width > 0 &&
         aligned_to(kVectorBytes, p.out, p.out_stride * size, p.routed.data, p.routed.stride * size,
                    p.width * size);
}

void launch_staged_collect(const Gpu& gpu, const TokenRows& problem, const Keys& tokens);

}  // namespace oprack
