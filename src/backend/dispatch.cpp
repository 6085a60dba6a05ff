#include "backend/dispatch.hpp"

#include "backend/cpu/backend.hpp"
#include "backend/cpu/packing.hpp"
#include "backend/cuda/backend.hpp"
#include "backend/cuda/packing.hpp"

namespace turnout {

const backend::Backend& backend_of(Device device, const Numerics& numerics, int sms) {
  return device.is_cuda() ? gpu::backend(device.index, numerics, sms) : cpu::backend(numerics);
}

const backend::Packing& packing_of(Device device) {
  return device.is_cuda() ? gpu::packing(device.index) : cpu::packing();
}

}  // namespace turnout
