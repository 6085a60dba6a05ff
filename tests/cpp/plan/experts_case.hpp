// Random experts, run on a chosen number of SMs.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "backend/cuda/experts.hpp"
#include "base/fail.hpp"
#include "moe/moe_data.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/random.hpp"

namespace turnout::gpu {

struct ExpertsCase {
  ExpertsCase(const test::WeightKind& first_kind, const test::WeightKind& down_kind, i64 count,
              i64 hidden, i64 width)
      : first(random.weight(first_kind, {count, 2 * width, hidden})),
        down(random.weight(down_kind, {count, hidden, width})),
        experts(first.pack(kGpu), down.pack(kGpu)) {}

  /// With `sms` of 0, on the whole card.
  [[nodiscard]] test::Fenced run(const backend::ExpertsOp& op, const Array& x, const Rows& ids,
                                 const Rows& weights, int sms) const {
    plan::Hardware hardware = share_of(0);
    if (sms > 0) hardware.sms = sms;
    const KernelStore store(0, hardware);
    const BatchKind batch = {x.dtype(), x.dtype(), x.shape()[0]};
    EXPECT_EQ(ExpertKernels::sources(store, op, batch).back().name, last_kernel);
    const test::Fenced scratch(
        DType::UInt8, {static_cast<i64>(experts_scratch_bytes(op, batch.tokens, {}))}, kGpu);
    test::Fenced out(x.dtype(), x.shape(), kGpu);
    synchronize(kGpu);
    ExpertKernels::load(store, op, batch)
        .run(op, {rows_of(x), rows_of(out), ids, weights}, {nullptr, Arena(scratch.data())});
    EXPECT_TRUE(out.fence_intact() && scratch.fence_intact());
    return out;
  }

  void check(DType dtype, int top_k, const test::Values& chosen, int sms) {
    const i64 tokens = std::ssize(chosen) / top_k;
    SCOPED_TRACE(concat(tokens, " tokens, top ", top_k, ", on ", sms, " SMs"));
    const Array x = random.array(dtype, {tokens, experts.hidden_size()}, kGpu);
    const Array ids = test::make_array(DType::Int64, {tokens, top_k}, chosen, kGpu);
    const Array weights = random.array(DType::Float32, {tokens, top_k}, kGpu);
    const backend::ExpertsOp op = {detail::ExpertsData::of(experts).packed, top_k};
    EXPECT_TRUE(test::matches_moe(run(op, x, rows_of(ids), rows_of(weights), sms),
                                  test::reference_experts(x, first, down, ids, weights)));
  }

  /// Some ids name no expert, and a token may name one twice.
  void check_random(DType dtype, i64 tokens, int top_k, int sms) {
    test::Values chosen(tokens * top_k);
    for (double& id : chosen) id = static_cast<double>(random.integer(-1, experts.num_experts()));
    check(dtype, top_k, chosen, sms);
  }

  test::Random random{4};
  test::PlainWeight first;
  test::PlainWeight down;
  Experts experts;
  std::string last_kernel = "turnout_layer";  ///< Shows that a call takes the steps under test.
};

}  // namespace turnout::gpu
