#include "checkpoint/importers/column_order.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "base/parallel.hpp"
#include "base/rows.hpp"

namespace turnout::checkpoint {

void require_groups_in_order(const StoredWeight& weight, std::optional<i64> index) {
  const Array values = contiguous_on(Device::cpu(), weight.group_index->read(index));
  const AnyInts groups = any_ints(values);
  const i64 count = values.element_count();
  const i64 columns = weight.shape[-1];
  const i64 size = columns / weight.scales->shape[-2];
  // A slice along K goes on counting where the one before it stopped.
  const i64 first = weight.may_be_slice ? std::clamp<i64>(groups[0], 0, i64{1} << 32) : 0;
  for (i64 start = 0; start < count; start += size) {
    const i64 expected = first + start % columns / size;
    for (i64 at = start; at < start + size; ++at) {
      if (groups[at] == expected) continue;
      weight.group_index->reject("puts column ", at % columns, " in group ", groups[at], ", not ",
                                 expected, kNeedsSorting);
    }
  }
}

Array column_order(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  const i64 columns = weight.shape[-1];
  Array result(DType::Int32, {columns});
  const std::span order(static_cast<int*>(result.data()), static_cast<std::size_t>(columns));
  std::iota(order.begin(), order.end(), 0);
  if (weight.group_index == nullptr) return result;
  const NamedTensor& tensor = *weight.group_index;
  const Array values = contiguous_on(Device::cpu(), tensor.read(matrix.index));
  const AnyInts groups = any_ints(values);
  for (i64 at = columns; at < values.element_count(); ++at) {
    if (groups[at] != groups[at % columns])
      tensor.reject("differs between the merged matrices, at column ", at % columns);
  }
  const i64 count = weight.scales->shape[-2];
  const i64 size = columns / count;
  i64 first = 0;
  if (weight.may_be_slice) {
    first = i64{1} << 32;
    for (i64 at = 0; at < columns; ++at) first = std::clamp<i64>(groups[at], 0, first);
  }
  std::vector<i64> filled(count);
  for (i64 column = 0; column < columns; ++column) {
    const i64 stored = groups[column];
    if (stored < first || stored >= first + count) {
      tensor.reject("puts column ", column, " in group ", stored,
                    ", but the scales are those of groups ", first, " to ", first + count - 1);
    }
    const i64 group = stored - first;
    if (filled[group] == size) tensor.reject("puts more than ", size, " columns in group ", stored);
    order[group * size + filled[group]++] = static_cast<int>(column);
  }
  return result;
}

Array sort_columns(const Array& words, int bits, const Array& order) {
  const std::span columns(static_cast<const int*>(order.data()),
                          static_cast<std::size_t>(order.element_count()));
  if (std::ranges::is_sorted(columns)) return words;
  const Array stored = contiguous_on(Device::cpu(), words);
  const Array sorted(DType::Int32, stored.shape());
  const i64 outputs = stored.shape()[1];
  // A word's codes come from a few others, and in the same way for every output.
  for_each_block(stored.shape()[0], 16, [&](i64 begin, i64 end) {
    for (i64 word = begin; word < end; ++word) {
      u32* const to = static_cast<u32*>(sorted.data()) + word * outputs;
      std::fill_n(to, outputs, 0);
      for (int filled = 0; filled < 32;) {
        const i64 bit = word * 32 + filled;
        const auto within = static_cast<int>(bit % bits);
        const i64 source = i64{columns[bit / bits]} * bits + within;
        const auto shift = static_cast<int>(source % 32);
        const int taken = std::min({bits - within, 32 - filled, 32 - shift});
        const u32* const from = static_cast<const u32*>(stored.data()) + source / 32 * outputs;
        const u32 mask = (1U << taken) - 1;
        for (i64 at = 0, count = outputs; at < count; ++at)
          to[at] |= (from[at] >> shift & mask) << filled;
        filled += taken;
      }
    }
  });
  return contiguous_on(words.device(), sorted);
}

}  // namespace turnout::checkpoint
