#pragma once

#include "oprack/parallel_cpu.h"
#include "scale/scale.h"

namespace oprack {

inline void scale_cpu(const Scale& problem) { parallel_each(problem.count, 1, problem); }

}  // namespace oprack
