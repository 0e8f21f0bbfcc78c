// The ops under `fp32_to_mx4` and `mx4_to_float`. Each row is one group.
#include "formats/mx4.h"
#include "oprack/ops/rows.h"

namespace oprack {
namespace {

enum RoundingMode { kNearest, kFloor, kEven, kStochastic, kCeil };

Tensor quantize(const Tensor& input, int64_t rounding_mode) {
  Call call("fp32_to_mx4", input);
  call.check(in_range(rounding_mode, kCeil + 1) && rounding_mode != kStochastic,
             "rounding_mode must be nearest, floor, even or ceil, but is ", rounding_mode);
  // The exponent goes up from a mantissa of sqrt(2), never, from 1.75, and from anything above 1.
  const uint32_t rounding = rounding_mode == kNearest ? 0x4afb0c
                            : rounding_mode == kFloor ? 0
                            : rounding_mode == kEven  ? 0x200000
                                                      : 0x7fffff;
  return quantize_rows(call, input, "input", Mx4Format{rounding});
}

Tensor dequantize(const Tensor& input, int64_t output_dtype) {
  Call call("mx4_to_float", input);
  return dequantize_rows(call, input, Mx4Format{}, output_dtype);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_quantize_mx4(Tensor input, int rounding_mode) -> Tensor");
  m.def("_dequantize_mx4(Tensor input, int output_dtype) -> Tensor");
}
OPRACK_IMPL("_quantize_mx4", quantize)
OPRACK_IMPL("_dequantize_mx4", dequantize)

}  // namespace oprack
