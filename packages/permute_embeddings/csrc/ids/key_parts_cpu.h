#pragma once

#include "ids/key_parts.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

template <typename Index>
void key_parts_cpu(const KeyParts& parts, const Index* lengths) {
  parallel_each(
      parts.jobs(), std::min<int64_t>(parts.batch, KeyParts::kBags) / 4, [&](int64_t job) {
        if (const int64_t output = job - parts.picks.inputs(); output >= 0) {
          const int64_t input = parts.picks[output];
          if (input < 0) return parts.picks.report(output);
          const Range from = parts.bags_of(input);
          std::copy_n(lengths + from.begin, from.size(),
                      static_cast<Index*>(parts.permuted.data) + parts.bags_of(output).begin);
          return;
        }
        const Range bags = parts.bags_of(job);
        std::make_unsigned_t<Index> longest = 0;
        uint64_t total = 0;
        vectorized([&] {
          uint64_t sum = 0;
          decltype(longest) most = 0;
          for (int64_t i = bags.begin; i < bags.end; ++i) {
            sum += lengths[i];
            most = std::max<decltype(most)>(most, lengths[i]);
          }
          total = sum, longest = most;
        });
        parts.totals[job] = total;
        if (in_range(static_cast<Index>(longest), parts.lengths.limit + 1)) return;
        for (int64_t i = bags.begin; i < bags.end; ++i) parts.lengths.accept(i, lengths[i]);
      });
}

}  // namespace oprack
