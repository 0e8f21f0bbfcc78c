// A segmented sort by row, which keeps the lookups of each row in the order of the batch.
//
// A batch arrives table by table, so each table's lookups are a segment that can be sorted alone,
// by only as many low bits as tell its rows apart. That takes two passes for tables of under 4M
// rows, where one sort of the whole batch would take four.
#pragma once

#include <memory>

#include "lookup/batch.h"
#include "oprack/gpu.h"
#include "optimizers/step.h"

namespace oprack {

// An entry holds a lookup's row, counted over all tables, above a tag. The tag is its bag, or its
// position where that is needed too. A lookup that trains nothing has a row from `total_rows` on.
struct SortedLookups {
  uint64_t* entries = nullptr;
  uint32_t* bags = nullptr;  // By position. Null if the tags are bags.
  int64_t count, total_rows;
  uint32_t* listed = nullptr;  // On the GPU, where `count` is only the room for entries.
  int64_t outside;             // A bit above all rows.
  int tag_bits;

  SortedLookups(const Tables& tables, const Batch& batch)
      : count(batch.lookups),
        total_rows(tables.total_rows),
        outside(uint64_t{1} << std::bit_width<uint64_t>(tables.total_rows)),
        tag_bits(std::bit_width<uint64_t>(tags_positions(batch) ? batch.lookups : batch.bags)) {}

  static bool tags_positions(const Batch& batch) {
    return batch.sample_weights != nullptr || batch.pooling == Pooling::kNone;
  }
  bool fits() const {
    return count < UINT32_MAX && tag_bits + std::bit_width<uint64_t>(outside) <= 64;
  }

  OPRACK_HOST_DEVICE uint64_t pack(int64_t row, uint32_t tag) const {
    return static_cast<uint64_t>(row) << tag_bits | tag;
  }
  // The low bits of an id outside its table differ from those of all its rows, so sorting by them
  // does not mix it into a row's lookups.
  OPRACK_HOST_DEVICE int64_t row_of(const Feature& feature, int64_t id) const {
    return feature.first_row + (in_range(id, feature.rows) ? id : feature.rows + outside);
  }
  OPRACK_HOST_DEVICE bool trains(int64_t row) const { return row < total_rows; }
  // The entry of a lookup. This also notes its bag, if the tag cannot.
  OPRACK_HOST_DEVICE uint64_t enter(int64_t row, uint32_t bag, uint32_t position) const {
    if (bags) bags[position] = bag;
    return pack(row, bags ? position : bag);
  }

  // The list ends with the last bag, so padding costs nothing.
  OPRACK_HOST_DEVICE int64_t size() const {
#ifdef __CUDA_ARCH__
    return *listed;
#else
    return count;
#endif
  }
  // Places outside the list have no row either.
  OPRACK_HOST_DEVICE int64_t row(int64_t i) const {
    return in_range(i, size()) ? entries[i] >> tag_bits : total_rows;
  }
  OPRACK_HOST_DEVICE uint32_t tag(int64_t i) const {
    return entries[i] & ((uint64_t{1} << tag_bits) - 1);
  }
  OPRACK_HOST_DEVICE uint32_t bag_of(uint32_t tag) const { return bags ? bags[tag] : tag; }
  OPRACK_HOST_DEVICE bool starts_row(int64_t i) const {
    return trains(row(i)) && row(i) != row(i - 1);
  }
};

// Segment 0 holds the positions before the first bag, and the last one, after the last bag, is
// empty. In between, segment f + 1 holds feature f and all that follow it in the same table; their
// own numbers go unused. If a table's features are not adjacent, all features are one segment.
struct Segment {
  Range positions;
  int64_t next;  // The next used number; 0 if this one is unused.

  OPRACK_HOST_DEVICE static int64_t count(const Tables& tables) { return tables.feature_count + 2; }

  // `range_of(first, end)` gives the positions that those bags own.
  template <typename RangeOf>
  OPRACK_HOST_DEVICE static Segment numbered(int64_t number, const Tables& tables,
                                             const Batch& batch, const RangeOf& range_of) {
    const int64_t first = number - 1, features = tables.feature_count;
    if (first < 0) return {{0, batch.owned().begin}, number + 1};
    if (first == features) return {{batch.owned().end, batch.owned().end}, number + 1};
    const auto continues = [&](int64_t f) {
      return tables.max_rows < 0 || tables.features[f].shares_table(tables.features[f - 1]);
    };
    if (first > 0 && continues(first)) return {};
    int64_t end = first + 1;
    while (end < features && continues(end)) ++end;
    return {range_of(batch.first_bag(first * batch.ranks), batch.first_bag(end * batch.ranks)),
            end + 1};
  }
};

// Its memory is the call's scratch. What the sort no longer needs serves as `spare`. Its first
// kernel starts the step too.
struct GpuSortedLookups : SortedLookups {
  GpuSortedLookups(const Gpu& gpu, const Tables& tables, const Batch& batch, int64_t spare_bytes,
                   const StepStart& start);

  void* spare;
  Step* step;
};

struct HostSortedLookups : SortedLookups {
  HostSortedLookups(const Tables& tables, const Batch& batch);

 private:
  std::unique_ptr<uint64_t[]> entry_memory_;
  std::unique_ptr<uint32_t[]> bag_memory_;
};

}  // namespace oprack
