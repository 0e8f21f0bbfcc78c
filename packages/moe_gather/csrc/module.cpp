#include "oprack/module.h"

#include "oprack/codecs/fp8_rows_plan.h"
#include "pairs/chunks_plan.h"
#include "pairs/sort_plan.h"
#include "permute/gather_plan.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def(
      "plan_gather",
      [](int64_t pairs, int64_t tokens, int64_t vectors_per_row, int per_lane) {
        const auto plan = oprack::plan_gather(pairs, tokens, vectors_per_row, per_lane);
        return py::dict("lanes"_a = plan.lanes, "chunks_per_row"_a = plan.chunks_per_row,
                        "chunk_major"_a = plan.chunk_major);
      },
      "pairs"_a, "tokens"_a, "vectors_per_row"_a, "per_lane"_a = 4);
  m.def(
      "plan_chunks",
      [](int64_t vectors_per_row) {
        const oprack::ChunkPlan plan(vectors_per_row);
        return py::dict("lanes"_a = plan.lanes, "chunks_per_row"_a = plan.chunks.value);
      },
      "vectors_per_row"_a);
  m.def(
      "plan_sort",
      [](int64_t pairs, int64_t keys, int sm_count) {
        const auto plan = oprack::plan_sort(pairs, keys, sm_count);
        return py::dict("chunks"_a = plan.chunks, "key_ranges"_a = plan.key_ranges,
                        "keys_per_range"_a = plan.keys_per_range);
      },
      "pairs"_a, "keys"_a, "sm_count"_a);
  m.def("plan_row_threads", &oprack::plan_row_threads, "vectors_per_row"_a);
  m.def("plan_quantized_run", &oprack::plan_quantized_run, "pairs"_a, "tokens"_a, "row_bytes"_a);
}
