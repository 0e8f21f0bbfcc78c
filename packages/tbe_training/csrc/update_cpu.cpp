#include <numeric>
#include <vector>

#include "oprack/parallel.h"
#include "update.h"

namespace oprack {
namespace {

struct Visit {
  int64_t row;
  uint32_t bag;
};

// Sums and applies the runs of `visits`, which are sorted by row.
template <typename Optimizer>
void update_rows(const Update& p, const Visit* visit, const Visit* end) {
  std::vector<float> buffer(p.tables.max_width);
  float* __restrict sum = buffer.data();
  while (visit != end && visit->row != p.total_rows) {
    const int64_t row = visit->row;
    const Feature feature = p.feature_of(visit->bag);
    std::fill_n(sum, feature.width, 0.0f);
    for (; visit != end && visit->row == row; ++visit) {
      const float* gradient = p.gradient_of(visit->bag);
      const float scale = p.scale_of(visit->bag);
      for (int64_t c = 0; c < feature.width; ++c) sum[c] += gradient[c] * scale;
    }
    float state = 0;
    if constexpr (Optimizer::kHasState) {
      const float squares = std::inner_product(sum, sum + feature.width, sum, 0.0f);
      state = p.state[row] = Optimizer::advance(p.state[row], squares / feature.width);
    }
    const float step_size = Optimizer::step_size(*p.hyperparameters, state);
    float* weights = p.weights_of(feature, row);
    for (int64_t c = 0; c < feature.width; ++c) weights[c] -= step_size * sum[c];
  }
}

}  // namespace

// Rows are dealt into buckets by their low bits; each bucket is then sorted and applied alone.
void update_cpu(const Update& p) {
  constexpr int64_t kBuckets = 256;
  const int64_t count = p.batch.lookups;
  std::vector<Visit> visits(count), dealt(count);
  parallel_each(count, 16, [&](int64_t position) {
    const int64_t bag = p.batch.bag_of(position);
    visits[position] = {p.row_of(position, bag), static_cast<uint32_t>(bag)};
  });
  std::vector<int64_t> starts(kBuckets + 2);  // Shifted by one place as `dealt` is filled.
  for (const Visit& visit : visits) ++starts[visit.row % kBuckets + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (const Visit& visit : visits) dealt[starts[visit.row % kBuckets + 1]++] = visit;

  dispatch_optimizer(p.optimizer, [&]<typename Optimizer>() {
    parallel_each(kBuckets, count * p.tables.max_width / kBuckets, [&](int64_t bucket) {
      Visit* begin = dealt.data() + starts[bucket];
      Visit* end = dealt.data() + starts[bucket + 1];
      std::ranges::stable_sort(begin, end, {}, &Visit::row);
      update_rows<Optimizer>(p, begin, end);
    });
  });
}

}  // namespace oprack
