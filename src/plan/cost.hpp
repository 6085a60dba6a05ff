#pragma once

#include "plan/problem.hpp"

namespace turnout::plan {

/// The time that a plan should take, in seconds.
[[nodiscard]] double estimate(const GemmProblem& problem, const GemmPlan& plan,
                              const Hardware& hardware);

}  // namespace turnout::plan
