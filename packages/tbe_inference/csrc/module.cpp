#include "oprack/module.h"

PYBIND11_MODULE(_native, m) { oprack::bind_build_facts(m); }
