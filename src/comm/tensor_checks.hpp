#pragma once

#include "turnout/tensor.hpp"

namespace turnout::comm {

/// Throws unless the tensor is contiguous and aligned, and on the communicator's device.
void check_tensor(const char* operation, const char* name, const Tensor& tensor, Device device);

/// Throws unless `rank` is one of `size` ranks.
void check_rank(const char* operation, const char* name, int rank, int size);

}  // namespace turnout::comm
