// Plans rank blocks on a call's device.
#pragma once

#include "oprack/call.h"
#include "rank_blocks.h"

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

// `blocks` needs its counts, its sizes and, if they are wanted, its totals.
inline RankBlocks plan_rank_blocks(Call& call, RankBlocks blocks) {
  blocks.negative = call.errors("element {0} of token_counts is negative: {1}");
  blocks.too_many =
      call.errors(blocks.padded ? "token_counts[{1}] adds up to more than a rank's {0} rows"
                                : "token_counts adds up to more than the {0} rows");
  blocks.by_rank = call.scratch<int64_t>(blocks.blocks() + blocks.chosen_blocks() + 2);
  blocks.by_expert = blocks.by_rank + blocks.blocks() + 1;
  call.run([&] { blocks.plan(OneThread{}); },
           [&](const auto& gpu) { launch_rank_blocks(gpu, blocks); });
  return blocks;
}

}  // namespace oprack
