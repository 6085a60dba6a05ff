#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/common/backend.hpp"
#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/plan/problem.hpp"
#include "backend/cuda/quantize.hpp"
#include "base/rows.hpp"
#include "quant/layout.hpp"
#include "runtime/capabilities.hpp"
#include "runtime/kernel.hpp"

namespace turnout::gpu {

[[nodiscard]] plan::Hardware hardware_of(const cuda::Capabilities& capabilities);

using backend::Epilogue;
enum class RowMap : u8 { Dense, Grouped, Gathered, Scattered, Returned };
/// The packed layout, or a plain tensor that is contiguous along one axis.
enum class Weights : u8 { Packed, AlongK, AlongN };

/// What an MoE layer adds to an epilogue.
struct ExpertFeatures {
  bool bias = false;
  bool row_factors = false;
  bool shared = false;

  bool operator==(const ExpertFeatures&) const = default;
};

/// With an encoding and a tiling, this names one GEMM kernel.
struct GemmKind {
  DType dtype;
  RowMap row_map;
  Epilogue epilogue;
  Weights weights = Weights::Packed;
  ExpertFeatures experts = {};
  std::optional<DType> output = {};  ///< Of 16-bit results, if it is not that of the activations.

  bool operator==(const GemmKind&) const = default;
};

[[nodiscard]] plan::GemmProblem problem_of(const GemmKind& kind, const quant::Layout& weight,
                                           i64 rows);

/// The source of `Spec`, the struct that names a kernel's parts.
[[nodiscard]] std::string spec_text(const GemmKind& kind, const quant::Encoding& encoding,
                                    const kernels::Tiling& tiling);

[[nodiscard]] cuda::KernelSource gemm_source(const GemmKind& kind, const quant::Encoding& encoding,
                                             const kernels::Tiling& tiling);

/// A plan with its loaded kernels.
struct Gemm {
  plan::GemmPlan plan;
  const cuda::Kernel* kernel = nullptr;
  const cuda::Kernel* quantize = nullptr;  ///< It runs first, if the plan is in 8 bits.
  const cuda::Kernel* reorder = nullptr;   ///< It runs before that, if the weight is reordered.
  const cuda::Kernel* predecode =
      nullptr;  ///< It runs just before `quantize`, if the plan says so.
};

/// Gives the kernel for a source, or null if it only lists them.
using KernelOf = std::function<const cuda::Kernel*(const cuda::KernelSource&)>;
[[nodiscard]] KernelOf loading(int device);
[[nodiscard]] KernelOf listing(std::vector<cuda::KernelSource>& sources);

Gemm make_gemm(const GemmKind& kind, const quant::Layout& weight, const plan::GemmPlan& plan,
               const KernelOf& kernel_of);

/// Enough for any plan.
[[nodiscard]] std::size_t gemm_scratch_bytes(const Numerics& numerics, i64 rows, i64 columns);
/// What a dense GEMM may need beyond that.
[[nodiscard]] std::size_t predecode_scratch_bytes(const Numerics& numerics,
                                                  const quant::Layout& weight, i64 rows);

/// Both are positive multiples of 16.
struct WeightStrides {
  i64 matrix_bytes;
  u32 line_bytes;
  bool along_k;
};

struct GemmOperands {
  Rows x;
  quant::PackedWeight weight;
  Rows out;
  Rows bias = {};
  kernels::SortedSlots sorted = {};           ///< For grouped and gathered rows.
  i64 first_expert = 0;                       ///< The matrix that the tiles call expert 0.
  std::optional<WeightStrides> strides = {};  ///< If the weight is not packed.
  std::optional<i64> first_row = {};          ///< If `out` takes only some of the weight's rows.
  std::span<const backend::Target> further = {};  ///< For an epilogue that splits.
  backend::Clamp clamp = {};
  const quant::PackedWeight* shared = nullptr;  ///< The expert after the weight's own.
  RowOrder order = {};  ///< How the rows of `x` are taken as they are quantized or reordered.
  kernels::Fp8Rows quantized = {};  ///< Its rows instead, if the Gemm has no `quantize`.
};

/// What does not depend on the grid.
[[nodiscard]] kernels::GemmParams params_of(const GemmOperands& operands,
                                            const plan::GemmPlan& plan);

/// Deals a GEMV's items out to its grid, and returns that. A cluster's blocks share theirs.
[[nodiscard]] cuda::LaunchShape deal_items(kernels::GemmParams& params,
                                           const quant::PackedWeight& weight, unsigned threads,
                                           int cluster, const plan::Hardware& hardware);

void launch(const Gemm& gemm, const GemmOperands& operands, const plan::Hardware& hardware,
            backend::Call call);

}  // namespace turnout::gpu
