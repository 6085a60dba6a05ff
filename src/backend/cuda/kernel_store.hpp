#pragma once

#include <cstddef>
#include <utility>

#include "backend/cuda/gemm.hpp"
#include "backend/cuda/memo.hpp"

namespace turnout::gpu {

/// What plans and kernels depend on, of a weight.
struct WeightKey {
  WeightKey() = default;
  explicit WeightKey(const quant::Layout& layout)
      : encoding(layout.encoding),
        experts(layout.experts),
        rows(layout.rows),
        columns(layout.columns) {}

  quant::Encoding encoding = {};
  i64 experts = 0;
  i64 rows = 0;
  i64 columns = 0;

  [[nodiscard]] std::size_t hash(i64 tokens) const {
    constexpr std::size_t kPrime = 8191;
    return ((tokens * kPrime + experts) * kPrime + rows) * kPrime + columns;
  }
  bool operator==(const WeightKey&) const = default;
};

/// `sms` of a device's SMs with their share of its bandwidth, or with 0 the whole device.
[[nodiscard]] plan::Hardware share_of(int device, int sms = 0, bool clusters = true);

/// One device's plans and loaded kernels, found without building their source again.
class KernelStore {
 public:
  KernelStore(int device, const plan::Hardware& hardware, const Numerics& numerics = {})
      : device_(device), numerics_(numerics), hardware_(hardware) {}

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] const Numerics& numerics() const { return numerics_; }
  [[nodiscard]] const plan::Hardware& hardware() const { return hardware_; }

  /// For the bucket that holds `rows`.
  [[nodiscard]] plan::GemmPlan plan_for(const GemmKind& kind, const quant::Layout& weight, i64 rows,
                                        const plan::TargetPanels& targets = {}) const;
  [[nodiscard]] const Gemm& gemm(const GemmKind& kind, const quant::Layout& weight, i64 rows,
                                 const plan::TargetPanels& targets = {}) const;

  /// `Config` is a comparable struct of a kernel's compile-time choices, with a `source()`.
  template <class Config>
  [[nodiscard]] const cuda::Kernel& kernel(const Config& config) const {
    static auto* const loaded = new Memo<std::pair<int, Config>, const cuda::Kernel*>;
    return *loaded->get({device_, config}, [&] { return &cuda::load(device_, config.source()); });
  }

 private:
  struct GemmKey {
    i64 rows;
    WeightKey weight;
    GemmKind kind;
    plan::TargetPanels targets;

    [[nodiscard]] std::size_t hash() const { return weight.hash(rows); }
    bool operator==(const GemmKey&) const = default;
  };

  int device_;
  Numerics numerics_;
  plan::Hardware hardware_;
  mutable Memo<GemmKey, Gemm> gemms_;
};

}  // namespace turnout::gpu
