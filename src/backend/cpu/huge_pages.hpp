#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "base/integers.hpp"

namespace turnout::cpu {

/// `malloc` often maps a large workspace anew for each call, and faulting that in through small
/// pages can take longer than the product. A refusal costs only speed.
inline void prefer_huge_pages(const std::byte* begin, const std::byte* end) {
  constexpr i64 kPageBytes = i64{2} << 20;
  const auto skipped = static_cast<i64>(-reinterpret_cast<std::uintptr_t>(begin) % kPageBytes);
  const i64 pages = (end - begin - skipped) / kPageBytes;
  if (pages > 0)
    madvise(const_cast<std::byte*>(begin) + skipped, pages * kPageBytes, MADV_HUGEPAGE);
}

}  // namespace turnout::cpu
