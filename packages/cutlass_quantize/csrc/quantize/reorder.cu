#include "quantize/reorder.h"

#include "oprack/launch.cuh"

namespace oprack {

void launch_reorder_columns(const Gpu& gpu, const ReorderColumns& p) {
  launch_each(gpu, p.jobs(), p);
}

}  // namespace oprack
