#include "oprack/module.h"

#include "oprack/codecs/rows_plan.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def(
      "plan_rows",
      [](int64_t width) {
        const auto plan = oprack::plan_rows(width);
        return py::dict("lanes"_a = 1 << plan.shift, "slots"_a = plan.slots);
      },
      "width"_a);
}
