#include "formats/hfp8.h"
#include "oprack/codecs/rows.cuh"

namespace oprack {
namespace {

// A thread takes one unit of values. It is `whole` unless it is the last, or misaligned.
template <typename T>
struct Encode {
  Hfp8Cast p;
  int64_t whole;

  __device__ __forceinline__ void operator()(int64_t unit) const {
    const T* from = static_cast<const T*>(p.input) + unit * kUnit;
    uint8_t* to = static_cast<uint8_t*>(p.output) + unit * kUnit;
    if (unit >= whole) {
      for (int i = 0; i < kUnit && unit * kUnit + i < p.count; ++i) {
        to[i] = p.type.encode(from[i]);
        p.audit(from[i]);
      }
      return;
    }
    const auto values = Vector<T, kUnit>::load_streaming(from);
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kUnit; ++i) codes |= p.type.encode(values[i]) << 8 * i;
    store_bytes<kUnit, kUnit>(to, codes);
#pragma unroll
    for (int i = 0; i < kUnit; ++i) p.audit(values[i]);
  }
};

struct Decode {
  Hfp8Cast p;
  int64_t whole;

  __device__ __forceinline__ void operator()(int64_t unit) const {
    const uint8_t* from = static_cast<const uint8_t*>(p.input) + unit * kUnit;
    float* to = static_cast<float*>(p.output) + unit * kUnit;
    if (unit >= whole) {
      for (int i = 0; i < kUnit && unit * kUnit + i < p.count; ++i) to[i] = p.type.decode(from[i]);
      return;
    }
    const uint32_t codes = load_bytes<kUnit, kUnit>(from);
    Vector<float, kUnit> values;
#pragma unroll
    for (int i = 0; i < kUnit; ++i) values[i] = p.type.decode(codes >> 8 * i);
    values.store_streaming(to);
  }
};

}  // namespace

void launch_encode_hfp8(const Gpu& gpu, const Hfp8Cast& p) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const int64_t whole = aligned_to(kUnit * sizeof(T), p.input) ? p.count / kUnit : 0;
    launch_each(gpu, ceil_div(p.count, kUnit), Encode<T>{p, whole});
  });
}

void launch_decode_hfp8(const Gpu& gpu, const Hfp8Cast& p) {
  const int64_t whole = aligned_to(kUnit, p.input) ? p.count / kUnit : 0;
  launch_each(gpu, ceil_div(p.count, kUnit), Decode{p, whole});
}

template void launch_quantize_rows(const Gpu&, const QuantizeRows&, const Hfp8RowFormat&);
template void launch_dequantize_rows(const Gpu&, const DequantizeRows&, const Hfp8RowFormat&);

}  // namespace oprack
