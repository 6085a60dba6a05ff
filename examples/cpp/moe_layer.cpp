// Quantizes a small MoE layer, runs it on the GPU if there is one, and compares it with the same
// layer unquantized.
#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <span>
#include <turnout/turnout.hpp>

namespace tn = turnout;

namespace {

constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kHidden = 256;
constexpr std::int64_t kIntermediate = 128;
constexpr std::int64_t kTokens = 16;

std::span<std::uint16_t> bits_of(const tn::Tensor& bfloat16) {
  return {static_cast<std::uint16_t*>(bfloat16.data()),
          static_cast<std::size_t>(bfloat16.element_count())};
}

// A bfloat16 is the upper half of a float.
double value_of(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

tn::Array random_array(const tn::Dims& shape, float deviation) {
  static std::mt19937 engine(0);
  std::normal_distribution<float> normal(0, deviation);
  tn::Array array(tn::DType::BFloat16, shape);
  for (std::uint16_t& bits : bits_of(array)) {
    bits = std::bit_cast<std::uint32_t>(normal(engine)) >> 16;
  }
  return array;
}

tn::Array copy_to(tn::Device device, const tn::Tensor& source) {
  tn::Array result(source.dtype(), source.shape(), device);
  tn::copy(source, result);
  return result;
}

tn::Array run(const tn::MoE& layer, const tn::Tensor& x) {
  // The caller owns the output and the workspace, so a call allocates nothing.
  const tn::Device device = layer.device();
  const tn::Array input = copy_to(device, x);
  const tn::Array output(x.dtype(), x.shape(), device);
  const std::size_t bytes = layer.workspace_bytes(kTokens);
  const tn::Array workspace(tn::DType::UInt8, {static_cast<std::int64_t>(bytes)}, device);

  layer(input, output, {.workspace = workspace.data(), .workspace_bytes = bytes});
  return copy_to(tn::Device::cpu(), output);
}

double relative_error(const tn::Tensor& actual, const tn::Tensor& expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < bits_of(expected).size(); ++i) {
    const double value = value_of(bits_of(expected)[i]);
    error += std::pow(value_of(bits_of(actual)[i]) - value, 2);
    norm += value * value;
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main() try {
  const tn::Device device = tn::gpu_count() > 0 ? tn::Device::cuda() : tn::Device::cpu();
  const tn::Array router = random_array({kExperts, kHidden}, 0.05F);
  const tn::Array gate_up = random_array({kExperts, 2 * kIntermediate, kHidden}, 0.05F);
  const tn::Array down = random_array({kExperts, kHidden, kIntermediate}, 0.05F);
  const tn::Array x = random_array({kTokens, kHidden}, 1);

  const auto layer_in = [&](tn::Format format) {
    return tn::MoE(router, tn::quantize(gate_up, format), tn::quantize(down, format), {.top_k = 2})
        .to(device);
  };
  const double error =
      relative_error(run(layer_in(tn::Format::W8), x), run(layer_in(tn::Format::BFloat16), x));
  std::cout << "On " << to_string(device) << ", w8 differs from bf16 by " << 100 * error << "%\n";
  return error < 0.03 ? 0 : 1;
} catch (const tn::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
