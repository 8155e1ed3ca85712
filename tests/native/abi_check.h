// Compares a prototype of the core with a vendor's, by what the calling convention sees.
#pragma once

#include <type_traits>

#include "core/abi.h"

using namespace kirigemm;

// A number or an enumeration must be one of the same size. A pointer must point to the like, unless ours is opaque.
template <typename Ours, typename Theirs>
constexpr bool alike() {
  using Our = std::remove_cv_t<Ours>;
  using Their = std::remove_cv_t<Theirs>;
  if constexpr (std::is_void_v<Our> || std::is_void_v<Their>)
    return std::is_same_v<Our, Their>;
  else if constexpr (std::is_same_v<Our, void*> || std::is_same_v<Our, const void*>)
    return std::is_pointer_v<Their> || std::is_same_v<Their, unsigned long long>;  // a handle or a device address
  else if constexpr (std::is_pointer_v<Our> && std::is_pointer_v<Their>)
    return alike<std::remove_pointer_t<Our>, std::remove_pointer_t<Their>>();
  else
    return sizeof(Our) == sizeof(Their) && std::is_pointer_v<Our> == std::is_pointer_v<Their> &&
           std::is_floating_point_v<Our> == std::is_floating_point_v<Their>;
}

template <typename Ours>
struct Prototype;

template <typename... Ours>
struct Prototype<int(Ours...)> {
  template <typename Result, typename... Theirs>
  static constexpr bool matches(Result (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) == sizeof...(Theirs))
      return alike<int, Result>() && (alike<Ours, Theirs>() && ...);
    else
      return false;
  }
};

#define MATCHES(symbol, ...) static_assert(Prototype<int(__VA_ARGS__)>::matches(&symbol), #symbol);
#define SAME(ours, theirs) static_assert((ours) == static_cast<long>(theirs), #theirs);
