// The steps into which a program that was traced on FBGEMM splits a lookup. Such a program
// describes its tables in tensors of its own, none of which is trusted.
#pragma once

#include "forward/forward.h"

namespace oprack {

// The feature whose bags hold a position, going by the offsets at which features start.
OPRACK_HOST_DEVICE int64_t feature_at(const Batch& batch, int64_t position) {
  struct Starts {
    const Batch& batch;
    OPRACK_HOST_DEVICE int64_t operator[](int64_t i) const {
      return batch.offsets[(i + 1) * batch.size];
    }
  };
  return 1 + last_at_most(Starts{batch}, batch.slice_count - 1, position);
}

// Job i checks bag i and position i. A bad id becomes kPaddingId.
struct CheckBounds {
  Lookup lookup;  // Its tables have no features.
  IndexView rows;
  IndexOutput indices;

  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    const Batch& batch = lookup.batch;
    if (i < batch.bags) lookup.audit_offsets(i);
    if (i >= batch.lookups || !batch.owned().holds(i)) return;
    const int64_t id = batch.indices[i], limit = clamp(rows[feature_at(batch, i)], 0, INT64_MAX);
    if (!is_bad_id(id, limit)) return;
    lookup.bad_id.report(i, id, limit);
    lookup.count_bad_input();
    // The first id past the last offset tells every job whether the rest are padding.
    indices.set(i, i == batch.offsets[batch.bags] ? -2 : kPaddingId);
  }
};

// Job i maps the id at position i to its row. One that the mapping lacks becomes kPaddingId.
struct RemapIds {
  Batch batch;
  IndexView remappings, starts;
  int64_t remapping_count;
  IndexOutput rows;
  ErrorSink bad_start;  // The feature, and its two starts.

  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t feature = feature_at(batch, i), id = batch.indices[i];
    const Range own = range_at(starts, feature);
    if (!own.within(remapping_count)) {
      bad_start.report(feature, own.begin, own.end);
      return rows.set(i, kPaddingId);
    }
    rows.set(i, own.size() == 0            ? id
                : in_range(id, own.size()) ? remappings[own.begin + id]
                                           : kPaddingId);
  }
};

// Makes the kernels' `features` and `formats` from FBGEMM's tensors, which have an entry per
// feature.
struct DescribeTables {
  IndexView placements, starts, columns;
  const uint8_t* types;
  int64_t count, total_width, row_alignment;
  int64_t max_widths[kRowTypes];
  int64_t only_width;  // What every width must be, or 0.
  const char *device, *managed;
  int64_t device_bytes, managed_bytes;
  Feature* features;
  TableFormat* formats;
  ErrorSink misfit;  // The feature.
  char* output;      // Zeroed if any feature does not fit.
  int64_t output_bytes;

  OPRACK_HOST_DEVICE bool is_managed(int64_t f) const {
    return placements[f] == 1 || placements[f] == 2;
  }

  // Returns whether the feature fits.
  OPRACK_HOST_DEVICE bool describe(int64_t f) const {
    const Range own = range_at(columns, f);
    const int type = types[f];
    const int64_t start = starts[f], bytes = is_managed(f) ? managed_bytes : device_bytes;
    const bool tiles = own.within(total_width) && (f > 0 || own.begin == 0) &&
                       (f + 1 < count || own.end == total_width);
    const int64_t width = tiles ? own.size() : 0;
    if (!in_range(placements[f], 4) || type >= kRowTypes || width == 0 ||
        width > max_widths[type] || (only_width > 0 && width != only_width) ||
        width * bits_of(type) % 8 != 0 || !in_range(start, bytes + 1)) {
      misfit.report(f);
      return false;
    }
    // No tensor says how many rows a table has. It ends with its buffer, or where the next starts.
    int64_t next = f + 1;
    while (next < count && (starts[next] == start || is_managed(next) != is_managed(f))) ++next;
    const int64_t end =
        next < count && starts[next] > start ? clamp(starts[next], start, bytes) : bytes;
    const int64_t row_bytes =
        round_up(header_bytes(type) + width * bits_of(type) / 8, row_alignment);
    const int vector_bytes = vector_values(type) * bits_of(type) / 8;
    const bool aligned =
        width % vector_values(type) == 0 && aligned_to(4, own.begin, total_width) &&
        aligned_to(vector_bytes, (is_managed(f) ? managed : device) + start, row_bytes);
    const int64_t rows = (end - start) / row_bytes;
    features[f] = {start + (is_managed(f) ? device_bytes : 0), f, rows, width, own.begin};
    formats[f] = {type + (aligned ? 0 : kUnaligned), row_bytes, rows, -1};
    return true;
  }

  // Workers 0 to `workers` - 1 together leave tables that the lookup neither reads nor writes for.
  OPRACK_HOST_DEVICE void clear(int64_t worker, int64_t workers) const {
    for (int64_t f = worker; f < count; f += workers) {
      features[f] = {0, f, 0, 0, 0};
      formats[f] = {kUnaligned, 0, 0, -1};
    }
    for (int64_t i = worker; i < output_bytes; i += workers) output[i] = 0;
  }
};

void launch_check_bounds(const Gpu& gpu, int64_t jobs, const CheckBounds& check);
void launch_remap_ids(const Gpu& gpu, const RemapIds& remap);
void launch_describe_tables(const Gpu& gpu, const DescribeTables& tables);

}  // namespace oprack
