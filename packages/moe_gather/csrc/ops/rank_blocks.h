// Sums rank blocks on a call's device.
#pragma once

#include "oprack/ops/call.h"
#include "routing/rank_blocks_cpu.h"

namespace oprack {

// `blocks` needs its counts, its sizes and, if they are wanted, its totals.
inline RankBlocks sum_rank_blocks(Call& call, RankBlocks blocks) {
  blocks.negative = call.errors("element {0} of token_counts is negative: {1}");
  blocks.too_many =
      call.errors(blocks.padded ? "token_counts[{1}] adds up to more than a rank's {0} rows"
                                : "token_counts adds up to more than the {0} rows");
  blocks.by_rank = call.scratch<int64_t>(blocks.blocks() + blocks.chosen_blocks() + 2);
  blocks.by_expert = blocks.by_rank + blocks.blocks() + 1;
  call.run([&] { rank_blocks_cpu(blocks); },
           [&](const auto& gpu) { launch_rank_blocks(gpu, blocks); });
  return blocks;
}

}  // namespace oprack
