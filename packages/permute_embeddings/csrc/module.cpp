#include "oprack/module.h"

#include "column_copy.h"

using namespace pybind11::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def("plan_rows_per_block", &oprack::plan_rows_per_block, "rows"_a, "column_tiles"_a,
        "row_bytes"_a, "sm_count"_a = 132);
}
