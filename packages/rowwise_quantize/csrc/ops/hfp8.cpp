#include "formats/hfp8_cpu.h"
#include "oprack/ops/rows.h"

namespace oprack {
namespace {

Hfp8 checked_type(const Call& call, int64_t ebits, int64_t exponent_bias, double max_pos) {
  call.check(1 <= ebits && ebits <= 7, "ebits must be from 1 to 7, but is ", ebits);
  call.check(in_range(exponent_bias, 121), "exponent_bias must be from 0 to 120, but is ",
             exponent_bias);
  call.check(max_pos > 0, "max_pos must be positive, but is ", max_pos);
  return Hfp8(ebits, exponent_bias, max_pos);
}

Tensor encoded(Call& call, const Tensor& input, const Hfp8& type, const ErrorSink& clamped) {
  const DType dtype = call.check_float(input, "input");
  const Tensor output = call.empty(input.sizes(), ScalarType::Byte);
  const Hfp8Cast cast{type,  call.data(input), output.mutable_data_ptr(),
                      dtype, input.numel(),    clamped};
  call.run([&] { encode_hfp8_cpu(cast); }, [&](const auto& gpu) { launch_encode_hfp8(gpu, cast); });
  return output;
}

Tensor encode(const Tensor& input, int64_t ebits, int64_t exponent_bias, double max_pos) {
  Call call("FloatToHFP8Quantized", input);
  return encoded(call, input, checked_type(call, ebits, exponent_bias, max_pos), {});
}

Tensor decode(const Tensor& input, int64_t ebits, int64_t exponent_bias) {
  Call call("HFP8QuantizedToFloat", input);
  call.check_dtype(input, "input", {ScalarType::Byte});
  const Hfp8 type = checked_type(call, ebits, exponent_bias, INFINITY);
  const Tensor output = call.empty(input.sizes(), ScalarType::Float);
  const Hfp8Cast cast{type, call.data(input), output.mutable_data_ptr(), DType::kFloat32,
                      input.numel()};
  call.run([&] { decode_hfp8_cpu(cast); }, [&](const auto& gpu) { launch_decode_hfp8(gpu, cast); });
  return output;
}

// Gradients get the wider range.
const Hfp8RowFormat& row_format(bool forward) {
  static const Hfp8RowFormat kFormats[] = {{Hfp8(5, 31, 0.875f)}, {Hfp8(4, 15, 0.9375f)}};
  return kFormats[forward];
}

Tensor encode_message(const Tensor& input) {
  Call call("QuantizedCommCodec", input);
  return encoded(call, input, row_format(/*forward=*/true).type,
                 call.errors("FP8 without a row_dim holds values from -1 to 1, but was given {f}; "
                             "in TorchRec, set fp8_quantize_dim"));
}

Tensor quantize(const Tensor& t, bool forward) {
  Call call("FloatToFP8RowwiseQuantized", t);
  return quantize_rows(call, t, "t", row_format(forward), /*padding=*/4);
}

Tensor dequantize(const Tensor& input, bool forward, int64_t output_dtype) {
  Call call("FP8RowwiseQuantizedToFloat", input);
  return dequantize_rows(call, input, row_format(forward), output_dtype);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "FloatToHFP8Quantized(Tensor input, int ebits, int exponent_bias, float max_pos) -> Tensor");
  m.def("HFP8QuantizedToFloat(Tensor input, int ebits, int exponent_bias) -> Tensor");
  m.def("_encode_fp8_message(Tensor input) -> Tensor");
  m.def("FloatToFP8RowwiseQuantized(Tensor t, bool forward) -> Tensor");
  m.def("FP8RowwiseQuantizedToFloat(Tensor input, bool forward, int output_dtype=0) -> Tensor");
}
OPRACK_IMPL("FloatToHFP8Quantized", encode)
OPRACK_IMPL("HFP8QuantizedToFloat", decode)
OPRACK_IMPL("_encode_fp8_message", encode_message)
OPRACK_IMPL("FloatToFP8RowwiseQuantized", quantize)
OPRACK_IMPL("FP8RowwiseQuantizedToFloat", dequantize)

}  // namespace oprack
