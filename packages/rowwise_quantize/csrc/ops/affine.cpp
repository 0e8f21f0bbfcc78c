// The 8-bit and N-bit row quantizers. Twins differ only in their name, and in the result's dtype.
#include "oprack/ops/rows.h"

namespace oprack {
namespace {

template <size_t kSize>
struct Name {
  char text[kSize];

  constexpr Name(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
};

// FBGEMM's bytes depend on the device in these two ways.
template <Name kOp>
Tensor quantize_8bit(const Tensor& t) {
  Call call(kOp.text, t);
  return call.on_gpu() ? quantize_rows(call, t, "t", Fused8Format{1e-20f}, /*padding=*/4)
                       : quantize_rows(call, t, "t", Fused8Format{1e-8f});
}

template <Name kOp>
Tensor dequantize_8bit(const Tensor& input, int64_t output_dtype, bool scale_bias_last,
                       bool quant_padding_float_type) {
  Call call(kOp.text, input);
  return quant_padding_float_type
             ? dequantize_rows(call, input, Fused8Format{}, output_dtype, scale_bias_last)
             : dequantize_rows(call, input, NBitFormat<8>{}, output_dtype, scale_bias_last);
}
template <Name kOp, int kOutputDtype>
Tensor dequantize_8bit_to(const Tensor& input) {
  return dequantize_8bit<kOp>(input, kOutputDtype, true, true);
}

template <Name kOp>
Tensor quantize_nbit(const Tensor& input, int64_t bit_rate) {
  Call call(kOp.text, input);
  return with_bit_rate(call, bit_rate,
                       [&](auto format) { return quantize_rows(call, input, "input", format); });
}

template <Name kOp>
Tensor dequantize_nbit(const Tensor& input, int64_t bit_rate, int64_t output_dtype,
                       bool scale_bias_last) {
  Call call(kOp.text, input);
  return with_bit_rate(call, bit_rate, [&](auto format) {
    return dequantize_rows(call, input, format, output_dtype, scale_bias_last);
  });
}
template <Name kOp, int kOutputDtype>
Tensor dequantize_nbit_to(const Tensor& input, int64_t bit_rate) {
  return dequantize_nbit<kOp>(input, bit_rate, kOutputDtype, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("FloatToFused8BitRowwiseQuantized(Tensor t) -> Tensor");
  m.def("HalfToFused8BitRowwiseQuantized(Tensor t) -> Tensor");
  m.def("FloatOrHalfToFused8BitRowwiseQuantized(Tensor t) -> Tensor");
  m.def("Fused8BitRowwiseQuantizedToFloat(Tensor input) -> Tensor");
  m.def("Fused8BitRowwiseQuantizedToHalf(Tensor input) -> Tensor");
  m.def(
      "Fused8BitRowwiseQuantizedToFloatOrHalf(Tensor input, int output_dtype=0, bool "
      "scale_bias_last=True, bool quant_padding_float_type=True) -> Tensor");
  m.def("FloatToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate) -> Tensor");
  m.def("HalfToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate) -> Tensor");
  m.def("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate) -> Tensor");
  m.def("FusedNBitRowwiseQuantizedSBHalfToFloat(Tensor input, int bit_rate) -> Tensor");
  m.def("FusedNBitRowwiseQuantizedSBHalfToHalf(Tensor input, int bit_rate) -> Tensor");
  m.def(
      "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(Tensor input, int bit_rate, int "
      "output_dtype=0, bool scale_bias_last=True) -> Tensor");
}

#define IMPL(name, function, ...) OPRACK_IMPL(name, (function<name __VA_OPT__(, ) __VA_ARGS__>))
IMPL("FloatToFused8BitRowwiseQuantized", quantize_8bit)
IMPL("HalfToFused8BitRowwiseQuantized", quantize_8bit)
IMPL("FloatOrHalfToFused8BitRowwiseQuantized", quantize_8bit)
IMPL("Fused8BitRowwiseQuantizedToFloat", dequantize_8bit_to, 0)
IMPL("Fused8BitRowwiseQuantizedToHalf", dequantize_8bit_to, 1)
IMPL("Fused8BitRowwiseQuantizedToFloatOrHalf", dequantize_8bit)
IMPL("FloatToFusedNBitRowwiseQuantizedSBHalf", quantize_nbit)
IMPL("HalfToFusedNBitRowwiseQuantizedSBHalf", quantize_nbit)
IMPL("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", quantize_nbit)
IMPL("FusedNBitRowwiseQuantizedSBHalfToFloat", dequantize_nbit_to, 0)
IMPL("FusedNBitRowwiseQuantizedSBHalfToHalf", dequantize_nbit_to, 1)
IMPL("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", dequantize_nbit)

}  // namespace oprack
