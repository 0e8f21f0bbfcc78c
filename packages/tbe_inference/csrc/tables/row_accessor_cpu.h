// How the CPU reads quantized rows. The vector code and the plain loops give the same bits.
#pragma once

#include "lookup/floats_cpu.h"
#include "tables/row_accessor.h"

namespace oprack {
namespace quantized_detail {

// A row's values, after its header, and their factor with the row's scale in it.
struct Term {
  const char* values;
  float factor;
};

#ifdef __x86_64__
// Eight floats or codes, which take `bits_of(kType)` bytes.
template <int kType>
OPRACK_AVX2 inline __m256 load_eight(const char* at) {
  const auto* vector = reinterpret_cast<const __m128i*>(at);
  if constexpr (kType == kFp32) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(at));
  } else if constexpr (kType == kFp16) {
    return _mm256_cvtph_ps(_mm_loadu_si128(vector));
  } else if constexpr (kType == kInt8) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(vector)));
  } else {
    // INT2 reads the two bytes before its own as well, since only 32 bits broadcast for free.
    constexpr int kBits = bits_of(kType), kFirst = 32 - 8 * kBits;
    int32_t word;
    std::memcpy(&word, at + kBits - 4, sizeof(word));
    const __m256i shifts = _mm256_setr_epi32(
        kFirst, kFirst + kBits, kFirst + 2 * kBits, kFirst + 3 * kBits, kFirst + 4 * kBits,
        kFirst + 5 * kBits, kFirst + 6 * kBits, kFirst + 7 * kBits);
    const __m256i shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
    return _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32((1 << kBits) - 1)));
  }
}

// Adds the columns from `first` on, in blocks that stay in registers. Returns where they end.
template <int kType, int kVectors = 8>
OPRACK_AVX2 inline int64_t add_vectors(float* sum, std::span<const Term> terms, float bias,
                                       int64_t first, int64_t width) {
  for (; first + 8 * kVectors <= width; first += 8 * kVectors) {
    __m256 block[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) block[v] = _mm256_loadu_ps(sum + first + 8 * v);
    for (const Term& term : terms) {
      const char* at = term.values + first / 8 * bits_of(kType);
      const __m256 factor = _mm256_set1_ps(term.factor);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        block[v] = _mm256_fmadd_ps(load_eight<kType>(at + v * bits_of(kType)), factor, block[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) _mm256_storeu_ps(sum + first + 8 * v, block[v] + bias);
  }
  if constexpr (kVectors > 1) {
    if (first < width) return add_vectors<kType, kVectors / 2>(sum, terms, bias, first, width);
  }
  return first;
}

template <int kType>
OPRACK_AVX2 inline int64_t decode_vectors(float* to, const char* values, AffineDecoder header,
                                          int64_t width) {
  for (int64_t c = 0; c + 8 <= width; c += 8) {
    const __m256 raw = load_eight<kType>(values + c / 8 * bits_of(kType));
    _mm256_storeu_ps(to + c, kType < kInt8 ? raw : raw * header.scale + header.bias);
  }
  return width / 8 * 8;
}

OPRACK_AVX2 inline AffineDecoder convert_header(const char* row) {
  const __m128 pair = _mm_cvtph_ps(_mm_loadu_si32(row));
  return {pair[0], pair[1]};
}
#endif

template <int kType>
AffineDecoder header_of(const char* row, bool has_vectors) {
#ifdef __x86_64__
  if (kType >= kInt8 && has_vectors) return convert_header(row);
#endif
  return decoder_of(row, kType);
}

template <int kType>
void add_rows(float* sum, std::span<const Addend> addends, int64_t width) {
  const bool has_vectors = cpu_isa() != Isa::kBaseline;
  const int64_t row_bytes = header_bytes(kType) + width * bits_of(kType) / 8;
  Term terms[kFetchAhead];
  float bias = 0;
  for (size_t i = 0; i < addends.size(); ++i) {
    const Addend& addend = addends[i];
    fetch_row(addend.later, row_bytes);
    __builtin_prefetch(addend.later + row_bytes - 1, /*write=*/0, /*locality=*/2);
    const AffineDecoder header = header_of<kType>(addend.row, has_vectors);
    terms[i] = {addend.row + header_bytes(kType), addend.factor * header.scale};
    if (kType >= kInt8) bias += addend.factor * header.bias;
  }
  int64_t c = 0;
#ifdef __x86_64__
  if (has_vectors) c = add_vectors<kType>(sum, {terms, addends.size()}, bias, 0, width);
#endif
  for (; c < width; ++c) {
    float total = sum[c];
    for (size_t i = 0; i < addends.size(); ++i) {
      total = fmaf(raw_value(terms[i].values, kType, c), terms[i].factor, total);
    }
    sum[c] = total + bias;
  }
}

template <int kType>
void decode_row(float* to, const char* row, int64_t width) {
  const bool has_vectors = cpu_isa() != Isa::kBaseline;
  const AffineDecoder header = header_of<kType>(row, has_vectors);
  const char* values = row + header_bytes(kType);
  int64_t c = 0;
#ifdef __x86_64__
  if (has_vectors) c = decode_vectors<kType>(to, values, header, width);
#endif
  for (; c < width; ++c) {
    const float raw = raw_value(values, kType, c);
    to[c] = kType < kInt8 ? raw : raw * header.scale + header.bias;
  }
}

template <typename Body>
void dispatch_type(const QuantizedRows& rows, const Feature& feature, const Body& body) {
  dispatch_int<kInt8, kInt4, kFp16, kFp32, kInt2>(rows.kind(feature) % kUnaligned, body);
}

}  // namespace quantized_detail

inline void add_rows(const QuantizedRows& rows, const Feature& feature, float* sum,
                     std::span<const Addend> addends) {
  quantized_detail::dispatch_type(rows, feature, [&]<int kType>() {
    quantized_detail::add_rows<kType>(sum, addends, feature.width);
  });
}

inline void decode_row(const QuantizedRows& rows, const Feature& feature, float* to,
                       const char* row) {
  quantized_detail::dispatch_type(rows, feature, [&]<int kType>() {
    quantized_detail::decode_row<kType>(to, row, feature.width);
  });
}

}  // namespace oprack
