// What ranks compare at the start of a collective. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/integers.hpp"
#include "turnout/comm.hpp"

namespace turnout::comm {

enum class Collective : u8 {
  AllReduce,
  AllGather,
  ReduceScatter,
  AllToAll,
  Broadcast,
  Barrier,
  Reduce,
  AllToAllUneven,
};

struct Signature {
  Collective collective;
  Reduction reduction;
  int dtype;
  int root;
  u64 bits;  ///< The call, with its input's shape, in one word.
};

}  // namespace turnout::comm
