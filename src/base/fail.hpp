#pragma once

#include <sstream>

#include "turnout/error.hpp"
#include "turnout/tensor.hpp"

namespace turnout {

/// Throws an Error whose message joins `parts`. Dtypes, devices, shapes and formats print by name.
template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  std::ostringstream message;
  const auto append = [&message](const auto& part) {
    if constexpr (requires { to_string(part); }) {
      message << to_string(part);
    } else {
      message << part;
    }
  };
  (append(parts), ...);
  throw Error(code, message.str());
}

}  // namespace turnout
