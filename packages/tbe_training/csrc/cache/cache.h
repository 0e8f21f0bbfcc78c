// A write-back cache of rows that are stored in pinned host memory.
//
// A directory has an entry for each row, with its line if it has one. Every kernel finds its rows
// through that, so no result depends on what the cache holds. Tables of one width share a pool of
// lines. A line also holds its row's optimizer state, where that has a value per weight.
#pragma once

#include "cache/policy.h"
#include "lookup/tables.h"

namespace oprack {

// One row of the int64 tensor that _cache_layout.py builds, for each table, cached or not.
struct CachedTable {
  int64_t first_weight;  // Among all weights.
  int64_t first_stored;  // Among those in host memory.
  int64_t width;
  int64_t first_entry;  // In the directory; negative unless the table is cached.
  // Of its pool.
  int64_t pool_entry, first_line, sets;
  int64_t origin;  // Where line 0 would start among the cached values.

  OPRACK_HOST_DEVICE bool is_cached() const { return first_entry >= 0; }
  OPRACK_HOST_DEVICE int64_t first_line_for(int64_t id) const {
    return first_line + set_of(first_entry - pool_entry + id, sets) * kWays;
  }
};

// A row of any table, in 64 bits.
struct RowKey {
  static constexpr int kIdBits = 40;
  int64_t bits = -1;

  OPRACK_HOST_DEVICE static RowKey of(int64_t table, int64_t id) { return {table << kIdBits | id}; }
  OPRACK_HOST_DEVICE bool exists() const { return bits >= 0; }
  OPRACK_HOST_DEVICE int64_t table() const { return bits >> kIdBits; }
  OPRACK_HOST_DEVICE int64_t id() const { return bits & ((int64_t{1} << kIdBits) - 1); }
};

// The weights, or one kind of state. `value_bytes` is 0 for state that is not per weight.
struct CachedFamily {
  char *stored, *cached;
  int value_bytes;
};

struct CacheCounters {
  int64_t fills;
  int64_t requested, missed, bytes_read, bytes_written;  // `CacheStatistics` of _cache.py.
};

// Directory entries. A row is wanted only in the middle of a fill.
inline constexpr int32_t kAbsent = -1, kWanted = -2;

struct Cache {
  const CachedTable* tables;
  int32_t* directory;
  // By line.
  RowKey* rows;
  uint32_t* last_used;  // The number of a fill; 0 for an empty line.
  uint8_t* dirty;
  CacheCounters* counters;
  CachedFamily families[3];
  int64_t entries, lines, stored_values;

  OPRACK_HOST_DEVICE const CachedTable& table_of(RowKey row) const { return tables[row.table()]; }
  OPRACK_HOST_DEVICE int32_t& entry_of(RowKey row) const {
    return directory[table_of(row).first_entry + row.id()];
  }
  OPRACK_HOST_DEVICE int64_t stored_at(RowKey row) const {
    return table_of(row).first_stored + row.id() * table_of(row).width;
  }
  OPRACK_HOST_DEVICE int64_t bytes_of(RowKey row) const {
    return table_of(row).width *
           (families[0].value_bytes + families[1].value_bytes + families[2].value_bytes);
  }
};

}  // namespace oprack
