// The lookup of lookup/lookup.h, for the row accessors of training.
#pragma once

#include "lookup/lookup.h"
#include "tables/row_accessor.h"

namespace oprack {

void forward_cpu(const Lookup& lookup, const RowAccessor& rows);
void launch_forward(const Gpu& gpu, const Lookup& lookup, const RowAccessor& rows);

}  // namespace oprack
