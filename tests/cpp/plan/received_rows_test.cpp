// A rank's experts on rows that only the device can count, without a communicator.
#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/dispatch.hpp"
#include "moe/moe_data.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"

namespace turnout::test {
namespace {

class GpuSmallReceivedRows : public ::testing::Test {
 protected:
  static constexpr i64 kRoom = 12;
  static constexpr i64 kArrived = 9;
  static constexpr i64 kWidth = 128;
  static constexpr int kTopK = 2;
  static constexpr DType kHalf = DType::BFloat16;

  void SetUp() override { TURNOUT_SKIP_WITHOUT_GPU(); }

  static Rows as_rows(const Tensor& matrix) {
    return {matrix.data(), matrix.dtype(), matrix.shape()[0], matrix.shape()[1],
            matrix.strides()[0]};
  }

  /// Runs the experts, and returns the rows that each has counted.
  Values run(backend::RowSource source, backend::ExpertsOperands operands) {
    const Experts experts(first_.pack(gpu_), down_.pack(gpu_));
    const backend::ExpertsOp op = {.experts = detail::ExpertsData::of(experts).packed,
                                   .top_k = kTopK,
                                   .global_experts = 6,
                                   .source = source};
    const backend::Backend& backend = backend_of(gpu_);
    const Array scratch(DType::UInt8, {static_cast<i64>(backend.experts_scratch_bytes(op, kRoom))},
                        gpu_);
    const Array count = make_array(DType::Int32, {1}, {kArrived}, gpu_);
    const Array totals = make_array(DType::Int64, {3}, {0, 0, 0}, gpu_);
    operands.x = as_rows(x_);
    operands.arrivals.count = static_cast<const int*>(count.data());
    operands.arrivals.expected_tokens = 4;
    operands.arrivals.totals = static_cast<u64*>(totals.data());
    backend.experts(op, operands, {nullptr, Arena(scratch.data())});
    synchronize(gpu_);
    return read(totals);
  }

  /// For the rows that have arrived.
  [[nodiscard]] Expected expected(const Tensor& ids, const Tensor& weights) const {
    return reference_experts(slice(x_, 0, 0, kArrived), first_, down_, slice(ids, 0, 0, kArrived),
                             slice(weights, 0, 0, kArrived));
  }

  Device gpu_ = Device::cuda();
  Random random_{1};
  PlainWeight first_ = random_.weight(kW8, {3, 2 * kWidth, kWidth});
  PlainWeight down_ = random_.weight(kW8, {3, kWidth, kWidth});
  Array x_ = random_.array(kHalf, {kRoom, kWidth}, why_no_gpu() ? Device::cpu() : gpu_);
};

TEST_F(GpuSmallReceivedRows, AreSummed) {
  Values chosen;
  for (int row = 0; row < kRoom; ++row) chosen.insert(chosen.end(), {row % 2 - 1.0, 2});
  const Array ids = make_array(DType::Int32, {kRoom, kTopK}, chosen, gpu_);
  const Array weights = random_.array(DType::Float32, {kRoom, kTopK}, gpu_);
  const Fenced out(kHalf, {kArrived, kWidth}, gpu_);
  EXPECT_EQ(run(backend::RowSource::Received, {{}, as_rows(out), as_rows(ids), as_rows(weights)}),
            (Values{4, 0, 9}));
  EXPECT_TRUE(matches_moe(out, expected(ids, weights)));
  EXPECT_TRUE(out.fence_intact());
}

TEST_F(GpuSmallReceivedRows, ReturnToTheirSlotsInAWindow) {
  Values chosen;
  for (int row = 0; row < kRoom; ++row) chosen.push_back(row < 5 ? 1 : 2);
  const Fenced out(kHalf, {kArrived, kTopK, kWidth}, gpu_);
  backend::ExpertsOperands operands = {{}, {out.data(), kHalf, 0, kWidth, kWidth}};
  // Each row's second slot, with the last row first.
  operands.arrivals.sort = [&](const kernels::SortParams& sort) {
    const auto put = [&](void* place, const std::vector<int>& words) {
      const Dims shape = {std::ssize(words)};
      copy(Tensor(words.data(), DType::Int32, shape), Tensor(place, DType::Int32, shape, gpu_));
    };
    for (const auto& [count, tiles] : {std::pair(sort.sorted.tile_count, sort.sorted.tiles),
                                       std::pair(sort.second.count, sort.second.tiles)}) {
      put(count, {2});
      put(tiles, {1, 4, 5, 0, 2, 0, 4, 0});
    }
    put(sort.sorted.row_count, {9});
    put(sort.sorted.sources, {8, 7, 6, 5, 4, 3, 2, 1, 0});
    put(sort.sorted.slots, {17, 15, 13, 11, 9, 7, 5, 3, 1});
  };
  run(backend::RowSource::Windows, operands);
  const Array ids = make_array(DType::Int32, {kRoom, 1}, chosen);
  const Array ones = make_array(DType::Float32, {kRoom, 1}, Values(kRoom, 1));
  EXPECT_TRUE(matches_moe(slice(out, 1, 1, 2), expected(ids, ones)));
  EXPECT_TRUE(out.fence_intact());
}

}  // namespace
}  // namespace turnout::test
