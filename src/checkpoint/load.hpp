#pragma once

#include <optional>
#include <span>

#include "checkpoint/stored_weight.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

/// A stored weight, or one matrix of a stored stack.
struct StoredMatrix {
  const StoredWeight* weight = nullptr;
  std::optional<i64> index = std::nullopt;
};

/// The weight of this shape whose rows are those of the matrices, one after another.
[[nodiscard]] Weight load_weight(std::span<const StoredMatrix> matrices, const Dims& shape,
                                 const LoadOptions& options);

[[nodiscard]] Weight load_weight(const StoredWeight& weight, const LoadOptions& options);

/// A float32 copy of a float tensor, or of one slice of it, all of whose values are finite.
[[nodiscard]] Array load_floats(const StoredTensor& tensor, std::optional<i64> index = {});

}  // namespace turnout::checkpoint
