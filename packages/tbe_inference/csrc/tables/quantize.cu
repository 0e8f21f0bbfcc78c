#include "oprack/codecs/affine_rows.h"
#include "oprack/codecs/rows.cuh"

namespace oprack {

template void launch_quantize_rows(const Gpu&, const QuantizeRows&, const NBitFormat<8>&);
template void launch_quantize_rows(const Gpu&, const QuantizeRows&, const NBitFormat<4>&);
template void launch_quantize_rows(const Gpu&, const QuantizeRows&, const NBitFormat<2>&);

}  // namespace oprack
