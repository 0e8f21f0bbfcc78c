// The row accessors of training; see lookup/lookup.h. The three parts of one are the addresses,
// here, and the readers of row_accessor.cuh and row_accessor_cpu.h. The kernels are compiled once
// for each type in `RowAccessor`.
#pragma once

#include <variant>

#include "cache/cache.h"
#include "lookup/tables.h"

namespace oprack {

// How much of "momentum1" or "momentum2" an optimizer keeps.
enum class State { kNone, kPerRow, kPerElement };

// A row that is to be updated, and its state: a float for the row, or one per column.
struct RowAddresses {
  char *weights, *first, *second;
};

// One value per weight. Those of MANAGED tables come last, in an allocation of their own.
struct Store {
  char* device = nullptr;
  char* managed = nullptr;
  int64_t device_count = 0;

  OPRACK_HOST_DEVICE char* at(int64_t i, DType dtype = DType::kFloat32) const {
    return i < device_count ? device + i * float_bytes(dtype)
                            : managed + (i - device_count) * float_bytes(dtype);
  }
  bool aligned() const { return aligned_to(kVectorBytes, device, managed); }
};

// Float rows that lie in order in their tables, in the memory of the op's device or in pinned host
// memory.
struct DirectRows {
  using Row = const char*;

  Store weights;
  DType dtype;
  Store first, second;  // "momentum1" and "momentum2", for an update.

  OPRACK_HOST_DEVICE int64_t row_bytes(const Feature& feature) const {
    return feature.width * float_bytes(dtype);
  }

  // The rows of one feature. `position` is the lookup's place in `indices`, and `id` is in range.
  struct Table {
    const char* start;
    int64_t row_bytes;

    OPRACK_HOST_DEVICE const char* find(int64_t id, int64_t /*position*/) const {
      return start + id * row_bytes;
    }
  };
  OPRACK_HOST_DEVICE Table table(const Feature& feature) const {
    return {weights.at(feature.first_weight, dtype), row_bytes(feature)};
  }

  // `row` counts the rows of all tables. `known` is `dtype`, which a kernel may have as a constant.
  template <State kFirst, State kSecond>
  OPRACK_HOST_DEVICE RowAddresses find_for_update(const Feature& feature, int64_t row,
                                                  DType known) const {
    const int64_t at = feature.first_weight + (row - feature.first_row) * feature.width;
    const auto locate = [&](const Store& store, State kind) {
      return kind == State::kNone     ? nullptr
             : kind == State::kPerRow ? store.device + row * sizeof(float)
                                      : store.at(at);
    };
    return {weights.at(at, known), locate(first, kFirst), locate(second, kSecond)};
  }
  bool state_is_aligned() const { return first.aligned() && second.aligned(); }
};

// The same rows, of which some are in a cache. A feature's `first_weight` is its table's number.
struct CachedRows : DirectRows {
  Cache cache;

  struct Table : DirectRows::Table {
    const int32_t* directory;  // Null unless the table is cached.
    const char* line_zero;

    OPRACK_HOST_DEVICE const char* find(int64_t id, int64_t /*position*/) const {
      const int32_t line = directory ? directory[id] : kAbsent;
      return line < 0 ? start + id * row_bytes : line_zero + line * row_bytes;
    }
  };
  OPRACK_HOST_DEVICE Table table(const Feature& feature) const {
    const CachedTable& its = cache.tables[feature.first_weight];
    return {{weights.at(its.first_weight, dtype), row_bytes(feature)},
            its.is_cached() ? cache.directory + its.first_entry : nullptr,
            cache.families[0].cached + its.origin * float_bytes(dtype)};
  }

  // This also marks the row's line as dirty.
  template <State kFirst, State kSecond>
  OPRACK_HOST_DEVICE RowAddresses find_for_update(Feature feature, int64_t row, DType known) const {
    const CachedTable& its = cache.tables[feature.first_weight];
    feature.first_weight = its.first_weight;
    RowAddresses found = DirectRows::find_for_update<kFirst, kSecond>(feature, row, known);
    const int32_t line =
        its.is_cached() ? cache.directory[its.first_entry + row - feature.first_row] : kAbsent;
    if (line < 0) return found;
    if (!peek(cache.dirty[line])) store_relaxed(cache.dirty[line], true);
    const int64_t at = its.origin + line * feature.width;
    found.weights = cache.families[0].cached + at * float_bytes(known);
    if (kFirst == State::kPerElement) found.first = cache.families[1].cached + at * sizeof(float);
    if (kSecond == State::kPerElement) found.second = cache.families[2].cached + at * sizeof(float);
    return found;
  }
};

using RowAccessor = std::variant<DirectRows, CachedRows>;

// Calls `body(rows)` with the accessor's own type.
template <typename Body>
void dispatch_rows(const RowAccessor& accessor, const Body& body) {
  std::visit(body, accessor);
}

}  // namespace oprack
