#include "pairs/sort.cuh"

#include "experts/order.h"

namespace oprack {

template void launch_sort(const Gpu&, const Keys&, const ExpertOrder&);

}  // namespace oprack
