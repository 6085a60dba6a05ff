#pragma once

#include <span>

#include "checkpoint/importers/stored_matrix.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

/// The weight of this shape whose rows are those of the matrices, one after another. Each matrix of
/// a stack is made of equally many of them, and is read only while it is being packed.
[[nodiscard]] Weight load_weight(std::span<const StoredMatrix> matrices, const Dims& shape,
                                 const LoadOptions& options);

/// If gate and up rows are `interleaved`, the gate's come first in the result.
[[nodiscard]] Weight load_weight(const StoredWeight& weight, const LoadOptions& options,
                                 bool interleaved = false);

void check_group_size_has_format(const LoadOptions& options);
/// Raises what is wrong with the request, so that any later error is the file's.
void check_options(const StoredWeight& weight, const LoadOptions& options);

/// Refuses matrices that cannot be joined into one weight.
void check_same_storage(std::span<const StoredMatrix> matrices);

/// What that would take in memory, unless its scales turn out to fit a narrower type.
[[nodiscard]] i64 loaded_bytes(const StoredWeight& weight);

/// Calls `work`, for which a value that cannot be encoded is the file's fault.
template <class Work>
auto blaming_the_file(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::InvalidArgument) throw;
    throw Error(ErrorCode::Checkpoint, error.what());
  }
}

}  // namespace turnout::checkpoint
