#include "moe/activation.hpp"

#include <array>
#include <cmath>

#include "base/fail.hpp"

namespace turnout::detail {

void check_activation(std::string_view operation, const Activation& activation) {
  constexpr Activation kDefault;
  const auto& [kind, limit, alpha, beta, gate_cap, up_cap] = activation;
  if (kind != Activation::Kind::ClampedSwiGlu &&
      (limit != kDefault.limit || alpha != kDefault.alpha || beta != kDefault.beta)) {
    fail(ErrorCode::InvalidArgument, operation,
         ": a limit, an alpha and a beta belong to the clamped activation, which these experts do "
         "not have");
  }
  if (kind != Activation::Kind::SoftcappedSwiGlu &&
      (gate_cap != kDefault.gate_cap || up_cap != kDefault.up_cap)) {
    fail(ErrorCode::InvalidArgument, operation,
         ": gate_cap and up_cap belong to the softcapped activation, which these experts do not "
         "have");
  }
  if (std::isnan(limit) || limit <= 0 || !std::isfinite(alpha) || !std::isfinite(beta)) {
    fail(ErrorCode::InvalidArgument, operation, ": the activation has limit ", limit, ", alpha ",
         alpha, " and beta ", beta, ", but needs a positive limit and a finite alpha and beta");
  }
  if (!std::isnormal(gate_cap) || gate_cap < 0 || !std::isnormal(up_cap) || up_cap < 0) {
    fail(ErrorCode::InvalidArgument, operation, ": the activation has gate_cap ", gate_cap,
         " and up_cap ", up_cap, ", but each must be positive and finite");
  }
}

backend::Epilogue epilogue_of(const Activation& activation) {
  using enum backend::Epilogue;
  constexpr std::array kByKind = {SwiGlu, ClampedSwiGlu, GeGlu, GeGluTanh, Relu2, SoftcappedSwiGlu};
  return kByKind.at(static_cast<std::size_t>(activation.kind));
}

backend::Clamp clamp_of(const Activation& activation) {
  return {activation.limit,
          activation.alpha,
          activation.beta,
          {activation.gate_cap, 1 / activation.gate_cap},
          {activation.up_cap, 1 / activation.up_cap}};
}

}  // namespace turnout::detail
