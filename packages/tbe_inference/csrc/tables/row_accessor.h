// The row accessor of quantized tables; see lookup/lookup.h. A row of floats is just those. A row
// of codes starts with an fp16 scale and bias.
#pragma once

#include <cstring>

#include "lookup/tables.h"
#include "oprack/codecs/affine_rows.h"

namespace oprack {

// As `SparseType.as_int()` numbers them.
enum RowType { kFp32, kFp16, kInt8, kInt4, kInt2, kRowTypes };
// Added to the type of a table whose addresses do not suit vector loads.
inline constexpr int kUnaligned = 8;

OPRACK_HOST_DEVICE constexpr int bits_of(int type) { return 32 >> type; }
OPRACK_HOST_DEVICE constexpr int header_bytes(int type) { return type >= kInt8 ? 4 : 0; }
// What a width must be a multiple of for vector loads.
OPRACK_HOST_DEVICE constexpr int vector_values(int type) { return type > kInt8 ? 1 << type : 4; }

// One row of the int64 [tables, 4] tensor that the Python module builds. A feature's `first_row` is
// the number of its table here, and its `first_weight` counts bytes.
struct TableFormat {
  int64_t kind;  // A RowType, perhaps with kUnaligned.
  int64_t row_bytes;
  int64_t stored_rows;
  int64_t first_remapping;  // Or -1 if the table is not pruned.
};

// These two take any address.
OPRACK_HOST_DEVICE AffineDecoder decoder_of(const char* row, int type) {
  if (type < kInt8) return {1, 0};
  uint32_t header;
  memcpy(&header, row, sizeof(header));
  return NBitFormat<8>::decoder(header);
}
// A float, or a code without its scale and bias. `values` follows the row's header.
OPRACK_HOST_DEVICE float raw_value(const char* values, int type, int64_t column) {
  if (type == kFp32) {
    float value;
    memcpy(&value, values + 4 * column, sizeof(value));
    return value;
  }
  if (type == kFp16) {
    Half value;
    memcpy(static_cast<void*>(&value), values + 2 * column, sizeof(value));
    return value;
  }
  const int64_t bit = column * bits_of(type);
  return static_cast<uint8_t>(values[bit >> 3]) >> (bit & 7) & ((1 << bits_of(type)) - 1);
}

struct QuantizedRows {
  // The MANAGED tables follow the others, in an allocation of their own.
  const char *device, *managed;
  int64_t device_bytes;
  const TableFormat* formats;
  const int32_t* remappings;
  uint32_t kinds = 0;  // A bit for each kind of table that a pooled launch serves.

  struct Row {
    const char* bytes;
    int kind;

    OPRACK_HOST_DEVICE operator const char*() const { return bytes; }
  };

  struct Table {
    const char* start;
    int64_t row_bytes, stored_rows;
    const int32_t* remapping;
    int kind;

    // Null for a pruned id.
    OPRACK_HOST_DEVICE Row find(int64_t id, int64_t /*position*/) const {
      if (remapping && !in_range(id = remapping[id], stored_rows)) return {};
      return {start + id * row_bytes, kind};
    }
  };

  OPRACK_HOST_DEVICE int kind(const Feature& feature) const {
    return formats[feature.first_row].kind;
  }
  OPRACK_HOST_DEVICE int64_t row_bytes(const Feature& feature) const {
    return formats[feature.first_row].row_bytes;
  }
  OPRACK_HOST_DEVICE Table table(const Feature& feature) const {
    const TableFormat format = formats[feature.first_row];
    const int64_t at = feature.first_weight;
    return {at < device_bytes ? device + at : managed + (at - device_bytes), format.row_bytes,
            format.stored_rows,
            format.first_remapping < 0 ? nullptr : remappings + format.first_remapping,
            static_cast<int>(format.kind)};
  }
};

}  // namespace oprack
