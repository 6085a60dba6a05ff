// ncclMemAlloc's memory. It belongs to no communicator, so it cannot be in a symmetric heap.
#include "runtime/memory.hpp"

#include <map>
#include <mutex>

#include "comm/health.hpp"
#include "nccl/results.hpp"
#include "nccl/settings.hpp"

namespace turnout::nccl {
namespace {

struct Allocations {
  std::mutex mutex;
  std::map<void*, std::shared_ptr<void>> owners;
};

Allocations& allocations() {
  static auto* const all = new Allocations;
  return *all;
}

std::shared_ptr<void> allocate_on(Device device, std::size_t bytes) {
  if (!device.is_cuda()) return comm::allocate_shared_with_host(device, bytes);
  return {cuda::allocate(device.index, bytes), [=](void* data) { cuda::free(device.index, data); }};
}

}  // namespace
}  // namespace turnout::nccl

using namespace turnout;
using namespace turnout::nccl;

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  return result_of(__func__, [&] {
    given("ptr", pointer) = nullptr;
    if (bytes == 0) return;
    if (static_cast<i64>(bytes) < 0)
      fail(ErrorCode::InvalidArgument, "size is ", bytes, ", but must be below 2^63");
    const std::shared_ptr<void> owner = allocate_on(current_place(), bytes);
    const std::scoped_lock lock(allocations().mutex);
    allocations().owners[*pointer = owner.get()] = owner;
  });
}
TURNOUT_NCCL_ALIAS(ncclMemAlloc);

ncclResult_t ncclMemFree(void* pointer) {
  return result_of(__func__, [&] {
    std::unique_lock lock(allocations().mutex);
    const auto entry = allocations().owners.extract(pointer);
    lock.unlock();  // Freeing waits for the GPU.
    if (!entry && pointer != nullptr)
      fail(ErrorCode::InvalidArgument, pointer, " is not from ncclMemAlloc, or has been freed");
  });
}
TURNOUT_NCCL_ALIAS(ncclMemFree);
