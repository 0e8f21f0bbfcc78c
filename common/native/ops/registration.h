// Registers a binding with torch, through the LibTorch stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>

// One binding serves both devices. A CPU-only build takes the CUDA key too, to explain itself.
#define OPRACK_IMPL_BOXED(name, boxed)                               \
  STABLE_TORCH_LIBRARY_IMPL(oprack, CPU, m) { m.impl(name, boxed); } \
  STABLE_TORCH_LIBRARY_IMPL(oprack, CUDA, m) { m.impl(name, boxed); }

// Nothing checks that the parameter types match the schema: keep the two side by side.
#define OPRACK_IMPL(name, function) OPRACK_IMPL_BOXED(name, TORCH_BOX(&function))
