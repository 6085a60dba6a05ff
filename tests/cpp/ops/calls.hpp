// Operator calls on seeded inputs, with fenced memory and the right answers at hand.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/buffers.hpp"
#include "support/random.hpp"
#include "support/reference.hpp"
#include "turnout/moe.hpp"

namespace turnout::test {

inline constexpr DType kBFloat16 = DType::BFloat16;
inline constexpr DType kFloat16 = DType::Float16;
inline constexpr DType kFloat32 = DType::Float32;

/// A weight as the reference reads it and as the library does.
struct Matrix {
  Matrix(const PlainWeight& codes, Device device) : plain(codes), packed(codes.pack(device)) {}
  Matrix(const WeightKind& kind, const Dims& shape, Device device);

  PlainWeight plain;
  Weight packed;
};

struct LayerShape {
  std::int64_t experts = 8;
  std::int64_t hidden = 256;
  std::int64_t intermediate = 128;
  int top_k = 2;
  Routing routing = {};
  DType router_dtype = kBFloat16;
};

/// The same for a layer.
struct Layer {
  Layer(const Array& router, const PlainWeight& gate_up, const PlainWeight& down,
        const MoEOptions& options, Device device);
  Layer(const WeightKind& kind, const LayerShape& shape, Device device);

  Array router;
  PlainWeight gate_up;
  PlainWeight down;
  MoE moe;
};

struct CallOptions {
  Placement inputs = Placement::Plain;
  Placement outputs = Placement::Plain;
  std::optional<DType> bias_dtype = std::nullopt;
  DType id_dtype = DType::Int32;
  DType weight_dtype = kFloat32;
  /// The expert that `experts` is given for a token's choice. Any, if this is empty.
  std::function<std::int64_t(Random&, std::int64_t token, int choice)> expert_of = {};
};

/// A call whose memory stays in place while its inputs change. Beyond `kDistinctTokens`, tokens are
/// random picks among that many, so that checking every output of a large call stays cheap.
class Call {
 public:
  static constexpr std::int64_t kDistinctTokens = 101;

  virtual ~Call() = default;

  /// Draws new inputs, and fills the outputs with NaN.
  void draw();
  /// Queues the call.
  virtual void run(const Context& context) const = 0;
  /// Whether the finished call wrote the right outputs, and nothing around them.
  [[nodiscard]] ::testing::AssertionResult verify() const;
  /// Draws, runs and verifies, with a workspace of the advertised size.
  [[nodiscard]] ::testing::AssertionResult check();

  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  [[nodiscard]] const Fenced& out() const { return out_; }
  [[nodiscard]] const std::string& name() const { return name_; }

 protected:
  Call(std::string name, const Fenced& x, const Fenced& out);

  /// Sets the other inputs and the right answers, for these distinct tokens.
  virtual void draw_for(const Array& distinct) = 0;
  [[nodiscard]] virtual ::testing::AssertionResult compare() const = 0;

  // From a row for each distinct token to a row for each token.
  [[nodiscard]] Values spread(const Values& rows) const;
  [[nodiscard]] Expected spread(const Expected& rows) const;
  void spread(const Tensor& rows, const Tensor& destination) const;

  [[nodiscard]] std::int64_t tokens() const { return x_.shape()[0]; }
  [[nodiscard]] const Fenced& x() const { return x_; }
  Random& random() { return random_; }

 private:
  std::string name_;
  Fenced x_;
  Fenced out_;
  Random random_;
  std::vector<std::int64_t> picks_;
};

class LinearCall final : public Call {
 public:
  LinearCall(const Matrix& matrix, DType dtype, std::int64_t tokens,
             const CallOptions& options = {});
  void run(const Context& context) const override;
  [[nodiscard]] std::size_t workspace_bytes() const override;

 private:
  void draw_for(const Array& distinct) override;
  [[nodiscard]] ::testing::AssertionResult compare() const override;

  Matrix matrix_;
  std::optional<Fenced> bias_;
  Expected expected_;
};

/// Its `out` is the routing weights.
class RouteCall final : public Call {
 public:
  RouteCall(const Layer& layer, DType dtype, std::int64_t tokens, const CallOptions& options = {});
  void run(const Context& context) const override;
  [[nodiscard]] std::size_t workspace_bytes() const override;

 private:
  void draw_for(const Array& distinct) override;
  [[nodiscard]] ::testing::AssertionResult compare() const override;

  Layer layer_;
  Fenced ids_;
  ExpectedRouting expected_;
};

class ExpertsCall final : public Call {
 public:
  ExpertsCall(const Layer& layer, DType dtype, std::int64_t tokens,
              const CallOptions& options = {});
  void run(const Context& context) const override;
  [[nodiscard]] std::size_t workspace_bytes() const override;

 private:
  void draw_for(const Array& distinct) override;
  [[nodiscard]] ::testing::AssertionResult compare() const override;

  Layer layer_;
  CallOptions options_;
  Fenced ids_;
  Fenced weights_;
  Expected expected_;
};

class LayerCall final : public Call {
 public:
  LayerCall(const Layer& layer, DType dtype, std::int64_t tokens, const CallOptions& options = {});
  void run(const Context& context) const override;
  [[nodiscard]] std::size_t workspace_bytes() const override;

 private:
  void draw_for(const Array& distinct) override;
  [[nodiscard]] ::testing::AssertionResult compare() const override;

  Layer layer_;
  Expected expected_;
};

// Finished calls on given inputs, which are moved to the weights' device. A broken fence fails the
// running test.

Array run_linear(const Tensor& x, const Weight& weight);
Array run_layer(const Tensor& x, const MoE& layer);
Array run_experts(const Tensor& x, const MoE& layer, const Tensor& ids, const Tensor& weights);

struct Routes {
  Array ids;
  Array weights;
};
Routes run_route(const Tensor& x, const MoE& layer);

}  // namespace turnout::test
