// GPTQ's `g_idx`, which gives each column's group. The kernels take a group's columns to be
// neighbours, so with `desc_act` they are sorted, and the weight keeps their order.
#pragma once

#include "checkpoint/importers/stored_matrix.hpp"

namespace turnout::checkpoint {

/// Whether its `g_idx`, which it must have, leaves every column where it is.
[[nodiscard]] bool has_groups_in_order(const StoredWeight& weight);

/// For one matrix of a stack, or for all.
void require_groups_in_order(const StoredWeight& weight, std::optional<i64> index);

/// Refuses matrices that are to be rows of one, such as gate and up, unless they share their order.
void require_same_order(const StoredMatrix& first, const StoredMatrix& second);

/// int32 [K] on the CPU: the stored column that each sorted one is.
[[nodiscard]] Array column_order(const StoredMatrix& matrix);

/// GPTQ's words [K*bits/32,N] with their codes in that order, on their own device.
[[nodiscard]] Array sort_columns(const Array& words, int bits, const Array& order);

}  // namespace turnout::checkpoint
