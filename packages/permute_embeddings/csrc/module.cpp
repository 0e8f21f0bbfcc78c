#include "oprack/module.h"

#include "columns/column_copy_plan.h"

using namespace pybind11::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def("plan_rows_per_block", &oprack::plan_rows_per_block, "rows"_a, "column_tiles"_a,
        "row_bytes"_a, "sm_count"_a = 132, "segments"_a = 256);
  m.def("plan_staged_rows", &oprack::plan_staged_rows, "rows"_a, "segments"_a, "source_bytes"_a,
        "row_bytes"_a, "tensors"_a = 2);
  m.def("plan_prefetched_rows", &oprack::plan_prefetched_rows, "column_tiles"_a, "source_bytes"_a,
        "row_bytes"_a);
}
