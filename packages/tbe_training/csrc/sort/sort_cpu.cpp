// The same radix passes as on the GPU: count each tile's digits, sum along each segment, and move.
#include <utility>
#include <vector>

#include "lookup/owners_cpu.h"
#include "oprack/pages_cpu.h"
#include "oprack/parallel_cpu.h"
#include "sort/sort.h"
#include "sort/sort_plan.h"

namespace oprack {
namespace {

constexpr int64_t kTile = 32768;

struct Tile {
  Range positions;
  bool starts_segment;
};

std::vector<Tile> cut_tiles(const Tables& tables, const Batch& batch) {
  std::vector<Tile> tiles;
  for (int64_t number = 0; number < Segment::count(tables);) {
    const Segment segment =
        Segment::numbered(number, tables, batch, [&](uint32_t first, uint32_t end) {
          return Range{batch.first_owned(first), batch.first_owned(end)};
        });
    const auto [begin, end] = segment.positions;
    for (int64_t at = begin; at < end; at += kTile) {
      tiles.push_back({{at, std::min(at + kTile, end)}, at == begin});
    }
    number = segment.next;
  }
  return tiles;
}

}  // namespace

HostSortedLookups::HostSortedLookups(const Tables& tables, const Batch& batch)
    : SortedLookups(tables, batch) {
  count = batch.owned().end;
  if (count == 0) return;
  entry_memory_.reset(new uint64_t[2 * count]);
  if (tags_positions(batch)) bag_memory_.reset(new uint32_t[count]);
  bags = bag_memory_.get();
  entries = entry_memory_.get();
  uint64_t* spare = entries + count;
  advise_huge_pages(entries, 2 * count * sizeof(uint64_t));

  const std::vector<Tile> tiles = cut_tiles(tables, batch);
  const int64_t tile_count = tiles.size(), cost = 8 * count / tile_count;
  const Owners owners(batch);
  parallel_tasks(tile_count, cost, [&](int64_t t) {
    const Range positions = tiles[t].positions;
    if (!batch.owned().holds(positions.begin)) {
      std::fill(entries + positions.begin, entries + positions.end, pack(total_rows, 0));
    }
    const SortedLookups self = *this;  // A copy that the stores cannot alias.
    owners.each(positions, [&](uint32_t bag, Range range) {
      const Feature feature = tables.features[batch.feature_of(batch.slice_of(bag))];
      for (int64_t i = range.begin; i < range.end; ++i) {
        self.entries[i] = self.enter(self.row_of(feature, batch.indices[i]), bag, i);
      }
    });
  });

  const SortPlan plan = plan_radix_passes(tables.max_rows, total_rows);
  const int64_t digits = int64_t{1} << plan.digit_bits;
  std::vector<uint32_t> places(tile_count * digits);
  for (int pass = 0; pass < plan.passes; ++pass) {
    // Calls `body` with each entry, and its tile's counter for its digit.
    const auto each_entry = [&](const auto& body) {
      parallel_tasks(tile_count, cost, [&](int64_t t) {
        const int shift = tag_bits + pass * plan.digit_bits;
        const uint64_t mask = digits - 1, *end = entries + tiles[t].positions.end;
        uint32_t* counters = &places[t * digits];
        for (const uint64_t* entry = entries + tiles[t].positions.begin; entry != end; ++entry) {
          body(*entry, counters[*entry >> shift & mask]);
        }
      });
    };
    std::ranges::fill(places, 0);
    each_entry([](uint64_t, uint32_t& counter) { ++counter; });
    parallel_tasks(tile_count, digits, [&](int64_t first) {
      if (!tiles[first].starts_segment) return;
      int64_t end = first + 1;
      while (end < tile_count && !tiles[end].starts_segment) ++end;
      uint32_t place = tiles[first].positions.begin;
      for (int64_t digit = 0; digit < digits; ++digit) {
        for (int64_t t = first; t < end; ++t) {
          const uint32_t here = std::exchange(places[t * digits + digit], place);
          place += here;
        }
      }
    });
    each_entry([spare](uint64_t entry, uint32_t& place) { spare[place++] = entry; });
    std::swap(entries, spare);
  }
}

}  // namespace oprack
