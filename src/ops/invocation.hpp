#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "backend/dispatch.hpp"
#include "base/arena.hpp"
#include "base/overlap.hpp"
#include "base/rows.hpp"
#include "ops/checks.hpp"
#include "runtime/tracked_memory.hpp"
#include "turnout/tensor.hpp"

namespace turnout::ops {

/// What a back end asks of a tensor's rows, beyond being contiguous and aligned to their elements.
struct RowRule {
  std::size_t alignment = 1;  ///< In bytes, of the address and the stride.
  bool gapless = false;
  /// The back end follows any strides itself, so only misaligned elements need staging.
  bool strided = false;
};

inline constexpr RowRule kGapless{.gapless = true};
inline constexpr RowRule kStrided{.strided = true};

/// The workspace that a tensor takes if it has to be staged.
[[nodiscard]] std::size_t staging_bytes(i64 rows, i64 width, DType dtype, RowRule rule = {});

/// The most workspace that staging the activations and the result can take.
[[nodiscard]] std::size_t activation_staging_bytes(Device device, i64 tokens, i64 input_width,
                                                   i64 output_width);
/// The same for an MoE layer, with its ids and weights.
[[nodiscard]] inline std::size_t layer_staging_bytes(Device device, i64 tokens, i64 hidden,
                                                     int top_k) {
  return activation_staging_bytes(device, tokens, hidden, hidden) +
         staging_bytes(tokens, top_k, DType::Int64) + staging_bytes(tokens, top_k, DType::Float32);
}

/// The workspace that holds `bytes` of aligned pieces, wherever it starts.
[[nodiscard]] constexpr std::size_t with_alignment_slack(std::size_t bytes) {
  return bytes == 0 ? 0 : bytes + Arena::kAlignment;
}

/// Carries one call's tensors to a back end. A tensor that is not plain rows is staged: the back
/// end gets a copy in the workspace. It allocates nothing.
class Invocation {
 public:
  explicit Invocation(const Checks& checks) : checks_(checks) {}
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;

  // The tensor must outlive this object. The rows that these return are final once `run` computes.
  const Rows& read(std::string_view name, const Tensor& tensor, RowRule rule = {});
  const Rows& write(std::string_view name, const Tensor& tensor, RowRule rule = {});
  /// For an output that starts with the values of `initial`, which may be that very tensor.
  const Rows& update(std::string_view name, const Tensor& tensor, const Tensor& initial,
                     RowRule rule = {});

  /// The tensor that these rows stand for, or its staged copy.
  [[nodiscard]] Tensor view(const Rows& rows) const;

  /// That it has `needed` bytes, and overlaps no tensor.
  void check_workspace(const Context& context, std::size_t needed) const;

  /// Returns the workspace that the call needs. With a `context`, it also makes the call: it checks
  /// the workspace, stages the inputs, calls `compute(backend::Call)` and delivers the outputs.
  template <class Compute>
  std::size_t run(std::size_t scratch_bytes, const Context* context, const Compute& compute) {
    const std::size_t needed = with_alignment_slack(staged_bytes_ + scratch_bytes);
    if (context == nullptr) return needed;
    check_workspace(*context, needed);
    const cuda::TrackedWork tracked(checks_.device, context->stream);
    compute(stage(*context));
    deliver(context->stream);
    return needed;
  }

 private:
  struct Operand {
    std::string_view name;
    const Tensor* tensor = nullptr;
    const Tensor* initial = nullptr;  ///< Null for an output that is only written.
    Rows rows;
    AddressRange range;  ///< Empty if the tensor is.
    bool written = false;
    bool staged = false;
  };

  const Rows& add(std::string_view name, const Tensor& tensor, RowRule rule, bool written);
  void check_distinct(const Operand& added) const;
  void check_overlaps(const Operand& added) const;
  backend::Call stage(const Context& context);
  void deliver(Stream stream) const;

  [[nodiscard]] std::span<const Operand> operands() const { return {operands_.data(), count_}; }

  Checks checks_;
  std::array<Operand, 8> operands_;
  std::size_t count_ = 0;
  std::size_t staged_bytes_ = 0;
};

}  // namespace turnout::ops
