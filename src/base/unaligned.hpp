#pragma once

#include <cstring>

namespace turnout {

template <class T>
[[nodiscard]] T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void store(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

}  // namespace turnout
