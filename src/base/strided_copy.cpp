#include "base/strided_copy.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "base/parallel.hpp"

namespace turnout {
namespace {

static_assert(CopyPlan::kMaxAxes == Dims::kMaxRank + 1);

constexpr i64 kTaskBytes = i64{256} * 1024;

// Follows the destination's order in memory, so that writes are as close together as they can be.
void collect_axes(CopyPlan& plan, const Tensor& source, const Tensor& destination) {
  const auto bytes = static_cast<i64>(size_of(source.dtype()));
  plan.axes[0] = {bytes, 1, 1};
  for (int axis = source.rank() - 1; axis >= 0; --axis) {
    if (source.shape()[axis] == 1) continue;
    plan.axes[plan.rank++] = {source.shape()[axis], source.strides()[axis] * bytes,
                              destination.strides()[axis] * bytes};
  }
  std::ranges::sort(plan.axes + 1, plan.axes + plan.rank, {},
                    [](const CopyAxis& axis) { return std::abs(axis.destination_stride); });
}

void merge_axes(CopyPlan& plan) {
  int last = 0;
  for (int axis = 1; axis < plan.rank; ++axis) {
    CopyAxis& inner = plan.axes[last];
    const CopyAxis outer = plan.axes[axis];
    if (outer.source_stride == inner.source_stride * inner.extent &&
        outer.destination_stride == inner.destination_stride * inner.extent) {
      inner.extent *= outer.extent;
    } else {
      plan.axes[++last] = outer;
    }
  }
  plan.rank = last + 1;
}

// The innermost axis is a run of bytes on entry.
void widen_unit(CopyPlan& plan) {
  u64 offsets = CopyPlan::kMaxUnitBytes | static_cast<u64>(plan.axes[0].extent) |
                reinterpret_cast<std::uintptr_t>(plan.source) |
                reinterpret_cast<std::uintptr_t>(plan.destination);
  for (int axis = 1; axis < plan.rank; ++axis) {
    offsets |= static_cast<u64>(plan.axes[axis].source_stride) |
               static_cast<u64>(plan.axes[axis].destination_stride);
  }
  plan.unit_bytes = 1 << __builtin_ctzl(offsets);
  plan.axes[0] = {plan.axes[0].extent / plan.unit_bytes, plan.unit_bytes, plan.unit_bytes};
  if (plan.axes[0].extent == 1 && plan.rank > 1) {
    std::copy(plan.axes + 1, plan.axes + plan.rank, plan.axes);
    --plan.rank;
  }
}

template <int kBytes>
void copy_units(CopyAddresses at, CopyAxis axis, i64 count) {
  for (i64 unit = 0; unit < count; ++unit) {
    std::memcpy(at.destination + unit * axis.destination_stride,
                at.source + unit * axis.source_stride, kBytes);
  }
}

void copy_along_axis(const CopyPlan& plan, CopyAddresses at, i64 count) {
  if (plan.has_runs()) {
    std::memcpy(at.destination, at.source, static_cast<std::size_t>(count * plan.unit_bytes));
    return;
  }
  switch (plan.unit_bytes) {
      // clang-format off
    case 1: return copy_units<1>(at, plan.axes[0], count);
    case 2: return copy_units<2>(at, plan.axes[0], count);
    case 4: return copy_units<4>(at, plan.axes[0], count);
    case 8: return copy_units<8>(at, plan.axes[0], count);
    default: return copy_units<16>(at, plan.axes[0], count);
      // clang-format on
  }
}

}  // namespace

CopyPlan plan_copy(const Tensor& source, const Tensor& destination) {
  CopyPlan plan;
  plan.source = static_cast<const u8*>(source.data());
  plan.destination = static_cast<u8*>(destination.data());
  collect_axes(plan, source, destination);
  merge_axes(plan);
  widen_unit(plan);
  plan.units = source.element_count() * static_cast<i64>(size_of(source.dtype())) / plan.unit_bytes;
  return plan;
}

void copy_on_host(const CopyPlan& plan) {
  const i64 task_units = kTaskBytes / plan.unit_bytes;
  const i64 extent = plan.axes[0].extent;
  parallel_for(ceil_div(plan.units, task_units), [&](i64 task, int) {
    const i64 end = std::min(plan.units, (task + 1) * task_units);
    for (i64 unit = task * task_units; unit < end;) {
      const i64 count = std::min(end - unit, extent - unit % extent);
      copy_along_axis(plan, locate(plan, unit), count);
      unit += count;
    }
  });
}

}  // namespace turnout
