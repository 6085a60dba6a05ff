// Checks and times the planner's candidates for GEMMs, to compare its picks with the best.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <iostream>
#include <map>
#include <regex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/cost.hpp"
#include "backend/cuda/plan/gemv.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "base/fail.hpp"
#include "cases.hpp"
#include "fit.hpp"
#include "runtime/graph.hpp"
#include "runtime/stream.hpp"
#include "workload.hpp"

namespace turnout::sweep {
namespace {

constexpr const char* kUsage =
    "usage: sweep [OPTION=VALUE]... CASE...\n"
    "       sweep --fit CSV...\n"
    "  CASE is KIND:FORMAT:SHAPE:TOKENS, such as linear:nvfp4:8192x8192:1,16,64\n"
    "  KIND is linear or swiglu with SHAPE NxK, or gate_up or down with SHAPE HxIxEXPERTSxTOP_K\n"
    "  a KIND that ends in 8, such as down8, takes activations that are already in 8 bits\n"
    "  --within  time the candidates estimated within this ratio of the best (default 1.3)\n"
    "  --only    time the candidates whose description matches this regular expression\n"
    "  --turns   take the median of this many timings, the candidates taking turns (default 3)\n"
    "  --rest    idle for this multiple of each timing (default 4); with 0 the card throttles\n"
    "  --cold    with 1, each call follows an empty kernel without PDL, which is timed too\n"
    "  --prelude put this text before each kernel's source, such as a #define on trial\n"
    "  --fit     fit the cost model to earlier output\n"
    "It prints a line of CSV for each candidate, and each case's summary on stderr.\n";

/// Above any rounding, and far below any misplaced tile.
double tolerance(const Shape& shape) {
  return shape.operand == kernels::Operand::Fp8 ? 0.08 : 6e-3;
}

struct Options {
  double within = 1.3;
  int turns = 3;
  double rest = 4;
  bool cold = false;
  std::regex only{""};
  std::string prelude;
};

const cuda::Kernel& empty_kernel() {
  return cuda::load(0, {"empty", "extern \"C\" __global__ void empty(int) {}", {}});
}

/// A candidate's calls in a graph, and the time per call of each turn that it has had.
class Trial {
 public:
  Trial(const Workload& workload, const gpu::Gemm& gemm, double estimate, bool cold, Stream stream)
      : calls_(round_up(static_cast<int>(kGraphSeconds / estimate) + 1, workload.rotation())),
        stream_(stream),
        graph_(0, stream, [&] {
          for (int call = 0; call < calls_; ++call) {
            if (cold) cuda::launch(empty_kernel(), {}, &call, stream);
            workload.launch(gemm, call);
          }
        }) {}

  void take_turn(double rest) {
    // The untimed replay keeps the GPU busy while the timed one is being queued.
    if (calls_ > 1) graph_.replay(stream_);
    const double seconds = cuda::time_seconds(0, stream_, [&] { graph_.replay(stream_); });
    times_.insert(seconds / calls_);
    std::this_thread::sleep_for(std::chrono::duration<double>(rest * seconds));
  }

  [[nodiscard]] double median() const { return *std::next(times_.begin(), std::ssize(times_) / 2); }

 private:
  static constexpr double kGraphSeconds = 4e-4;

