#include "checkpoint/importers/column_order.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "base/parallel.hpp"
#include "base/rows.hpp"

namespace turnout::checkpoint {
namespace {

/// Bits that move from each word of one stored row to the same place in each word of a sorted one.
struct CodePiece {
  const u32* row;
  int shift;
  u32 mask;
  int place;
};

/// All the rows are read side by side, so that their cache misses overlap.
void join_pieces(std::span<const CodePiece> pieces, u32* out, i64 outputs) {
  using FourWords = u32 __attribute__((vector_size(16)));
  const auto join = [&]<class Words, int kCount>(i64 at) {
    Words joined[kCount] = {};
    for (const auto& [row, shift, mask, place] : pieces) {
      for (int i = 0; i < kCount; ++i) {
        Words words;
        std::memcpy(&words, row + at + i64{4} * i, sizeof words);
        joined[i] |= (words >> shift & mask) << place;
      }
    }
    std::memcpy(out + at, joined, sizeof joined);
  };
  i64 at = 0;
  for (; at + 32 <= outputs; at += 32) join.operator()<FourWords, 8>(at);
  for (; at < outputs; ++at) join.operator()<u32, 1>(at);
}

}  // namespace

bool has_groups_in_order(const StoredWeight& weight) {
  for (i64 index = 0; index < (weight.is_stack() ? weight.shape[0] : 1); ++index) {
    const Array order =
        column_order(StoredMatrix(weight, weight.is_stack() ? std::optional(index) : std::nullopt));
    const auto* const columns = static_cast<const int*>(order.data());
    if (!std::is_sorted(columns, columns + order.element_count())) return false;
  }
  return true;
}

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
      weight.group_index->reject(
          "puts column ", at % columns, " in group ", groups[at], ", not ", expected,
          ", though quantization_config has no desc_act without static_groups");
    }
  }
}

void require_same_order(const StoredMatrix& first, const StoredMatrix& second) {
  if (!first.weight->reordered || first.weight == second.weight) return;
  const Array ours = first.weight->group_index->read(first.index);
  const Array theirs = second.weight->group_index->read(second.index);
  for (i64 column = 0; column < ours.element_count(); ++column) {
    if (any_ints(ours)[column] == any_ints(theirs)[column]) continue;
    second.weight->group_index->reject(
        "differs from '", first.weight->group_index->name, "' at column ", column,
        ", but an expert's gate and up are one product, so desc_act must order them alike");
  }
}

Array column_order(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  const i64 columns = weight.shape[-1];
  Array result(DType::Int32, {columns});
  const std::span order(static_cast<int*>(result.data()), static_cast<std::size_t>(columns));
  const NamedTensor& tensor = *weight.group_index;
  const Array values = contiguous_on(Device::cpu(), tensor.read(matrix.index));
  const AnyInts groups = any_ints(values);
  for (i64 at = columns; at < values.element_count(); ++at) {
    if (groups[at] != groups[at % columns])
      tensor.reject("differs between the merged matrices, at column ", at % columns);
  }
  const i64 count = weight.scales->shape[-2];
  const i64 size = columns / count;
  std::vector<i64> filled(count);
  for (i64 column = 0; column < columns; ++column) {
    const i64 group = groups[column];
    if (group < 0 || group >= count) {
      tensor.reject("puts column ", column, " in group ", group,
                    ", but the scales are those of groups 0 to ", count - 1,
                    weight.may_be_slice ? "; a weight with desc_act cannot be cut along K" : "");
    }
    if (filled[group] == size) tensor.reject("puts more than ", size, " columns in group ", group);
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
      std::vector<CodePiece> pieces;
      for (int filled = 0; filled < 32;) {
        const i64 bit = word * 32 + filled;
        const auto within = static_cast<int>(bit % bits);
        const i64 source = i64{columns[bit / bits]} * bits + within;
        const auto shift = static_cast<int>(source % 32);
        const int taken = std::min({bits - within, 32 - filled, 32 - shift});
        pieces.push_back({static_cast<const u32*>(stored.data()) + source / 32 * outputs, shift,
                          (1U << taken) - 1, filled});
        filled += taken;
      }
      join_pieces(pieces, static_cast<u32*>(sorted.data()) + word * outputs, outputs);
    }
  });
  return contiguous_on(words.device(), sorted);
}

}  // namespace turnout::checkpoint
