// For ops with many arguments. A schema is a flat list, but its binding takes a few structs, each
// of which holds a run of that list. They are read in the order of their members:
//
//   struct Batch : ArgumentGroup {
//     Tensor indices = next<Tensor>();
//     int64_t pooling_mode = next<int64_t>();
//   };
#pragma once

#include <tuple>

#include "oprack/ops/registration.h"

namespace oprack {

struct ArgumentGroup {
  StableIValue*& stack;

  template <typename T>
  T next() {
    return torch::stable::detail::to<T>(*stack++);
  }
};

template <typename Result, typename... Groups>
void call_with_groups(Result (*binding)(const Groups&...), StableIValue* stack, uint64_t count) {
  StableIValue* unread = stack;
  const std::tuple<Groups...> groups{Groups{{unread}}...};  // Braces fix the order.
  STD_TORCH_CHECK(unread == stack + count, "oprack: a schema does not match its argument groups");
  const auto give = [&](const auto&... results) {
    ((*stack++ = torch::stable::detail::from(results)), ...);
  };
  if constexpr (std::is_void_v<Result>) {
    std::apply(binding, groups);
  } else {
    std::apply(give, std::apply(binding, groups));
  }
}

}  // namespace oprack

// `function` takes groups, and returns nothing or a tuple.
#define OPRACK_IMPL_GROUPS(name, function)                       \
  OPRACK_IMPL_BOXED(                                             \
      name, +[](StableIValue* stack, uint64_t count, uint64_t) { \
        oprack::call_with_groups(&function, stack, count);       \
      })
