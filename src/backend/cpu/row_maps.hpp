// A row map cuts the rows of a product into blocks, and says which input each row reads.
#pragma once

#include <algorithm>
#include <span>

#include "backend/cpu/kernel.hpp"
#include "base/arena.hpp"
#include "base/integers.hpp"
#include "base/rows.hpp"

namespace turnout::cpu {

/// Consecutive rows that use the same expert.
struct Block {
  int expert = 0;
  int first = 0;
  int count = 0;
};

/// Every row uses the one matrix.
struct DenseRows {
  i64 rows = 0;
  int block_rows = kBlockRows;

  [[nodiscard]] i64 blocks() const { return ceil_div(rows, block_rows); }
  [[nodiscard]] Block block(i64 index) const {
    const i64 first = index * rows / blocks();
    return {0, static_cast<int>(first), static_cast<int>((index + 1) * rows / blocks() - first)};
  }
  [[nodiscard]] static i64 input(i64 row) { return row; }
};

/// Rows are sorted by expert.
struct GroupedRows {
  std::span<const Block> list;
  const int* gather = nullptr;  ///< Each row's input; null if that is the row itself.

  [[nodiscard]] i64 blocks() const { return std::ssize(list); }
  [[nodiscard]] Block block(i64 index) const { return list[index]; }
  [[nodiscard]] i64 input(i64 row) const { return gather == nullptr ? row : gather[row]; }
};

/// Gives every (token, choice) with a valid id one row, sorted by expert and then by token.
class ExpertSort {
 public:
  static constexpr int kSkipped = -1;

  ExpertSort(Arena& arena, i64 experts, i64 max_choices);

  /// `ids` is int32 or int64 [tokens, top_k]. An `expert_map` that is not empty gives each id's
  /// expert.
  void sort(const Rows& ids, std::span<const int> expert_map = {});

  /// For a product whose input has a row per token.
  [[nodiscard]] GroupedRows from_tokens() const { return {{blocks_, block_count_}, row_tokens_}; }
  /// For a product whose input is sorted already.
  [[nodiscard]] GroupedRows from_sorted() const { return {{blocks_, block_count_}}; }
  /// The row of choice number token x top_k + rank, or `kSkipped`.
  [[nodiscard]] int row_of(i64 choice) const { return choice_rows_[choice]; }

 private:
  i64 experts_;
  int* next_rows_;
  int* choice_rows_;
  int* row_tokens_;
  Block* blocks_;
  std::size_t block_count_ = 0;
};

}  // namespace turnout::cpu
