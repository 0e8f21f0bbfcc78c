// The lookup of lookup/lookup.h, for quantized tables.
#pragma once

#include "lookup/lookup.h"
#include "tables/row_accessor.h"

namespace oprack {

// What the host knows of the tables' formats.
struct Formats {
  // By RowType: a number that divides those tables' widths, or 0 if there is no such table. It is 1
  // if their addresses or their outputs do not suit vectors.
  int64_t divisors[kRowTypes];
  bool may_be_unaligned;  // Whether any `kind` may have kUnaligned.
};

void forward_cpu(const Lookup& lookup, const QuantizedRows& rows);
void launch_forward(const Gpu& gpu, const Lookup& lookup, const QuantizedRows& rows,
                    const Formats& formats);

}  // namespace oprack
