// Whether a call gets the Hopper kernels or the portable ones.
#pragma once

#include "oprack/environment.h"

namespace oprack {

#ifdef OPRACK_WITH_SM90A
inline constexpr bool kWithSm90a = true;
#else
inline constexpr bool kWithSm90a = false;
#endif

inline bool has_hopper_kernels(int arch) {
  static const bool forced = env_flag("OPRACK_FORCE_GEMM_FALLBACK");
  return kWithSm90a && arch == 90 && !forced;
}

}  // namespace oprack
