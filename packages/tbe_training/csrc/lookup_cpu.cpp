#include <cstring>

#include "lookup.h"
#include "oprack/parallel.h"
#include "oprack/simd.h"
#include "owners_cpu.h"
#include "rows_cpu.h"

namespace oprack {
namespace {

constexpr int64_t kTask = 512;  // Bags or positions.

// One feature's rows, read in the order of the ids.
class RowReader {
 public:
  RowReader(const Lookup& p, uint32_t feature)
      : p_(p),
        feature_(feature),
        table_(p.tables.first_row_of(p.tables.features[feature])),
        rows_(p.tables.features[feature].rows),
        bytes_(p.tables.features[feature].width * float_bytes(p.tables.dtype)) {}

  // A row that will soon be read, unless the feature ends before it.
  const char* after(int64_t position) const {
    const int64_t id = p_.batch.indices[std::min(position + kFetchAhead, p_.batch.lookups - 1)];
    return table_ + (in_range(id, rows_) ? id : 0) * bytes_;
  }

  // Null if the table has no such row.
  const char* at(int64_t position) const {
    const IndexView& ids = p_.batch.indices;
    if (in_range(ids[position], rows_)) [[likely]] {
      return table_ + ids[position] * bytes_;
    }
    p_.audit_id(position, feature_);
    return nullptr;
  }

 private:
  const Lookup& p_;
  uint32_t feature_;
  const char* table_;
  int64_t rows_, bytes_;
};

void pool_bags(const Lookup& p, Range bags, float* sum) {
  for (int64_t number = bags.begin; number < bags.end; ++number) {
    const uint32_t slice = p.batch.slice_of(number);
    const Feature feature = p.tables.features[p.batch.feature_of(slice)];
    const RowReader rows(p, p.batch.feature_of(slice));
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
        if (const char* row = rows.at(i))
          addends[count++] = {row, rows.after(i), p.batch.sample_weight(i)};
      }
      add_rows(sum, {addends, count}, p.tables.dtype, feature.width,
               [](float value) { return value; });
    }
    const float scale = p.batch.scale(bag);
    write_row(output, p.output_dtype, feature.width, [&](int64_t c) { return sum[c] * scale; });
  }
}

void gather_rows(const Lookup& p, const Owners& owners, Range positions, float* values) {
  const int64_t width = p.tables.max_width;
  std::memset(p.output_at(positions.begin * width), 0,
              (positions.end - positions.begin) * width * float_bytes(p.output_dtype));
  owners.each(positions, [&](uint32_t bag, Range range) {
    const RowReader rows(p, p.batch.slice_of(bag));
    for (int64_t i = range.begin; i < range.end; ++i) {
      const char* row = rows.at(i);
      if (!row) continue;
      fetch_row(rows.after(i), width * float_bytes(p.tables.dtype));
      read_row(row, p.tables.dtype, width, [&](int64_t c, float value) { values[c] = value; });
      write_row(p.output_at(i * width), p.output_dtype, width,
                [&](int64_t c) { return values[c]; });
    }
  });
}

// Calls `body(range, a row of scratch)` on pieces of [0, count).
template <typename Body>
void in_tasks(const Lookup& p, int64_t count, const Body& body) {
  if (count == 0) return;
  const int64_t cost = (1 + p.batch.lookups / count) * p.tables.max_width;
  parallel_with_scratch<float>(
      count, clamp(count / 64, 1, kTask), cost, p.tables.max_width,
      [&](Range range, float* scratch) { vectorized([&] { body(range, scratch); }); });
}

}  // namespace

void lookup_cpu(const Lookup& p) {
  if (p.batch.pooling != Pooling::kNone) {
    in_tasks(p, p.batch.bags, [&](Range bags, float* sum) { pool_bags(p, bags, sum); });
  } else {
    for (int64_t bag = 0; bag < p.batch.bags; ++bag) p.audit_offsets(bag);
    const Owners owners(p.batch);
    in_tasks(p, p.batch.lookups,
             [&](Range positions, float* values) { gather_rows(p, owners, positions, values); });
  }
  for (int i = 0; i < p.snapshot.count; ++i) p.snapshot.take(i);
}

}  // namespace oprack
