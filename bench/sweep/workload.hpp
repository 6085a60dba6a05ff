#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/gemm.hpp"
#include "cases.hpp"
#include "turnout/array.hpp"
#include "turnout/weight.hpp"

namespace turnout::sweep {

/// Random weights on the GPU, several times its L2 in all. Every expert of every copy holds the
/// same values, which the memory system cannot tell.
class Weights {
 public:
  explicit Weights(const Shape& shape);

  [[nodiscard]] const Weight& on_cpu() const { return matrix_; }
  [[nodiscard]] const quant::Layout& layout() const { return layout_; }
  [[nodiscard]] quant::PackedWeight for_call(int call) const;

 private:
  Weight matrix_;
  quant::Layout layout_;
  std::vector<Array> copies_;
};

/// The inputs and the output of a shape at one token count.
class Workload {
 public:
  Workload(const Shape& shape, const Weights& weights, i64 tokens, Stream stream);

  [[nodiscard]] plan::GemmProblem problem() const;
  /// The calls that it takes to read several times the L2.
  [[nodiscard]] int rotation() const { return rotation_; }

  /// Sorts the routings into this tiling's tiles.
  void prepare(const kernels::Tiling& tiling);
  void launch(const gpu::Gemm& gemm, int call) const;
  /// Runs once, and gives the worst relative error of some rows against the CPU back end.
  [[nodiscard]] double error(const gpu::Gemm& gemm) const;

 private:
  struct Routed {
    Array ids;
    Array memory;
    kernels::SortedSlots sorted;
    int* positions;
  };

  void quantize_input();
  [[nodiscard]] Routed random_routing(u64 seed) const;
  [[nodiscard]] std::vector<float> expected(i64 input_row) const;

  Shape shape_;
  const Weights& weights_;
  i64 slots_;
  Stream stream_;
  plan::Hardware hardware_;
  Array pattern_;
  Array x_;
  Array out_;
  std::optional<Array> codes_;
  kernels::Fp8Rows quantized_;
  int rotation_;
  std::vector<Routed> routings_;
  kernels::Tiling sorted_for_ = {.tokens = 0};
  mutable std::vector<std::vector<float>> expected_;
};

}  // namespace turnout::sweep
