// The reductions other than a sum, `reduce`, and the uneven all-to-all.
#include <cmath>
#include <cstring>
#include <limits>

#include "comm/shuffled_network.hpp"
#include "comm/vectors.hpp"

namespace turnout::test {
namespace {

using comm::Reduction;

TURNOUT_SUITE_ON_BOTH_DEVICES(Reductions);

/// Integers take their whole range. Floats are small integers, exact in any order, and one NaN.
template <class T>
std::vector<T> reduction_input(int rank, std::size_t count) {
  std::mt19937_64 random(rank);
  std::vector<T> values(count);
  for (T& value : values)
    value = std::is_integral_v<T> ? static_cast<T>(random()) : static_cast<T>(random() % 19) - 9;
  if (!std::is_integral_v<T>) values[rank] = std::numeric_limits<T>::quiet_NaN();
  return values;
}

template <class T>
T combined(Reduction reduction, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, u64, T>;
  if (reduction == Reduction::Product)
    return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  if (reduction == Reduction::Sum || reduction == Reduction::Average)
    return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
  return reduction == Reduction::Min ? std::min(a, b) : std::max(a, b);
}

template <class T>
bool are_equal(const std::vector<T>& actual, std::span<const T> expected) {
  return std::ranges::equal(actual, expected,
                            [](T a, T b) { return a == b || (std::isnan(a) && std::isnan(b)); });
}

template <class T>
void check_reductions(Rank& rank, DType dtype, std::size_t part) {
  const std::size_t count = part * rank.size;
  std::vector<std::vector<T>> inputs(rank.size);
  for (int peer = 0; peer < rank.size; ++peer) inputs[peer] = reduction_input<T>(peer, count);
  const std::vector<T> untouched(count, 7);
  const Tensor x = tensor_of(rank, dtype, inputs[rank.index]);
  const Tensor all = tensor_of(rank, dtype, untouched);
  const Tensor on_root = tensor_of(rank, dtype, untouched);
  const Tensor own = tensor_of(rank, dtype, std::vector<T>(part));
  rank.comm.barrier();
  for (const Reduction reduction :
       {Reduction::Sum, Reduction::Average, Reduction::Product, Reduction::Min, Reduction::Max}) {
    SCOPED_TRACE(testing::Message() << to_string(dtype) << ", reduction " << int(reduction));
    std::vector<T> expected = inputs[0];
    for (std::size_t i = 0; i < count; ++i) {
      for (int peer = 1; peer < rank.size; ++peer)
        expected[i] = combined(reduction, expected[i], inputs[peer][i]);
      if (reduction == Reduction::Average) expected[i] = static_cast<T>(expected[i] / rank.size);
    }
    const int root = rank.size - 1;
    rank.comm.all_reduce(x, all, {rank.stream()}, reduction);
    rank.comm.reduce(x, on_root, root, {rank.stream()}, reduction);
    rank.comm.reduce_scatter(x, own, {rank.stream()}, reduction);
    EXPECT_TRUE(are_equal<T>(vector_of<T>(rank, all), expected));
    EXPECT_TRUE(
        are_equal<T>(vector_of<T>(rank, on_root), rank.index == root ? expected : untouched));
    EXPECT_TRUE(are_equal<T>(vector_of<T>(rank, own),
                             std::span(expected).subspan(rank.index * part, part)));
  }
  rank.comm.barrier();
}

void check_every_type(Rank& rank) {
  for (const std::size_t part : {3, 2003}) {
    check_reductions<float>(rank, DType::Float32, part);
    check_reductions<signed char>(rank, DType::Int8, part);
    check_reductions<u8>(rank, DType::UInt8, part);
    check_reductions<int>(rank, DType::Int32, part);
    check_reductions<i64>(rank, DType::Int64, part);
  }
  check_reductions<double>(rank, DType::Float64, 12007);
}

void check_uneven_parts(Rank& rank) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    std::mt19937 random(seed);
    std::vector<i64> sent(rank.size);
    std::vector<i64> received(rank.size);
    std::vector<u8> input;
    std::vector<u8> expected;
    for (int pair = 0; pair < rank.size * rank.size; ++pair) {
      const int from = pair / rank.size;
      const int to = pair % rank.size;
      const u64 most = u64{1} << (4 * seed);
      const i64 count = random() % 3 == 0 ? 0 : static_cast<i64>(random() % most);
      const std::vector<u8> part = seeded_bytes(2 * count, pair);
      if (from == rank.index) input.insert(input.end(), part.begin(), part.end());
      if (from == rank.index) sent[to] = count;
      if (to == rank.index) expected.insert(expected.end(), part.begin(), part.end());
      if (to == rank.index) received[from] = count;
    }
    const Tensor x = tensor_of(rank, DType::Int16, input);
    const Tensor out = tensor_of(rank, DType::Int16, std::vector<u8>(expected.size()));
    rank.comm.barrier();
    rank.comm.all_to_all_uneven(x, out, sent, received, {rank.stream()});
    EXPECT_TRUE(vector_of(rank, out) == expected) << seed;
    rank.comm.barrier();
  }
}

TEST_P(Reductions, AgreeWithPlainArithmetic) {
  const ShuffledNetwork network;
  for (const std::vector<int>& nodes : {std::vector{3}, std::vector{2, 1}})
    run_ranks({device(), nodes}, check_every_type);
}

TEST_P(Reductions, OfBoolsAreOrAndAnd) {
  run_ranks({device(), {2}}, [](Rank& rank) {
    const Tensor x =
        tensor_of(rank, DType::Bool,
                  rank.index == 0 ? std::vector<u8>{0, 0, 1, 1} : std::vector<u8>{0, 1, 0, 1});
    const Tensor out = tensor_of(rank, DType::Bool, std::vector<u8>(4));
    rank.comm.barrier();
    rank.comm.all_reduce(x, out, {rank.stream()});
    EXPECT_EQ(vector_of(rank, out), (std::vector<u8>{0, 1, 1, 1}));
    rank.comm.all_reduce(x, out, {rank.stream()}, Reduction::Product);
    EXPECT_EQ(vector_of(rank, out), (std::vector<u8>{0, 0, 0, 1}));
  });
}

TEST_P(Reductions, UnevenPartsReachTheirRanks) {
  const ShuffledNetwork network;
  for (const std::vector<int>& nodes : {std::vector{1}, std::vector{4}, std::vector{1, 2}})
    run_ranks({device(), nodes}, check_uneven_parts);
}

TEST_P(Reductions, UnevenCountsThatDisagreeAreAnError) {
  run_ranks({device(), {2}}, [](Rank& rank) {
    const Tensor x = tensor_of(rank, DType::Int32, std::vector<int>(4));
    const Tensor out = tensor_of(rank, DType::Int32, std::vector<int>(4));
    const std::array<i64, 2> sent = {2 - rank.index, 2 + rank.index};
    const std::array<i64, 2> received = {2, 2};
    rank.comm.barrier();
    expect_comm_error(1, "sends 1 elements to rank 0, which expects 2", [&] {
      rank.comm.all_to_all_uneven(x, out, sent, received, {rank.stream()});
    });
  });
}

}  // namespace
}  // namespace turnout::test
