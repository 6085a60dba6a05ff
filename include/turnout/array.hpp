#pragma once

#include <memory>
#include <utility>

#include "turnout/tensor.hpp"

namespace turnout {

/// A tensor that keeps its memory alive. Copies share that memory.
class Array : public Tensor {
 public:
  /// Allocates contiguous, uninitialized memory, aligned to 256 bytes.
  Array(DType dtype, const Dims& shape, Device device = {});
  Array(const Tensor& view, std::shared_ptr<const void> owner)
      : Tensor(view), owner_(std::move(owner)) {}

 private:
  std::shared_ptr<const void> owner_;
};

/// Copies between tensors of one shape and dtype, with any strides, on any devices. A copy within
/// one GPU is ordered on `stream`; any other has finished on return. The two must not overlap.
void copy(const Tensor& source, const Tensor& destination, Stream stream = nullptr);

/// Waits for the work queued on `stream`, and throws if any of it failed.
void synchronize(Device device, Stream stream = nullptr);

}  // namespace turnout
