#include "runtime/capabilities.hpp"

#include <array>

#include "runtime/driver.hpp"
#include "runtime/per_device.hpp"

namespace turnout::cuda {
namespace {

Capabilities ask(int device) {
  const Driver& api = driver();
  CUdevice handle = 0;
  check(api.cuDeviceGet(&handle, device), "finding the GPU");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    return api.cuDeviceGetAttribute(&value, which, handle) == CUDA_SUCCESS ? value : 0;
  };

  Capabilities found;
  std::array<char, 256> name{};
  check(api.cuDeviceGetName(name.data(), name.size(), handle), "asking the GPU's name");
  found.name = name.data();
  check(api.cuDeviceTotalMem(&found.memory_bytes, handle), "asking the GPU's memory size");
  found.major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  found.minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  found.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  found.shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  found.shared_bytes_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  found.l2_bytes = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
  found.policy_window_bytes =
      static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE));
  // Clocks come in kilohertz and the bus in bits; memory moves data on both edges.
  found.memory_bytes_per_second = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                                  attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  found.clock_hertz = 1e3 * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  found.wgmma = found.major == 9;
  found.tma = found.major >= 9;
  found.clusters = attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) != 0;
  found.pdl = found.major >= 9;
  return found;
}

}  // namespace

void require_supported(Architecture architecture) {
  if (architecture.number() < kOldestArchitecture.number()) {
    fail(ErrorCode::Unavailable, "this GPU is sm_", architecture.number(),
         ", but Turnout needs sm_", kOldestArchitecture.number(), " (Ampere) or newer");
  }
}

int device_count() noexcept {
  try {
    return driver().device_count;
  } catch (const std::exception&) {
    return 0;
  }
}

const Capabilities& capabilities(int device) {
  static auto* const all = new PerDevice<Capabilities>;
  return all->get(device, [device] { return ask(device); });
}

}  // namespace turnout::cuda
