#include "ids/ads.h"
#include "sparse/segment_copy.cuh"

namespace oprack {

template void launch_segment_copy(const Gpu&, const SegmentCopy&, const AdLengths&);
template void launch_segment_copy(const Gpu&, const SegmentCopy&, const AdBags&);

}  // namespace oprack
