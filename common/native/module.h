// What every wheel's pybind11 module has. These modules see no torch header.
#pragma once

#include <pybind11/pybind11.h>

namespace oprack {

inline void bind_build_facts(pybind11::module_& m) {
  m.attr("cuda_version") = OPRACK_CUDA_VERSION;  // Empty in a CPU-only build.
  m.attr("architectures") = OPRACK_ARCHS;        // Such as "80+PTX,90a".
}

}  // namespace oprack
