#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/device_comm_state.hpp"
#include "comm/kernels/params.hpp"
#include "comm/launch_order.hpp"
#include "comm/signatures.hpp"
#include "runtime/kernel.hpp"

namespace turnout::comm {

[[nodiscard]] bool can_reduce(DType dtype);

/// One kernel for each type that can be reduced.
[[nodiscard]] std::vector<cuda::KernelSource> collective_sources(bool across_nodes);

void load_collectives(int device, bool across_nodes);

/// A communicator's collectives: their buffers and their launches.
class Collectives {
 public:
  /// Collective.
  explicit Collectives(detail::CommState& state);

  /// The tensors have been checked. `span` is that of CollectiveParams.
  void run(const Signature& call, const void* in, void* out, u64 span, Stream stream);
  /// The same for an uneven all-to-all, with each rank's count of elements.
  void run_uneven(const Tensor& x, const Tensor& out, std::span<const i64> sent,
                  std::span<const i64> received, Stream stream);

  /// Null on a CPU.
  [[nodiscard]] LaunchOrder* order() { return order_ ? &*order_ : nullptr; }
  [[nodiscard]] const CollectiveParams& params() const { return params_; }

 private:
  void launch(CollectiveParams params, Stream stream);
  [[nodiscard]] u64 place_of(const void* data, u64 bytes) const;

  detail::CommState& state_;
  std::optional<LaunchOrder> order_;
  std::vector<const cuda::Kernel*> kernels_;
  std::shared_ptr<detail::Registration> shared_;
  std::shared_ptr<detail::Registration> net_buffer_;
  std::shared_ptr<detail::DeviceCommState> device_comm_;
  CollectiveParams params_;
  /// Where an uneven all-to-all's parts start, [rank][input, output][part and end], in host memory.
  std::shared_ptr<void> starts_;
};

}  // namespace turnout::comm
