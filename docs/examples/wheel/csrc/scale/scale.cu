#include "oprack/launch.cuh"
#include "scale/scale.h"

namespace oprack {

void launch_scale(const Gpu& gpu, const Scale& problem) {
  launch_each(gpu, problem.count, problem);
}

}  // namespace oprack
