// The forward on the CPU. Of its accessor it asks
//   add_rows(rows, feature, sum, addends), which adds each row times its factor, and
//   decode_row(rows, feature, floats, row).
#pragma once

#include <cstring>

#include "lookup/floats_cpu.h"
#include "lookup/lookup.h"
#include "lookup/owners_cpu.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {
namespace lookup_detail {

inline constexpr int64_t kTask = 512;  // Bags or positions.

// One feature's rows, found in the order of the ids.
template <typename Rows>
class RowFinder {
 public:
  RowFinder(const Lookup& p, const Rows& rows, uint32_t number)
      : feature(p.tables.features[number]),
        p_(p),
        ids_(p.batch.indices),
        last_(p.batch.lookups - 1),
        number_(number),
        table_(rows.table(feature)) {}

  // A row that will soon be read, unless the feature ends before it; or null.
  const char* after(int64_t position) const {
    const int64_t later = std::min(position + kFetchAhead, last_), id = ids_[later];
    if (!in_range(id, feature.rows)) return nullptr;
    return table_.find(id, later);
  }

  // Null if the table has no such row.
  const char* at(int64_t position) const {
    if (in_range(ids_[position], feature.rows)) [[likely]] {
      return table_.find(ids_[position], position);
    }
    p_.audit_id(position, number_);
    return nullptr;
  }

  const Feature feature;

 private:
  const Lookup& p_;
  const IndexView ids_;
  const int64_t last_;
  const uint32_t number_;
  const typename Rows::Table table_;
};

// For bags of one slice.
template <typename Rows>
void pool_bags(const Lookup& p, const Rows& rows, uint32_t slice, Range bags, float* sum) {
  const Batch batch = p.batch;  // A copy, which the stores cannot alias.
  const RowFinder finder(p, rows, batch.feature_of(slice));
  const Feature& feature = finder.feature;
  const auto output_of = [&](int64_t number) {
    return p.output_at(batch.output_of(number, slice, feature, p.tables.total_width));
  };
  for (int64_t number = bags.begin; number < bags.end; ++number) {
    const Bag bag = batch.bag(number);
    if (bag.repaired) p.audit_offsets(number);
    // A feature's outputs lie too far apart for the hardware to follow.
    fetch_row(output_of(std::min(number + 4, bags.end - 1)),
              feature.width * float_bytes(p.output_dtype));
    std::fill_n(sum, feature.width, 0.0f);
    for (int64_t i = bag.begin; i < bag.end;) {
      Addend addends[kFetchAhead];
      size_t count = 0;
      for (; i < bag.end && count < kFetchAhead; ++i) {
        if (const char* row = finder.at(i)) {
          const char* later = finder.after(i);
          addends[count++] = {row, later ? later : row, batch.sample_weight(i)};
        }
      }
      add_rows(rows, feature, sum, {addends, count});
    }
    write_scaled(output_of(number), p.output_dtype, sum, feature.width, batch.scale(bag));
  }
}

template <typename Rows>
void gather_rows(const Lookup& p, const Rows& rows, const Owners& owners, Range positions,
                 float* values) {
  const int64_t width = p.tables.max_width;
  int64_t written = positions.begin;
  const auto zero_until = [&](int64_t end) {
    if (written == end) return;
    std::memset(p.output_at(written * width), 0,
                (end - written) * width * float_bytes(p.output_dtype));
  };
  owners.each(positions, [&](uint32_t bag, Range range) {
    const RowFinder finder(p, rows, p.batch.slice_of(bag));
    const int64_t row_bytes = rows.row_bytes(finder.feature);
    for (int64_t i = range.begin; i < range.end; ++i) {
      const char* row = finder.at(i);
      if (!row) continue;
      if (const char* later = finder.after(i)) fetch_row(later, row_bytes);
      decode_row(rows, finder.feature, values, row);
      zero_until(i);
      write_scaled(p.output_at(i * width), p.output_dtype, values, width, 1);
      written = i + 1;
    }
  });
  zero_until(positions.end);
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

}  // namespace lookup_detail

template <typename Rows>
void lookup_cpu(const Lookup& p, const Rows& rows) {
  using namespace lookup_detail;
  if (p.batch.pooling != Pooling::kNone) {
    in_tasks(p, p.batch.bags, [&](Range bags, float* sum) {
      while (bags.size() > 0) {
        const uint32_t slice = p.batch.slice_of(bags.begin);
        const int64_t end = std::min(bags.end, p.batch.first_bag(slice + 1));
        pool_bags(p, rows, slice, {bags.begin, end}, sum);
        bags.begin = end;
      }
    });
  } else {
    for (int64_t bag = 0; bag < p.batch.bags; ++bag) p.audit_offsets(bag);
    const Owners owners(p.batch);
    in_tasks(p, p.batch.lookups, [&](Range positions, float* values) {
      gather_rows(p, rows, owners, positions, values);
    });
  }
  if (p.bad_count) p.audit_all_padding(0, 1);
  for (int i = 0; i < p.snapshot.count; ++i) p.snapshot.take(i);
}

}  // namespace oprack
