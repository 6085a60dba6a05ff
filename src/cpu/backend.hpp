#pragma once

#include "format/backend.hpp"

namespace turnout::cpu {

[[nodiscard]] const format::Backend& backend();

}  // namespace turnout::cpu
