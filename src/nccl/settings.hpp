// What the environment decides, since NCCL's interface has no argument for it.
#pragma once

#include "turnout/comm.hpp"

namespace turnout::nccl {

/// The thread's current GPU, or under TURNOUT_NCCL_DEVICE=cpu the CPU.
[[nodiscard]] Device current_place();

[[nodiscard]] comm::Options options_on(Device device);

}  // namespace turnout::nccl
