#include "oprack/module.h"

#include "gather_scale.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def(
      "plan_gather",
      [](int64_t pairs, int64_t tokens, int64_t vectors_per_row) {
        const auto plan = oprack::plan_gather(pairs, tokens, vectors_per_row);
        return py::dict("lanes"_a = plan.lanes, "pieces_per_row"_a = plan.pieces_per_row,
                        "piece_major"_a = plan.piece_major);
      },
      "pairs"_a, "tokens"_a, "vectors_per_row"_a);
}
