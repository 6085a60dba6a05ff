// What a sweep times, and how its command line and its CSV spell it.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/gemm.hpp"
#include "turnout/weight.hpp"

namespace turnout::sweep {

inline constexpr const char* kCsvHeader = "card,case,tokens,plan,estimate_us,us,error";

/// One GEMM: a linear layer, or one of an MoE layer's two.
struct Shape {
  gpu::GemmKind kind;
  Format format;
  i64 rows;
  i64 columns;
  i64 experts = 1;
  i64 top_k = 1;
  kernels::Operand operand = kernels::Operand::Half;
};

struct Case {
  std::string name;
  Shape shape;
  std::vector<i64> tokens;
};

[[nodiscard]] std::vector<std::string> split(const std::string& text, char separator);
[[nodiscard]] Case parse_case(const std::string& text);
[[nodiscard]] plan::GemmProblem problem_of(const Shape& shape, i64 tokens);

/// SMs/KiB of shared memory/GB per second/MHz/whether it is Hopper.
[[nodiscard]] std::string card_text(const plan::Hardware& hardware);
[[nodiscard]] plan::Hardware parse_card(const std::string& text);

}  // namespace turnout::sweep
