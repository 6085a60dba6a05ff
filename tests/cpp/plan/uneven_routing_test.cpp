// Experts of very different popularity, whose tiles are listed by size and dealt back and forth.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/source.hpp"
#include "plan/experts_case.hpp"
#include "support/devices.hpp"

namespace turnout::gpu {
namespace {

/// By Zipf's law, in no order of id. One of the ranks names no expert. `experts + 1` is a prime.
test::Values uneven_ids(test::Random& random, i64 slots, i64 experts) {
  test::Values ids(slots);
  for (double& id : ids) {
    const auto rank = static_cast<i64>(std::exp(random.uniform(0, std::log(experts + 2))));
    id = static_cast<double>(rank * 3 % (experts + 1) - 1);
  }
  return ids;
}

void expect_listed_by_size(const test::Values& ids, const test::Values& words, int tile_n) {
  std::map<double, i64> rows;
  for (const double id : ids) rows[id] += 1;
  rows.erase(-1);
  i64 fragments = tile_n;
  for (std::size_t word = 0; word < words.size();) {
    const double expert = words[word];
    ASSERT_TRUE(rows.contains(expert)) << expert;
    const i64 tiles = ceil_div(rows[expert], tile_n);
    EXPECT_LE(ceil_div(rows[expert], tiles * 8), fragments) << expert;
    fragments = ceil_div(rows[expert], tiles * 8);
    auto row = static_cast<double>(
        std::ranges::count_if(ids, [&](double id) { return id >= 0 && id < expert; }));
    const double end = row + static_cast<double>(rows[expert]);
    for (i64 tile = 0; tile < tiles; ++tile, word += 4) {
      EXPECT_EQ(std::pair(words.at(word), words.at(word + 1)), std::pair(expert, row));
      EXPECT_LE(words[word + 2], tile_n);
      row += words[word + 2];
    }
    EXPECT_EQ(row, end);
    rows.erase(expert);
  }
  EXPECT_TRUE(rows.empty());
}

TEST(GpuSmallUnevenRouting, TilesAreListedFromTheLargestAndCoverEveryRow) {
  TURNOUT_SKIP_WITHOUT_GPU();
  test::Random random(5);
  for (const auto& [slots, experts] : {std::pair{300, 10}, {4000, 600}}) {
    const test::Values chosen = uneven_ids(random, slots, experts);
    const Array ids = test::make_array(DType::Int32, {slots}, chosen, kGpu);
    const auto words = [](i64 count) { return Array(DType::Int32, {count}, kGpu); };
    const Array counts = words(3);
    const Array first = words(4 * i64{slots});
    const Array second = words(4 * i64{slots});
    const Array places = words(2 * i64{slots});
    auto* const count = static_cast<int*>(counts.data());
    kernels::SortParams params = {
        .ids = ids.data(),
        .slots = slots,
        .token_slots = 1,
        .experts = experts,
        .tile_tokens = 96,
        .token_step = 16,
        .sorted = {.tile_count = count,
                   .tiles = static_cast<kernels::TokenTile*>(first.data()),
                   .sources = static_cast<int*>(places.data()),
                   .row_count = count + 2},
        .second = {256, 16, count + 1, static_cast<kernels::TokenTile*>(second.data())},
        .positions = static_cast<int*>(places.data()) + slots};
    const int blocks = share_slots(params, share_of(0));
    synchronize(kGpu);
    launch_with_pdl(cuda::load(0, SortKernel{experts}.source()), blocks, kernels::kSortThreads,
                    &params, nullptr);
    const test::Values counted = test::read(counts);
    const auto listed = [&](const Array& tiles, int list) {
      return test::read(test::slice(tiles, 0, 0, 4 * static_cast<i64>(counted[list])));
    };
    expect_listed_by_size(chosen, listed(first, 0), 96);
    expect_listed_by_size(chosen, listed(second, 1), 256);
    EXPECT_EQ(counted[2], slots - std::ranges::count(chosen, -1));
  }
}

// The first grid takes bands, and the others deal back and forth.
TEST(GpuSmallUnevenRouting, EveryTileIsComputedOnAnyGrid) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr i64 kTokens = 1024;
  ExpertsCase own(test::kNvfp4, test::kNvfp4, 10, 512, 128);
  own.last_kernel = "turnout_combine";
  const backend::ExpertsOp op = {detail::ExpertsData::of(own.experts).packed, 2};
  for (const int sms : {3, 8, 17}) {
    plan::Hardware hardware = share_of(0);
    hardware.sms = sms;
    const plan::ExpertPlans plans =
        plan::plan_experts(plan::expert_problems(op, kTokens), hardware);
    ASSERT_TRUE(!hardware.wgmma || (plans.first.tiling.tokens >= 96 && !plans.first.splits_k()));
    own.check(DType::BFloat16, 2, uneven_ids(own.random, 2 * kTokens, 10), sms);
  }
}

}  // namespace
}  // namespace turnout::gpu
