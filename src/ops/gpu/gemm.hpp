#pragma once

#include "base/rows.hpp"
#include "cuda/capabilities.hpp"
#include "cuda/kernel.hpp"
#include "format/layout.hpp"
#include "kernels/gemm/params.cuh"
#include "plan/problem.hpp"

namespace turnout::gpu {

[[nodiscard]] plan::Hardware hardware_of(const cuda::Capabilities& capabilities);

enum class RowMap : u8 { Dense, Grouped, Gathered };
enum class Epilogue : u8 { Store, StoreFloat32, SwiGlu };

/// With an encoding and a tiling, this names one GEMM kernel.
struct GemmKind {
  DType dtype;
  RowMap row_map;
  Epilogue epilogue;
};

[[nodiscard]] plan::GemmProblem problem_of(const GemmKind& kind, const format::Layout& weight,
                                           i64 rows);

[[nodiscard]] cuda::KernelSource gemm_source(const GemmKind& kind, const format::Encoding& encoding,
                                             const format::Tiling& tiling);

/// A plan with its loaded kernel.
struct Gemm {
  plan::GemmPlan plan;
  const cuda::Kernel* kernel = nullptr;
};

struct GemmOperands {
  Rows x;
  format::PackedWeight weight;
  Rows out;
  Rows bias = {};
  kernels::SortedSlots sorted = {};  ///< For grouped and gathered rows.
};

void launch(const Gemm& gemm, const GemmOperands& operands, const plan::Hardware& hardware,
            Stream stream);

}  // namespace turnout::gpu
