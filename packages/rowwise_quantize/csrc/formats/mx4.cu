#include "formats/mx4.h"
#include "oprack/codecs/rows.cuh"

namespace oprack {

template void launch_quantize_rows(const Gpu&, const QuantizeRows&, const Mx4Format&);
template void launch_dequantize_rows(const Gpu&, const DequantizeRows&, const Mx4Format&);

}  // namespace oprack
