#include <vector>

#include "lookup.h"
#include "oprack/dispatch.h"
#include "oprack/parallel.h"

namespace oprack {
namespace {

template <typename T>
void pool_bags(const Lookup& p, int64_t first_bag, int64_t last_bag) {
  std::vector<float> buffer(p.tables.max_width);
  float* __restrict sum = buffer.data();
  for (int64_t number = first_bag; number < last_bag; ++number) {
    const Feature feature = p.tables.features[number / p.batch.size];
    const Bag bag = p.batch.bag(number);
    std::fill_n(sum, feature.width, 0.0f);
    bool faulty = bag.repaired;
    for (int64_t i = bag.begin; i < bag.end; ++i) {
      const int64_t id = p.batch.indices[i];
      faulty |= !in_range(id, feature.rows);
      if (feature.rows == 0) continue;
      const float* row =
          p.weights + feature.first_weight + row_for(id, feature.rows) * feature.width;
      for (int64_t c = 0; c < feature.width; ++c) sum[c] += row[c];
    }
    const float scale = p.batch.scale(bag);
    T* output = static_cast<T*>(p.output) + number % p.batch.size * p.tables.total_width +
                feature.first_column;
    for (int64_t c = 0; c < feature.width; ++c) output[c] = sum[c] * scale;
    if (faulty) p.audit(number, bag, feature.rows);
  }
}

}  // namespace

void lookup_cpu(const Lookup& p) {
  *p.snapshot = *p.hyperparameters;
  if (p.batch.bags == 0) return;
  const int64_t cost = (1 + p.batch.lookups / p.batch.bags) * p.tables.max_width;
  dispatch_float(p.output_dtype, [&]<typename T>() {
    parallel_ranges(p.batch.bags, cost,
                    [&](int64_t begin, int64_t end) { pool_bags<T>(p, begin, end); });
  });
}

}  // namespace oprack
