// How GPU kernels read quantized rows.
#pragma once

#include "lookup/pooled.cuh"
#include "tables/row_accessor.h"

namespace oprack {

__device__ __forceinline__ uint32_t load_word(const char* address) {
  return *reinterpret_cast<const uint32_t*>(global(address));
}

// For the kernels that branch on the format. Codes stay packed, beside their header, until
// `unpack_row`.
template <int kWidth>
__device__ __forceinline__ void load_row(const QuantizedRows&, Floats<kWidth>& to,
                                         QuantizedRows::Row row, int column) {
  if constexpr (kWidth == 4) {
    if (row.kind < kInt8)
      return to.load(row, column, row.kind == kFp32 ? DType::kFloat32 : DType::kFloat16);
    if (row.kind < kUnaligned) {
      to.values.raw.x = load_word(row.bytes + 4 + (column >> row.kind) * 4);
      to.values.raw.y = load_word(row.bytes);
      to.values.raw.z = column * bits_of(row.kind) % 32;
      return;
    }
  }
  const int type = row.kind % kUnaligned;
  const AffineDecoder header = decoder_of(row, type);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float value = raw_value(row.bytes + header_bytes(type), type, column + i);
    to[i] = type < kInt8 ? value : value * header.scale + header.bias;
  }
}

template <int kWidth>
__device__ __forceinline__ void unpack_row(const QuantizedRows&, Floats<kWidth>& loaded,
                                           QuantizedRows::Row row) {
  if constexpr (kWidth == 4) {
    if (row.kind == kFp16) loaded.unpack(DType::kFloat16);
    if (row.kind < kInt8 || row.kind >= kUnaligned) return;
    const uint32_t codes = loaded.values.raw.x >> loaded.values.raw.z, bits = bits_of(row.kind);
    const AffineDecoder decoder = NBitFormat<8>::decoder(loaded.values.raw.y);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) loaded[i] = decoder(codes >> i * bits & ((1 << bits) - 1));
  }
}

// What the readers of lookup/pooled.cuh share. The lane that finds a row reads its header, puts the
// scale into the row's factor and keeps the bias, so the other lanes multiply and add codes alone.
// `kType` is kRowTypes for the reader of any type.
template <int kType>
class RowReader {
 public:
  using Address = const char*;
  static constexpr bool kHasBias = kType >= kInt8;
  static constexpr int kMostBlocks = kType == kInt8 ? 12 : kType == kInt2 ? 8 : 10;
  float bias = 0;

  __device__ __forceinline__ static bool serves(const QuantizedRows& rows, const Feature& feature) {
    return rows.kinds >> rows.kind(feature) & 1;
  }

  __device__ __forceinline__ RowReader(const QuantizedRows& rows, const Feature& feature,
                                       int first_column)
      : table_(rows.table(feature)),
        skipped_(header_bytes(type()) + int64_t{first_column / 8} * bits_of(type())) {}

  __device__ __forceinline__ Address find(int64_t id, int64_t position, float& factor) {
    const char* row = table_.find(id, position);
    if (!row) {
      factor = 0;
      return reinterpret_cast<Address>(zero_span);
    }
    if constexpr (kHasBias) {
      const AffineDecoder header =
          kType == kRowTypes ? decoder_of(row, type()) : NBitFormat<8>::decoder(load_word(row));
      if (type() >= kInt8) bias += factor * header.bias;
      factor *= header.scale;
    }
    return row + skipped_;
  }

 protected:
  __device__ __forceinline__ int type() const {
    return kType == kRowTypes ? table_.kind % kUnaligned : kType;
  }

 private:
  QuantizedRows::Table table_;
  int64_t skipped_;
};

template <typename T, int kVectorWidth>
struct FloatReader : RowReader<sizeof(T) == 4 ? kFp32 : kFp16> {
  using FloatReader::RowReader::RowReader;
  static constexpr int kWidth = kVectorWidth;
  using Values = Vector<T, kWidth>;
  static constexpr bool kTakesTwoSlots = sizeof(Values) == kVectorBytes;

  __device__ __forceinline__ static Values load(const char* row, unsigned column) {
    return Values::load(reinterpret_cast<const T*>(global(row)) + column);
  }
};

// A lane reads 32 bits, since the header leaves the codes no better aligned.
template <int kType>
struct CodeReader : RowReader<kType> {
  using RowReader<kType>::RowReader;
  static constexpr int kBits = bits_of(kType), kWidth = 32 / kBits;
  static constexpr bool kTakesTwoSlots = kWidth <= 8;

  struct Values {
    uint32_t word;

    // The code becomes the lowest integer bits of a float, which is quicker than a conversion.
    __device__ __forceinline__ float operator[](int i) const {
      const int bit = i * kBits % 16;
      const uint32_t power = (127 + 23 - bit) << 23, half = i * kBits < 16 ? word : word >> 16;
      return __uint_as_float((half & ((1 << kBits) - 1) << bit) | power) - __uint_as_float(power);
    }
  };

  __device__ __forceinline__ static Values load(const char* row, unsigned column) {
    return {load_word(row + column / (8 / kBits))};
  }
};

struct AnyReader : RowReader<kRowTypes> {
  using RowReader::RowReader;
  static constexpr int kWidth = 1;
  static constexpr bool kTakesTwoSlots = false;
  using Values = Array<float, 1>;

  __device__ __forceinline__ Values load(const char* row, unsigned column) const {
    return {raw_value(row, type(), column)};
  }
};

}  // namespace oprack
