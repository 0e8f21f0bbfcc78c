#pragma once

#include <cstdlib>
#include <string_view>

namespace oprack {

// Whether the environment variable is "1".
inline bool env_flag(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace oprack
