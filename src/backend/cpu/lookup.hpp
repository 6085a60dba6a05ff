#pragma once

#include "backend/common/lookup.hpp"
#include "backend/cpu/kernel.hpp"

namespace turnout::cpu {

void look_up(KernelSource kernels, const backend::Lookup& lookup);

}  // namespace turnout::cpu