  int calls_;
  Stream stream_;
  cuda::Graph graph_;
  std::multiset<double> times_;
};

plan::Hardware hardware() { return gpu::hardware_of(cuda::capabilities(0)); }

plan::GemmPlan pick_for(const plan::GemmProblem& problem) {
  const auto gemv = plan::plan_gemv(problem, hardware());
  return gemv ? *gemv : plan::plan_gemm(problem, hardware());
}

/// The cost model does not know the GEMV, which gets the best GEMM's estimate.
double estimate_of(const plan::GemmProblem& problem, const plan::GemmPlan& plan) {
  const bool is_gemv = plan.tiling.loop == kernels::Loop::Gemv;
  return plan::estimate(problem, is_gemv ? plan::plan_gemm(problem, hardware()) : plan, hardware());
}

/// The planner's pick, and the other candidates that the options ask for.
std::vector<plan::GemmPlan> plans_to_time(const plan::GemmProblem& problem,
                                          const Options& options) {
  const plan::GemmPlan pick = pick_for(problem);
  const double limit = options.within * estimate_of(problem, pick);
  std::vector<plan::GemmPlan> plans = plan::candidates(problem, hardware());
  for (const int warps : {plan::kFewGemvWarps, plan::kManyGemvWarps}) {
    if (const auto gemv = plan::gemv_with(warps, problem, hardware())) plans.push_back(*gemv);
  }
  std::erase_if(plans, [&](const plan::GemmPlan& plan) {
    return plan != pick && (estimate_of(problem, plan) > limit ||
                            !std::regex_search(to_string(plan), options.only));
  });
  return plans;
}

cuda::KernelSource source_of(const Shape& shape, const plan::GemmProblem& problem,
                             const plan::GemmPlan& plan, const Options& options) {
  cuda::KernelSource source = gpu::gemm_source(shape.kind, problem.weight.encoding, plan.tiling);
  if (!options.prelude.empty()) source.text.insert(0, options.prelude + '\n');
  return source;
}

/// All at once, so that every core has a kernel to compile.
void compile(const Case& one, const Options& options) {
  std::vector<cuda::KernelSource> sources;
  for (const i64 tokens : one.tokens) {
    const plan::GemmProblem problem = problem_of(one.shape, tokens);
    for (const plan::GemmPlan& plan : plans_to_time(problem, options)) {
      sources.push_back(source_of(one.shape, problem, plan, options));
    }
  }
  cuda::preload(0, sources);
}

/// Whether every candidate gave the right result.
bool sweep(const std::string& name, const Shape& shape, Workload& workload, const Options& options,
           Stream stream) {
  const plan::GemmProblem problem = workload.problem();
  const plan::GemmPlan pick = pick_for(problem);
  const std::vector<plan::GemmPlan> plans = plans_to_time(problem, options);
  bool right = true;
  std::vector<double> errors;
  std::deque<Trial> trials;
  for (const plan::GemmPlan& plan : plans) {
    const gpu::Gemm gemm = {plan, &cuda::load(0, source_of(shape, problem, plan, options))};
    workload.prepare(plan.tiling);
    const double error = errors.emplace_back(workload.error(gemm));
    if (std::isnan(error) || error > tolerance(shape)) {
      if (right) std::cerr << name << ": WRONG by " << error << ": " << to_string(plan) << '\n';
      right = false;
    }
    trials.emplace_back(workload, gemm, estimate_of(problem, plan), options.cold, stream);
  }
  // In turns, or a card that throttles would slow down whichever candidates came last.
  for (int turn = 0; turn < options.turns; ++turn) {
    for (std::size_t i = 0; i < plans.size(); ++i) {
      workload.prepare(plans[i].tiling);
      trials[i].take_turn(options.rest);
    }
  }

  double pick_seconds = 0;
  std::map<double, plan::GemmPlan> by_time;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const double seconds = trials[i].median();
    std::cout << card_text(hardware()) << ',' << name << ',' << to_string(plans[i]) << ','
              << estimate_of(problem, plans[i]) * 1e6 << ',' << seconds * 1e6 << ',' << errors[i]
              << '\n';
    by_time[seconds] = plans[i];
    if (plans[i] == pick) pick_seconds = seconds;
  }
  std::cout.flush();
  const auto& [best_seconds, best] = *by_time.begin();
  std::cerr << name << ": pick " << pick_seconds * 1e6 << " us, best " << best_seconds * 1e6
            << " us: " << to_string(best) << '\n';
  return right;
}

int run(const std::vector<std::string>& arguments) {
  if (!arguments.empty() && arguments[0] == "--fit") {
    fit({arguments.begin() + 1, arguments.end()});
    return 0;
  }
  Options options;
  std::vector<Case> cases;
  for (const std::string& argument : arguments) {
    const std::string value = argument.substr(argument.find('=') + 1);
    if (argument.starts_with("--within=")) {
      options.within = std::stod(value);
    } else if (argument.starts_with("--turns=")) {
      options.turns = std::max(1, std::stoi(value));
    } else if (argument.starts_with("--rest=")) {
      options.rest = std::stod(value);
    } else if (argument.starts_with("--cold=")) {
      options.cold = std::stoi(value) != 0;
    } else if (argument.starts_with("--only=")) {
      options.only = value;
    } else if (argument.starts_with("--prelude=")) {
      options.prelude = value;
    } else {
      cases.push_back(parse_case(argument));
    }
  }
  if (cases.empty()) fail(ErrorCode::InvalidArgument, kUsage);

  const cuda::OwnedStream stream(0);
  std::cerr.precision(4);
  std::cout << kCsvHeader << '\n';
  bool right = true;
  for (const Case& one : cases) {
    const Weights weights(one.shape);
    compile(one, options);
    for (const i64 tokens : one.tokens) {
      Workload workload(one.shape, weights, tokens, stream.get());
      right &= sweep(one.name + ',' + std::to_string(tokens), one.shape, workload, options,
                     stream.get());
    }
  }
  return right ? 0 : 1;
}

}  // namespace
}  // namespace turnout::sweep

int main(int argc, char** argv) {
  try {
    return turnout::sweep::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "sweep: " << error.what() << '\n';
    return 2;
  }
}
