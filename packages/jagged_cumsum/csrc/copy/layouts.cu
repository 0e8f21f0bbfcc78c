#include "copy/layouts.h"

#include "sparse/segment_copy.cuh"

namespace oprack {

template void launch_segment_copy(const Gpu&, const SegmentCopy&, const Padding&);
template void launch_segment_copy(const Gpu&, const SegmentCopy&, const Unpadding&);
template void launch_segment_numbers(const Gpu&, const SegmentNumbers&, const Counting&);

}  // namespace oprack
