// The calls between ncclGroupStart and ncclGroupEnd. A call outside them is a group of its own.
#pragma once

#include <functional>
#include <memory>

#include "nccl/rank.hpp"

namespace turnout::nccl {

/// Whether this thread is between the two.
[[nodiscard]] bool is_grouping();

/// Set-up, which waits on the host for other ranks. Those of one `rank` run in order.
void add_set_up(const std::shared_ptr<Rank>& rank, std::function<void()> work);
void add_collective(const std::shared_ptr<Rank>& rank, Stream stream, std::function<void()> work);
void add_message(const std::shared_ptr<Rank>& rank, Stream stream, const comm::Message& message,
                 bool sends);

/// Takes a refused call's place, so that no later one pairs with a peer's earlier one.
[[nodiscard]] std::function<void()> refusal(const Joined& joined, const std::exception& error);

/// Runs `add`, which adds a call to the thread's group or else to one that ends at once.
ncclResult_t grouped(const char* function, const std::function<void()>& add);

}  // namespace turnout::nccl
