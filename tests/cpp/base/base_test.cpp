#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <cmath>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/float_bits.hpp"
#include "base/interruption.hpp"
#include "base/parallel.hpp"
#include "support/checks.hpp"
#include "support/values.hpp"

namespace turnout::test {
namespace {

/// Every finite value converts both ways, and a midpoint goes to the even neighbour.
void check_conversions(DType dtype, u16 largest, float (*widen)(u16), u16 (*narrow)(float)) {
  for (u16 bits = 0; bits < largest; ++bits) {
    const float value = widen(bits);
    ASSERT_EQ(value, element_at(Tensor(&bits, dtype, {1}), 0));
    ASSERT_EQ(narrow(value), bits);
    ASSERT_EQ(narrow(-value), bits | 0x8000);
    const float middle = value + (widen(bits + 1) - value) / 2;
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
  }
  EXPECT_TRUE(std::isnan(widen(narrow(NAN))));
  EXPECT_EQ(widen(narrow(INFINITY)), INFINITY);
}

TEST(FloatBits, RoundToNearestEven) {
  check_conversions(DType::BFloat16, 0x7f7f, bf16_to_float, float_to_bf16);
  check_conversions(DType::Float16, 0x7bff, fp16_to_float, float_to_fp16);
}

TEST(Device, ParsesWhatItPrints) {
  for (const Device device : {Device::cpu(), Device::cuda(), Device::cuda(12)}) {
    EXPECT_EQ(Device::parse(to_string(device)), device);
  }
  for (const char* name : {"gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {name}, [&] { Device::parse(name); }));
  }
}

i64 nested_count() {
  std::atomic<i64> count = 0;
  parallel_for(30, [&](i64, int) { parallel_for(20, [&](i64, int) { ++count; }); });
  return count;
}

TEST(Parallel, RunsEachTaskOnce) {
  std::vector<int> runs(10000);
  parallel_for(std::ssize(runs), [&](i64 index, int thread) {
    runs[index] += thread >= 0 && thread < thread_count() ? 1 : 100;
  });
  EXPECT_EQ(runs, std::vector<int>(runs.size(), 1));
}

TEST(Parallel, InRunsTakesEachTaskOnceAndRethrows) {
  for (const std::size_t count : {0, 1, 2, 3, 17, 10000}) {
    const auto fail_last = [&](i64 index) {
      if (static_cast<std::size_t>(index) == count) throw std::out_of_range("last");
    };
    EXPECT_THROW(parallel_for_in_runs(static_cast<i64>(count) + 1, fail_last), std::out_of_range);
    for (int round = 0; round < 50; ++round) {
      std::vector<int> runs(count);
      parallel_for_in_runs(std::ssize(runs), [&](i64 index) { ++runs.at(index); });
      ASSERT_EQ(runs, std::vector<int>(count, 1));
    }
  }
}

TEST(Parallel, NestsAndServesManyCallers) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int round = 0; round < 50; ++round) EXPECT_EQ(nested_count(), 600);
    });
  }
}

TEST(Parallel, RethrowsAndCarriesOn) {
  const auto task = [](i64 index, int /*thread*/) {
    if (index == 70) throw std::out_of_range("70");
  };
  EXPECT_THROW(parallel_for(100, task), std::out_of_range);
  EXPECT_EQ(nested_count(), 600);
}

TEST(Parallel, StopsOnceItsCallerHasCancelled) {
  {
    const Interruptible scope([caller = std::this_thread::get_id()] {
      return std::this_thread::get_id() == caller && nested_count() == 600;
    });
    EXPECT_TRUE(fails_with(ErrorCode::Unavailable, {"interrupted"},
                           [] { parallel_for(i64{1} << 60, [](i64, int) {}); }));
  }
  EXPECT_EQ(nested_count(), 600);
}

TEST(Parallel, TasksRoundToNearestWhateverTheCallerDoes) {
  const auto sum = [] {
    const volatile float tiny = 1e-20F;
    const volatile float rounded = 1 + tiny;
    return rounded;
  };
  std::vector<float> sums(1000);
  std::fesetround(FE_UPWARD);
  parallel_for(1, [&](i64, int) { sums[0] = sum(); });
  parallel_for_in_runs(999, [&](i64 index) { sums[index + 1] = sum(); });
  const float own = sum();
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(own, 1);
  EXPECT_EQ(sums, std::vector<float>(1000, 1));
}

TEST(Parallel, WorksAfterAFork) {
  ASSERT_EQ(nested_count(), 600);
  const pid_t child = fork();
  if (child == 0) _exit(nested_count() == 600 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace turnout::test
