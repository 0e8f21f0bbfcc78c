// A padding value, as the bits of any dtype.
#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "oprack/dispatch.h"
#include "oprack/ops/call.h"
#include "sparse/segment_copy.h"

namespace oprack {

template <typename T>
Fill repeated(T value) {
  Fill fill;
  for (size_t at = 0; at < sizeof(fill); at += sizeof(T)) {
    std::memcpy(reinterpret_cast<char*>(fill.words) + at, &value, sizeof(T));
  }
  return fill;
}

// `value` is an int64_t or a double. An integer dtype drops its fraction, and must hold the rest.
template <typename Number>
Fill fill_of(const Call& call, ScalarType dtype, Number value) {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  const auto integer = [&]<typename T>(T) {
    using Limits = std::numeric_limits<T>;
    const long double whole = std::trunc(static_cast<long double>(value));
    call.check(Limits::min() <= whole && whole <= Limits::max(), "padding_value ", value,
               " does not fit ", NameOf{dtype});
    return repeated(static_cast<T>(whole));
  };
  const float single = value;
  const double wide = value;
  const float saturated = std::clamp(single, -448.0f, 448.0f);  // torch's releases differ in this.
  // clang-format off
  switch (dtype) {
    case ScalarType::Bool: return repeated(value != 0);
    case ScalarType::Byte: return integer(uint8_t{});
    case ScalarType::Char: return integer(int8_t{});
    case ScalarType::Short: return integer(int16_t{});
    case ScalarType::Int: return integer(int32_t{});
    case ScalarType::Long: return integer(int64_t{});
    case ScalarType::UInt16: return integer(uint16_t{});
    case ScalarType::UInt32: return integer(uint32_t{});
    case ScalarType::UInt64: return integer(uint64_t{});
    case ScalarType::Float8_e4m3fn: return repeated(torch::headeronly::Float8_e4m3fn(saturated));
    case ScalarType::Float8_e5m2: return repeated(torch::headeronly::Float8_e5m2(single));
    case ScalarType::Half: return repeated(Half(single));
    case ScalarType::BFloat16: return repeated(BFloat16(single));
    case ScalarType::Float: return repeated(single);
    case ScalarType::Double: return repeated(wide);
    case ScalarType::ComplexFloat: return repeated(std::array{single, 0.0f});
    case ScalarType::ComplexDouble: return repeated(std::array{wide, 0.0});
    default: break;
  }
  // clang-format on
  call.check(value == 0, "padding_value must be 0 for ", NameOf{dtype}, ", but is ", value);
  return {};
}

}  // namespace oprack
