// The distinct ids of each table. Ids become keys, by adding the rows of all earlier tables, and
// are sorted. That keeps each table's ids within its own range of positions. An id that its table
// lacks is kept like any other, for the tables to deal with.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

struct UniqueIds {
  IndexView hash_size_cumsum, hash_size_offsets, offsets, ids;
  int64_t features, tables, batch, count;
  ErrorSink bad_sizes, bad_tables, bad_offset;  // The position and the value.

  OPRACK_HOST_DEVICE int64_t bags() const { return features * batch; }
  OPRACK_HOST_DEVICE int64_t audits() const { return std::max({features, tables, bags()}) + 1; }
  OPRACK_HOST_DEVICE void audit(int64_t i) const {
    // Each must rise from 0 to `end`, or with a negative `end`, to anything.
    const auto check = [i](const IndexView& values, int64_t last, int64_t end,
                           const ErrorSink& bad) {
      if (i > last) return;
      const int64_t value = values[i];
      const bool rises = i == 0 ? value == 0 : value >= values[i - 1];
      if (!rises || (i == last && end >= 0 && value != end)) bad.report(i, value);
    };
    check(hash_size_cumsum, features, -1, bad_sizes);
    check(hash_size_offsets, tables, features, bad_tables);
    check(offsets, bags(), count, bad_offset);
  }

  // All that follows is for inputs that have passed the audit.
  OPRACK_HOST_DEVICE int64_t first_key(int64_t table) const {
    return hash_size_cumsum[hash_size_offsets[table]];
  }
  OPRACK_HOST_DEVICE int64_t first_bag(int64_t table) const {
    return hash_size_offsets[table] * batch;
  }
  OPRACK_HOST_DEVICE int64_t first_position(int64_t table) const {
    return offsets[first_bag(table)];
  }
};

// Spreads each table's distinct ids evenly over its bags. Called for each bag, and for the end.
struct SpreadIds {
  UniqueIds input;
  const int64_t* distinct_before;  // For each table, and for the end.
  IndexOutput lengths, offsets;

  OPRACK_HOST_DEVICE void operator()(int64_t bag) const {
    if (bag == input.bags()) return offsets.set(bag, distinct_before[input.tables]);
    const int64_t table = last_at_most(input.hash_size_offsets, input.tables, bag / input.batch);
    const int64_t first = input.first_bag(table), bags = input.first_bag(table + 1) - first;
    const int64_t distinct = distinct_before[table + 1] - distinct_before[table];
    const int64_t each = distinct / bags, longer = distinct - each * bags, i = bag - first;
    lengths.set(bag, each + (i < longer));
    offsets.set(bag, distinct_before[table] + i * each + (i < longer ? i : longer));
  }
};

// What the GPU knows once it has sorted, before the size of the result has reached the host.
struct SortedIds {
  const uint32_t* positions;    // Where each sorted key came from.
  const int64_t* table_starts;  // Each table's first position, and the end.
  const int64_t* ranks;         // The distinct keys before each sorted key, and the end.
};

void launch_unique_audit(const Gpu& gpu, const UniqueIds& input);
// This takes each table's rows and -1, the padding. Any other id makes the last rank kStrayIds or
// more, and then the slower sort, which takes all ids, must be used instead.
inline constexpr int64_t kStrayIds = int64_t{1} << 32;
SortedIds launch_unique_sort(const Gpu& gpu, const UniqueIds& input, int64_t total_rows);
SortedIds launch_unique_sort_of_any(const Gpu& gpu, const UniqueIds& input,
                                    const int64_t* table_starts);
void launch_unique_results(const Gpu& gpu, const SortedIds& sorted, SpreadIds spread,
                           IndexOutput distinct, IndexOutput inverse);

}  // namespace oprack
