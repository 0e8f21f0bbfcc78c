#pragma once

#include "routing/rank_blocks.h"

namespace oprack {

struct OneThread {
  template <typename Body>
  void each(int64_t count, const Body& body) const {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
  bool any(bool flag) const { return flag; }
  template <typename Value>
  void prefix_sums(int64_t count, int64_t* sums, const Value& value) const {
    sums[0] = 0;
    for (int64_t i = 0; i < count; ++i) sums[i + 1] = sums[i] + value(i);
  }
};

inline void rank_blocks_cpu(const RankBlocks& blocks) { blocks.sum(OneThread{}); }

}  // namespace oprack
