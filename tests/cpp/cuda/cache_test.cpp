#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "cuda/kernel_cache.hpp"

namespace turnout::cuda {
namespace {

namespace fs = std::filesystem;

class Cache : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }
  [[nodiscard]] fs::path only_entry() const { return fs::directory_iterator(folder_)->path(); }

  fs::path folder_ = fs::temp_directory_path() / ("turnout-cache-" + std::to_string(getpid()));
  KernelCache cache_{folder_};
};

TEST(CacheKey, CoversEverythingThatDecidesTheImage) {
  const std::array<SourceFile, 1> header = {{{"a.cuh", "one"}}};
  const std::array<SourceFile, 1> changed = {{{"a.cuh", "two"}}};
  const std::array<std::string, 1> hopper = {"-arch=sm_90a"};
  const std::array<std::string, 1> ampere = {"-arch=sm_80"};
  const std::set keys = {cache_key({"k", "text", header}, hopper, 13000),
                         cache_key({"k", "text", header}, hopper, 13000),
                         cache_key({"k", "other", header}, hopper, 13000),
                         cache_key({"k", "text", changed}, hopper, 13000),
                         cache_key({"k", "text", header}, ampere, 13000),
                         cache_key({"k", "text", header}, hopper, 12080)};
  EXPECT_EQ(keys.size(), 5U);
}

TEST_F(Cache, GivesBackWhatWasWritten) {
  const std::string image("\0cubin\n", 7);
  EXPECT_EQ(cache_.read("key"), std::nullopt);
  cache_.write("key", image);
  EXPECT_EQ(cache_.read("key"), image);
  EXPECT_EQ(cache_.report().kernel_count, 1U);
  EXPECT_EQ(cache_.report().problem, "");
}

TEST_F(Cache, TakesADamagedEntryForAMissingOne) {
  for (int place = 0; place < 40; ++place) {
    cache_.write("key", "12345678");
    ASSERT_EQ(cache_.read("key"), "12345678");
    std::fstream(only_entry()).seekp(place).put('#');
    ASSERT_EQ(cache_.read("key"), std::nullopt);
    cache_.write("key", "12345678");
    fs::resize_file(only_entry(), place);
    ASSERT_EQ(cache_.read("key"), std::nullopt);
  }
}

TEST_F(Cache, NeverShowsHalfAnEntry) {
  const std::string image(100000, 'x');
  cache_.write("key", image);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 30; ++round) {
        cache_.write("key", image);
        EXPECT_TRUE(cache_.read("key") == image);
      }
    });
  }
}

TEST_F(Cache, ThatCannotBeWrittenOnlyReportsIt) {
  std::ofstream(folder_) << "a file in the folder's place";
  cache_.write("key", "image");
  EXPECT_EQ(cache_.read("key"), std::nullopt);
  EXPECT_NE(cache_.report().problem.find("TURNOUT_CACHE_DIR"), std::string::npos);
}

}  // namespace
}  // namespace turnout::cuda
