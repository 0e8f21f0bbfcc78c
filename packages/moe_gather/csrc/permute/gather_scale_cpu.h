#pragma once

#include "oprack/parallel_cpu.h"
#include "permute/gather_scale.h"

namespace oprack {

template <typename T>
void gather_scale_cpu(const GatherScale& p, T* out) {
  const int64_t width = p.x.width, valid = p.routing.pairs.get();
  std::fill(out + valid * width, out + p.routing.pairs.all * width, T(0.0f));
  parallel_each(valid, width, [&](int64_t pair) {
    int64_t token, expert;
    if (!p.routing.read(pair, token, expert)) return;
    const float score = load_score(p.scores, token, expert);
    const T* x = p.x.row<T>(token);
    T* row = out + pair * width;
    for (int64_t i = 0; i < width; ++i) row[i] = static_cast<float>(x[i]) * score;
  });
}

}  // namespace oprack
