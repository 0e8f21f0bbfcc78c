#pragma once

#include "forward/copy_blocks.h"
#include "oprack/parallel_cpu.h"

namespace oprack {

inline void copy_blocks_cpu(const BlockCopy& p) {
  parallel_tasks(p.count, p.longest, [&](int64_t i) {
    const auto [to, from, count] = p.block(i, true);
    for (int64_t j = 0; j < i && !p.gather; ++j) p.check_apart(i, j);
    from ? std::copy_n(from, count, to) : std::fill_n(to, count, 0);
  });
}

}  // namespace oprack
