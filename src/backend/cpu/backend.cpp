#include "backend/cpu/backend.hpp"

#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <string>
#include <vector>

#include "backend/cpu/experts.hpp"
#include "backend/cpu/gather.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lookup.hpp"
#include "backend/cpu/post_op.hpp"
#include "backend/cpu/projection.hpp"
#include "base/environment.hpp"
#include "base/fail.hpp"

namespace turnout::cpu {
namespace {

using backend::Call;
using backend::ExpertsOp;
using backend::PackedRouter;
using quant::Layout;
using quant::PackedWeight;

class CpuBackend final : public backend::Backend {
 public:
  explicit CpuBackend(KernelSource kernels) : kernels_(kernels) {}

  /// No load of the input needs an alignment.
  [[nodiscard]] std::size_t input_alignment() const override { return 1; }

  void linear(const Rows& x, const PackedWeight& weight, const Rows& bias, const Rows& out,
              Call call) const override {
    cpu::linear(kernels_, x, weight, bias, out, call.scratch);
  }

  void project(const Rows& x, const backend::Projection& projection, Call call) const override {
    cpu::project(kernels_, x, projection, call.scratch);
  }

  void run_post_op(backend::PostOp post_op, DType dtype, const backend::PostOpParams& params,
                   Call /*call*/) const override {
    cpu::run_post_op(post_op, dtype, params);
  }

  void gather_qmm(const Rows& x, const PackedWeight& weight, const backend::Gathering& gathering,
                  const Rows& out, Call call) const override {
    cpu::gather_qmm(kernels_, x, weight, gathering, out, call.scratch);
  }

  void gather_mm(const backend::StridedProduct& product, const Rows& out,
                 Call call) const override {
    cpu::gather_mm(kernels_({}, DType::Float32), product, out, call.scratch);
  }

  void look_up(const backend::Lookup& lookup, backend::Call /*call*/) const override {
    cpu::look_up(kernels_, lookup);
  }

  void route(const Rows& x, const PackedRouter& router, const Rows& ids, const Rows& weights,
             Call call) const override {
    cpu::route(kernels_, x, router, ids, weights, call.scratch);
  }

  void experts(const ExpertsOp& op, const backend::ExpertsOperands& operands,
               Call call) const override {
    cpu::experts(kernels_, op, operands, call.scratch);
  }

  [[nodiscard]] DType partial_dtype() const override { return DType::Float32; }

  [[nodiscard]] std::size_t linear_scratch_bytes(const Layout& weight, i64 tokens) const override {
    return cpu::linear_scratch_bytes(weight, tokens);
  }

  [[nodiscard]] std::size_t gather_scratch_bytes(i64 slots, i64 matrices,
                                                 i64 packed_columns) const override {
    return cpu::gather_scratch_bytes(slots, matrices, packed_columns);
  }

  [[nodiscard]] std::size_t route_scratch_bytes(const PackedRouter& router,
                                                i64 tokens) const override {
    return cpu::route_scratch_bytes(router, tokens);
  }

  [[nodiscard]] std::size_t experts_scratch_bytes(const ExpertsOp& op, i64 tokens) const override {
    return cpu::experts_scratch_bytes(op, tokens);
  }

  // Every kernel is compiled with the library, so there is nothing to prepare.
  void prepare_linear(const Layout& /*weight*/, DType /*dtype*/, i64 /*tokens*/) const override {}
  void prepare_route(const PackedRouter& /*router*/, DType /*dtype*/,
                     i64 /*tokens*/) const override {}
  void prepare_experts(const ExpertsOp& /*op*/, DType /*dtype*/, DType /*out_dtype*/,
                       i64 /*tokens*/) const override {}

 private:
  KernelSource kernels_;
};

/// For a processor that has no dot product of bytes.
Kernel no_byte_kernel(const quant::Encoding& /*encoding*/, const Kernel& exact) { return exact; }

/// A router's weights are never quantized, so it keeps its precision.
template <KernelSource kExact, ByteSource kBytes>
Kernel in_bytes(const quant::Encoding& encoding, DType activations) {
  Kernel kernel = kBytes(encoding, kExact(encoding, activations));
  kernel.exact = kExact;
  return kernel;
}

template <KernelSource kSource>
Kernel invariant(const quant::Encoding& encoding, DType activations) {
  Kernel kernel = kSource(encoding, activations);
  kernel.multiply_expanded = nullptr;
  kernel.block_rows = kBlockRows;
  kernel.exact = nullptr;
  return kernel;
}

#ifdef __x86_64__
/// Linux gives a process the registers only once it has asked for them.
bool enable_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

template <KernelSource kExact, ByteSource kBytes = no_byte_kernel>
Path path(std::string_view name, int vector_bytes) {
  static const CpuBackend backends[2][2] = {
      {CpuBackend(kExact), CpuBackend(in_bytes<kExact, kBytes>)},
      {CpuBackend(invariant<kExact>), CpuBackend(invariant<in_bytes<kExact, kBytes>>)}};
  return {
      name, vector_bytes, [](const Numerics& numerics) -> const backend::Backend& {
        return backends[numerics.batch_invariant ? 1 : 0][numerics.activation_bits == 8 ? 1 : 0];
      }};
}

std::vector<Path> detect_paths() {
  std::vector<Path> paths;
#ifdef __x86_64__
  // These also check that the system saves the wide registers. F16C is older than AVX2.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi");
  const auto add_avx512 = [&]<KernelSource kExact>(std::string_view name) {
    paths.push_back(vnni ? path<kExact, avx512vnni_byte_kernel>(name, 64) : path<kExact>(name, 64));
  };
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  // The permission is the whole process's, and makes its signal frames larger.
  const std::string wanted = environment("TURNOUT_CPU_ISA");
  if (bf16 && vnni && (wanted.empty() || wanted == "amx") && enable_amx())
    paths.push_back(path<amx_kernel, amx_byte_kernel>("amx", 64));
  if (bf16) add_avx512.operator()<avx512bf16_kernel>("avx512bf16");
  if (avx512) add_avx512.operator()<avx512_kernel>("avx512");
  if (avx2) paths.push_back(path<avx2_kernel, avx2_byte_kernel>("avx2", 32));
#endif
  paths.push_back(path<portable_kernel>("portable", 16));
  return paths;
}

const Path& choose_path() {
  const std::string wanted = environment("TURNOUT_CPU_ISA");
  if (wanted.empty()) return supported_paths().front();
  std::string names;
  for (const Path& candidate : supported_paths()) {
    if (candidate.name == wanted) return candidate;
    names.append(names.empty() ? "" : ", ").append(candidate.name);
  }
  fail(ErrorCode::InvalidArgument, "TURNOUT_CPU_ISA is \"", wanted,
       "\", but this processor runs only: ", names);
}

}  // namespace

std::span<const Path> supported_paths() {
  static const std::vector<Path> paths = detect_paths();
  return paths;
}

const Path& chosen_path() {
  static const Path& chosen = choose_path();
  return chosen;
}

const backend::Backend& backend(const Numerics& numerics) {
  return chosen_path().backend(numerics);
}

}  // namespace turnout::cpu
