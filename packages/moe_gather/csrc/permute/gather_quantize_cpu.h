#pragma once

#include "oprack/codecs/fp8_cpu.h"
#include "permute/gather_quantize.h"

namespace oprack {

template <typename T>
void gather_quantize_cpu(const GatherScale& p, const Fp8Rows& out) {
  quantize_rows_cpu(out, p.routing.pairs.get(), p.routing.pairs.all,
                    [&](int64_t pair, float* floats) {
                      int64_t token, expert;
                      if (!p.routing.read(pair, token, expert)) return;
                      const float score = load_score(p.scores, token, expert);
                      const T* x = p.x.row<T>(token);
                      vectorized([=, width = out.width] {
                        for (int64_t i = 0; i < width; ++i)
                          floats[i] = static_cast<float>(x[i]) * score;
                      });
                    });
}

}  // namespace oprack
