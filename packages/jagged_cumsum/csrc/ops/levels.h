// Reads the list of offsets of a jagged tensor.
#pragma once

#include "copy/layouts.h"
#include "oprack/ops/call.h"

namespace oprack {

// `rows` bounds the last level's offsets.
inline Levels levels_of(Call& call, const std::vector<Tensor>& offsets, const char* name,
                        Sizes max_lengths, int64_t rows, const char* bad_offset) {
  Levels levels{.depth = static_cast<int>(offsets.size()), .bad_offset = call.errors(bad_offset)};
  int64_t children = rows;
  uint64_t slots = 1;  // It can wrap only where the dense tensor is empty or cannot be allocated.
  for (int l = levels.depth - 1; l >= 0; --l) {
    const IndexView view = call.offsets(offsets[l], name);
    if (l + 1 < levels.depth) slots *= max_lengths[l];
    const int64_t nodes = offsets[l].numel() - 1;
    levels.level[l] = {view, nodes, children, max_lengths[l], static_cast<int64_t>(slots)};
    levels.most_nodes = std::max(levels.most_nodes, nodes);
    children = nodes;
  }
  return levels;
}

inline void check_depth(const Call& call, const std::vector<Tensor>& offsets, const char* name) {
  call.check(!offsets.empty() && offsets.size() <= Levels::kMost, name, " must hold 1 to ",
             Levels::kMost, " tensors, but holds ", offsets.size());
}

}  // namespace oprack
