#pragma once

#include "backend/common/lookup.hpp"

namespace turnout::cpu {

void look_up(const backend::Lookup& lookup);

}  // namespace turnout::cpu
