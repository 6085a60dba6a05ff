// Vectors in a device's memory, and seeded contents that every rank can work out for every other.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "comm/ranks.hpp"

namespace turnout::test {

/// The rank's own copy of `values`. On a GPU, make it before a barrier: allocating may wait.
template <class T>
Tensor tensor_of(Rank& rank, DType dtype, const std::vector<T>& values) {
  void* const data = rank.allocate(values.size() * sizeof(T) + 1);
  rank.write(data, values.data(), values.size() * sizeof(T));
  return {data, dtype, {static_cast<i64>(values.size() * sizeof(T) / size_of(dtype))}, rank.device};
}

template <class T = u8>
std::vector<T> vector_of(const Rank& rank, const Tensor& tensor) {
  std::vector<T> values(tensor.element_count() * size_of(tensor.dtype()) / sizeof(T));
  rank.read(values.data(), tensor.data(), values.size() * sizeof(T));
  return values;
}

/// They repeat after a prime count, so a chunk in another's place shows.
inline std::vector<u8> seeded_bytes(std::size_t count, unsigned seed) {
  constexpr std::size_t kPeriod = 1021;
  std::minstd_rand random(seed + 1);
  std::vector<u8> bytes(std::min(count, kPeriod));
  for (u8& byte : bytes) byte = static_cast<u8>(random() >> 8U);
  bytes.resize(count);
  for (std::size_t done = kPeriod; done < count; done *= 2)
    std::copy_n(bytes.data(), std::min(done, count - done), bytes.data() + done);
  return bytes;
}

}  // namespace turnout::test
