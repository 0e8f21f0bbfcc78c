#include <cstring>

#include "forward/lookup.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"
#include "tables/owners_cpu.h"
#include "tables/row_accessor_cpu.h"

namespace oprack {
namespace {

constexpr int64_t kTask = 512;  // Bags or positions.

// One feature's rows, found in the order of the ids.
template <typename Rows>
class RowFinder {
 public:
  RowFinder(const Lookup& p, const Rows& rows, uint32_t feature)
      : p_(p),
        feature_(feature),
        table_(rows.table(p.tables.features[feature])),
        rows_(p.tables.features[feature].rows) {}

  // A row that will soon be read, unless the feature ends before it.
  const char* after(int64_t position) const {
    const int64_t later = std::min(position + kFetchAhead, p_.batch.lookups - 1);
    const int64_t id = p_.batch.indices[later];
    return table_.find(in_range(id, rows_) ? id : 0, later);
  }

  // Null if the table has no such row.
  const char* at(int64_t position) const {
    const IndexView& ids = p_.batch.indices;
    if (in_range(ids[position], rows_)) [[likely]] {
      return table_.find(ids[position], position);
    }
    p_.audit_id(position, feature_);
    return nullptr;
  }

 private:
  const Lookup& p_;
  uint32_t feature_;
  typename Rows::Table table_;
  int64_t rows_;
};

template <typename Rows>
void pool_bags(const Lookup& p, const Rows& rows, Range bags, float* sum) {
  for (int64_t number = bags.begin; number < bags.end; ++number) {
    const uint32_t slice = p.batch.slice_of(number);
    const Feature feature = p.tables.features[p.batch.feature_of(slice)];
    const RowFinder finder(p, rows, p.batch.feature_of(slice));
    const Bag bag = p.batch.bag(number);
    if (bag.repaired) p.audit_offsets(number);
    // A feature's outputs lie too far apart for the hardware to follow.
    char* output = p.output_at(p.batch.output_of(number, slice, feature, p.tables.total_width));
    fetch_row(output, feature.width * float_bytes(p.output_dtype));
    std::fill_n(sum, feature.width, 0.0f);
    for (int64_t i = bag.begin; i < bag.end;) {
      Addend addends[kFetchAhead];
      size_t count = 0;
      for (; i < bag.end && count < kFetchAhead; ++i) {
        if (const char* row = finder.at(i))
          addends[count++] = {row, finder.after(i), p.batch.sample_weight(i)};
      }
      add_rows(rows, sum, {addends, count}, feature.width);
    }
    const float scale = p.batch.scale(bag);
    write_row(output, p.output_dtype, feature.width, [&](int64_t c) { return sum[c] * scale; });
  }
}

template <typename Rows>
void gather_rows(const Lookup& p, const Rows& rows, const Owners& owners, Range positions,
                 float* values) {
  const int64_t width = p.tables.max_width;
  std::memset(p.output_at(positions.begin * width), 0,
              (positions.end - positions.begin) * width * float_bytes(p.output_dtype));
  owners.each(positions, [&](uint32_t bag, Range range) {
    const RowFinder finder(p, rows, p.batch.slice_of(bag));
    for (int64_t i = range.begin; i < range.end; ++i) {
      const char* row = finder.at(i);
      if (!row) continue;
      fetch_row(finder.after(i), rows.row_bytes(p.tables.features[0]));
      read_row(rows, row, width, [&](int64_t c, float value) { values[c] = value; });
      write_row(p.output_at(i * width), p.output_dtype, width,
                [&](int64_t c) { return values[c]; });
    }
  });
}

// Calls `body(range, a row of scratch)` on chunks of [0, count).
template <typename Body>
void in_tasks(const Lookup& p, int64_t count, const Body& body) {
  if (count == 0) return;
  const int64_t cost = (1 + p.batch.lookups / count) * p.tables.max_width;
  parallel_with_scratch<float>(
      count, clamp(count / 64, 1, kTask), cost, p.tables.max_width,
      [&](Range range, float* scratch) { vectorized([&] { body(range, scratch); }); });
}

}  // namespace

void lookup_cpu(const Lookup& p, const RowAccessor& accessor) {
  dispatch_rows(accessor, [&](const auto& rows) {
    if (p.batch.pooling != Pooling::kNone) {
      return in_tasks(p, p.batch.bags,
                      [&](Range bags, float* sum) { pool_bags(p, rows, bags, sum); });
    }
    for (int64_t bag = 0; bag < p.batch.bags; ++bag) p.audit_offsets(bag);
    const Owners owners(p.batch);
    in_tasks(p, p.batch.lookups, [&](Range positions, float* values) {
      gather_rows(p, rows, owners, positions, values);
    });
  });
  if (p.bad_count) p.audit_all_padding(0, 1);
  for (int i = 0; i < p.snapshot.count; ++i) p.snapshot.take(i);
}

}  // namespace oprack
