// StridedView as a DLPack producer.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>

#include "view.hpp"

namespace turnout::python {

inline constexpr const char* kTableAttribute = "__dlpack_c_exchange_api__";
inline constexpr const char* kTableCapsule = "dlpack_exchange_api";

/// The names of a capsule that holds `Managed`, before and after a consumer takes it.
template <class Managed>
struct CapsuleNames {
  static constexpr const char* kFresh = "dltensor";
  static constexpr const char* kUsed = "used_dltensor";
};
template <>
struct CapsuleNames<DLManagedTensorVersioned> {
  static constexpr const char* kFresh = "dltensor_versioned";
  static constexpr const char* kUsed = "used_dltensor_versioned";
};

struct CallDeleter {
  template <class Managed>
  void operator()(Managed* managed) const noexcept {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};
using ManagedTensor = std::unique_ptr<DLManagedTensorVersioned, CallDeleter>;

[[nodiscard]] ManagedTensor export_tensor(const View& view);

/// What `__dlpack__` returns. Only a versioned capsule has flags; read-only follows the view.
[[nodiscard]] nb::object export_capsule(const View& view, bool versioned, std::uint64_t flags = 0);

/// StridedView's C exchange API.
[[nodiscard]] const DLPackExchangeAPI& view_table();

}  // namespace turnout::python
