#include "support/buffers.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "support/random.hpp"
#include "support/values.hpp"

namespace turnout::test {
namespace {

constexpr std::int64_t kGuardBytes = 4096;
constexpr unsigned char kFill = 0xff;

std::int64_t element_bytes(DType dtype) { return static_cast<std::int64_t>(size_of(dtype)); }

/// The distance in elements from the lowest element to the highest, over the axes that `count`.
template <class Predicate>
std::int64_t reach(const Dims& shape, const Dims& strides, Predicate count) {
  std::int64_t distance = 0;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return 0;
    if (count(strides[axis])) distance += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  return distance;
}

Array filled_memory(DType dtype, const Dims& shape, const Dims& strides, Device device,
                    std::int64_t misalignment) {
  const std::int64_t elements = 1 + reach(shape, strides, [](std::int64_t) { return true; });
  const std::int64_t bytes = 2 * kGuardBytes + misalignment + elements * element_bytes(dtype);
  const Array memory(DType::UInt8, {bytes});
  std::memset(memory.data(), kFill, static_cast<std::size_t>(bytes));
  return device.is_cuda() ? copy_to(device, memory) : memory;
}

Tensor view_inside(const Array& memory, DType dtype, const Dims& shape, const Dims& strides,
                   std::int64_t misalignment) {
  const std::int64_t below = reach(shape, strides, [](std::int64_t stride) { return stride < 0; });
  const std::int64_t offset = kGuardBytes + misalignment + below * element_bytes(dtype);
  return {static_cast<std::byte*>(memory.data()) + offset, dtype, shape, strides, memory.device()};
}

/// Puts the fill back over the elements of a tensor with this layout that starts at `first`.
void refill(const Tensor& layout, int axis, unsigned char* first) {
  const std::int64_t size = element_bytes(layout.dtype());
  if (axis == layout.rank()) {
    std::fill_n(first, size, kFill);
  } else if (axis + 1 == layout.rank() && layout.strides()[axis] == 1) {
    std::fill_n(first, layout.shape()[axis] * size, kFill);
  } else {
    for (std::int64_t index = 0; index < layout.shape()[axis]; ++index) {
      refill(layout, axis + 1, first + index * layout.strides()[axis] * size);
    }
  }
}

/// Checks a copy of `memory`, in which `tensor` lies, leaving out its elements if `skip_elements`.
::testing::AssertionResult still_filled(const Tensor& memory, const Tensor& tensor,
                                        bool skip_elements) {
  const Array snapshot = copy_to(Device::cpu(), memory);
  auto* const begin = static_cast<unsigned char*>(snapshot.data());
  auto* const end = begin + snapshot.element_count();
  auto* const first =
      begin + (static_cast<std::byte*>(tensor.data()) - static_cast<std::byte*>(memory.data()));
  if (skip_elements) refill(tensor, 0, first);
  const auto* changed = std::find_if(begin, end, [](unsigned char byte) { return byte != kFill; });
  if (changed == end) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "byte " << changed - first << " from the start of a " << to_string(tensor.dtype())
         << " " << to_string(tensor.shape()) << " was written";
}

}  // namespace

Fenced::Fenced(DType dtype, const Dims& shape, Device device)
    : Fenced(dtype, shape, Tensor(nullptr, dtype, shape).strides(), device) {}

Fenced::Fenced(DType dtype, const Dims& shape, const Dims& strides, Device device,
               std::int64_t misalignment)
    : Fenced(filled_memory(dtype, shape, strides, device, misalignment), dtype, shape, strides,
             misalignment) {}

Fenced::Fenced(const Array& memory, DType dtype, const Dims& shape, const Dims& strides,
               std::int64_t misalignment)
    : Array(view_inside(memory, dtype, shape, strides, misalignment),
            std::make_shared<const Array>(memory)),
      memory_(memory) {}

::testing::AssertionResult Fenced::fence_intact() const {
  return still_filled(memory_, *this, true);
}

::testing::AssertionResult Fenced::untouched() const { return still_filled(memory_, *this, false); }

Workspace::Workspace(std::size_t bytes, Device device)
    : memory_(DType::UInt8, {static_cast<std::int64_t>(bytes)}, {1}, device, 1) {
  // Half of the words are NaN, and the others would be wild as counters or indices.
  Random random(bytes);
  const Array garbage(DType::UInt64, {static_cast<std::int64_t>(bytes / 8 + 1)});
  std::generate_n(static_cast<std::uint64_t*>(garbage.data()), garbage.element_count(),
                  [&] { return random.bits() | 0xffffffffU; });
  copy(Tensor(garbage.data(), DType::UInt8, memory_.shape()), memory_);
}

}  // namespace turnout::test
