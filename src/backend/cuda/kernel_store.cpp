#include "backend/cuda/kernel_store.hpp"

#include "backend/cuda/plan/gemv.hpp"
#include "backend/cuda/plan/planner.hpp"

namespace turnout::gpu {

plan::Hardware share_of(int device, int sms, bool clusters) {
  plan::Hardware hardware = hardware_of(cuda::capabilities(device));
  if (sms == 0 || sms == hardware.sms) return hardware;
  hardware.clusters = hardware.clusters && clusters;
  hardware.memory_bytes_per_second *= static_cast<double>(sms) / hardware.sms;
  hardware.sms = sms;
  return hardware;
}

plan::GemmPlan KernelStore::plan_for(const GemmKind& kind, const quant::Layout& weight, i64 rows,
                                     const plan::TargetPanels& targets) const {
  plan::GemmProblem problem = problem_of(kind, weight, plan::bucket(rows));
  problem.targets = targets;
  problem.numerics = numerics_;
  if (const auto gemv = plan::plan_gemv(problem, hardware_)) return *gemv;
  return plan::plan_gemm(problem, hardware_);
}

const Gemm& KernelStore::gemm(const GemmKind& kind, const quant::Layout& weight, i64 rows,
                              const plan::TargetPanels& targets) const {
  return gemms_.get({plan::bucket(rows), WeightKey(weight), kind, targets}, [&] {
    return make_gemm(kind, weight, plan_for(kind, weight, rows, targets), loading(device_));
  });
}

}  // namespace turnout::gpu
