#include "comm/tensor_checks.hpp"

#include "base/fail.hpp"
#include "base/integers.hpp"

namespace turnout::comm {

void check_tensor(const char* operation, const char* name, const Tensor& tensor, Device device) {
  constexpr i64 kMostElements = i64{1} << 44;
  if (tensor.device() != device) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is on ", tensor.device(),
         ", but the communicator is on ", device);
  }
  if (tensor.element_count() == 0) return;
  if (!tensor.is_contiguous()) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " has shape ", tensor.shape(),
         " and strides ", tensor.strides(), ", but must be contiguous");
  }
  if (tensor.data() == nullptr ||
      reinterpret_cast<u64>(tensor.data()) % size_of(tensor.dtype()) != 0) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is at address ", tensor.data(),
         ", where no ", tensor.dtype(), " can be");
  }
  if (tensor.element_count() >= kMostElements)
    fail(ErrorCode::InvalidArgument, operation, ": ", name,
         " has too many elements: ", tensor.shape());
}

void check_rank(const char* operation, const char* name, int rank, int size) {
  if (rank < 0 || rank >= size)
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is ", rank,
         ", but must be from 0 to ", size - 1);
}

}  // namespace turnout::comm
