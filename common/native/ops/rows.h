// What the bindings of row quantizers share.
#pragma once

#include "oprack/codecs/affine_rows.h"
#include "oprack/codecs/rows_cpu.h"
#include "oprack/ops/call.h"

namespace oprack {

inline constexpr int64_t kWidestRow = 1 << 30;

// The dtype that FBGEMM's `SparseType.as_int()` stands for.
inline ScalarType float_of_sparse_type(const Call& call, int64_t output_dtype) {
  call.check(output_dtype == 0 || output_dtype == 1 || output_dtype == 5,
             "output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), but is ", output_dtype);
  return output_dtype == 0   ? ScalarType::Float
         : output_dtype == 1 ? ScalarType::Half
                             : ScalarType::BFloat16;
}

// Calls `body(format)`.
template <typename Body>
Tensor with_bit_rate(const Call& call, int64_t bit_rate, const Body& body) {
  call.check(bit_rate == 2 || bit_rate == 4 || bit_rate == 8, "bit_rate must be 2, 4 or 8, but is ",
             bit_rate);
  return bit_rate == 2   ? body(NBitFormat<2>{})
         : bit_rate == 4 ? body(NBitFormat<4>{})
                         : body(NBitFormat<8>{});
}

inline int64_t checked_width(const Call& call, const Tensor& rows, const char* name) {
  call.check_rows(rows, name);
  const int64_t width = rows.sizes().back();
  call.check(width <= kWidestRow, name, " has rows of ", width, " elements; the limit is 2^30");
  return width;
}

inline Tensor empty_with_width(const Call& call, const Tensor& like, int64_t width,
                               ScalarType dtype) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.back() = width;
  return call.empty(shape, dtype);
}

// A row is its codes, padded to a multiple of `padding` bytes, and then its scale.
template <typename Format>
Tensor quantize_rows(Call& call, const Tensor& input, const char* name, const Format& format,
                     int padding = 1) {
  constexpr int kPerByte = 8 / Format::kBits;
  const DType dtype = call.check_float(input, name);
  const int64_t width = checked_width(call, input, name);
  call.check(width % kPerByte == 0, "a row must fill whole bytes of ", kPerByte, " values, but ",
             name, " has shape ", ShapeOf{input});
  const int64_t code_bytes = round_up(width / kPerByte, padding);
  const int64_t row_bytes = code_bytes + Format::kScaleBytes;
  Tensor output = empty_with_width(call, input, row_bytes, ScalarType::Byte);
  if (width == 0) return torch::stable::zero_(output);
  const QuantizeRows problem{.input = call.matrix(input),
                             .dtype = dtype,
                             .output = output.mutable_data_ptr<uint8_t>(),
                             .row_bytes = row_bytes,
                             .layout = {width, code_bytes, 0, code_bytes},
                             .too_large = call.errors(kRowTooLarge)};
  call.run([&] { quantize_rows_cpu(problem, format); },
           [&](const auto& gpu) { launch_quantize_rows(gpu, problem, format); });
  return output;
}

template <typename Format>
Tensor dequantize_rows(Call& call, const Tensor& input, const Format& format, int64_t output_dtype,
                       bool scale_is_last = true) {
  constexpr int kScaleBytes = Format::kScaleBytes;
  call.check_dtype(input, "input", {ScalarType::Byte});
  const int64_t code_bytes = checked_width(call, input, "input") - kScaleBytes;
  call.check(code_bytes >= 0, "a row has at least ", kScaleBytes,
             " bytes, for its scale, but input has shape ", ShapeOf{input});
  const int64_t width = code_bytes * 8 / Format::kBits;
  call.check(width <= kWidestRow, "input has rows of ", width, " values; the limit is 2^30");
  const ScalarType dtype = float_of_sparse_type(call, output_dtype);
  const Tensor output = empty_with_width(call, input, width, dtype);
  if (width == 0) return output;
  const DequantizeRows problem{.input = call.matrix(input),
                               .layout = {width, code_bytes, scale_is_last ? 0 : kScaleBytes,
                                          scale_is_last ? code_bytes : 0},
                               .output = output.mutable_data_ptr(),
                               .dtype = to_dtype(dtype)};
  call.run([&] { dequantize_rows_cpu(problem, format); },
           [&](const auto& gpu) { launch_dequantize_rows(gpu, problem, format); });
  return output;
}

}  // namespace oprack
