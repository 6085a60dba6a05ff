#pragma once

#include <span>
#include <string_view>

#include "backend/common/backend.hpp"

namespace turnout::cpu {

/// The back ends for one instruction set.
struct Path {
  std::string_view name;
  int vector_bytes;
  const backend::Backend& (*backend)(const Numerics& numerics);
};

/// The paths that this processor can run, the fastest first.
[[nodiscard]] std::span<const Path> supported_paths();

/// The path that TURNOUT_CPU_ISA names, or else the fastest. Throws if it names no supported path.
[[nodiscard]] const Path& chosen_path();

/// The chosen path's back end.
[[nodiscard]] const backend::Backend& backend(const Numerics& numerics);

}  // namespace turnout::cpu
