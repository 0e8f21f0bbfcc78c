#pragma once

#include "oprack/parallel_cpu.h"
#include "quantize/dequantize_int4.h"

namespace oprack {

inline void dequantize_int4_cpu(const DequantizeInt4& p) {
  dispatch_float(p.output_dtype, [&]<typename T>() {
    parallel_each(p.packed.rows, p.width, [&](int64_t row) {
      T* to = static_cast<T*>(p.output) + row * p.width;
      p.read(row, 0, p.width, [&](int i, float x) { to[i] = x; });
    });
  });
}

}  // namespace oprack
