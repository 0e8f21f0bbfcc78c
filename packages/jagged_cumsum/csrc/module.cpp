#include "oprack/module.h"

#include "sums/scan_plan.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def(
      "plan_scan",
      [](int64_t rows, int64_t vectors_per_row, int sm_count) {
        const auto plan = oprack::plan_scan(rows, vectors_per_row, sm_count);
        return py::dict("vectors_per_thread"_a = plan.vectors_per_thread,
                        "tiles_per_row"_a = plan.tiles_per_row);
      },
      "rows"_a, "vectors_per_row"_a, "sm_count"_a = 132);
  m.def("plan_tile_units", &oprack::plan_tile_units, "units"_a, "most"_a, "sm_count"_a = 132);
  m.def("plan_lanes", &oprack::plan_lanes, "length"_a, "per_lane"_a);
}
