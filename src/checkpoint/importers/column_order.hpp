// GPTQ's `g_idx`, which gives each column's group. The kernels take a group's columns to be
// neighbours, so with `desc_act` they are sorted, and the activations must be put in their order.
#pragma once

#include "checkpoint/importers/stored_matrix.hpp"

namespace turnout::checkpoint {

inline constexpr const char* kNeedsSorting =
    "; a weight that desc_act reordered loads only by itself, with Checkpoint.sorted_weight";

/// For one matrix of a stack, or for all.
void require_groups_in_order(const StoredWeight& weight, std::optional<i64> index);

/// int32 [K] on the CPU: the stored column that each sorted one is. Without a `g_idx`, 0 to K - 1.
[[nodiscard]] Array column_order(const StoredMatrix& matrix);

/// GPTQ's words [K*bits/32,N] with their codes in that order, on their own device.
[[nodiscard]] Array sort_columns(const Array& words, int bits, const Array& order);

}  // namespace turnout::checkpoint
