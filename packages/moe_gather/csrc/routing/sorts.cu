#include "pairs/orders.h"
#include "pairs/sort.cuh"

namespace oprack {

template void launch_sort(const Gpu&, const Keys&, const ShuffledOrder&);
template void launch_sort(const Gpu&, const Keys&, const PlanOrder&);
template void launch_sort(const Gpu&, const Keys&, const TokenOrder&);

}  // namespace oprack
