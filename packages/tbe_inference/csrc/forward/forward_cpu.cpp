#include "forward/forward.h"
#include "lookup/lookup_cpu.h"
#include "tables/row_accessor_cpu.h"

namespace oprack {

void forward_cpu(const Lookup& p, const QuantizedRows& rows) { lookup_cpu(p, rows); }

}  // namespace oprack
