// Plain types that the host and kernels share: teams and window handles.
#pragma once

#if defined(__CUDACC_RTC__)
#define TURNOUT_HOST_DEVICE __device__
#elif defined(__CUDACC__)
#define TURNOUT_HOST_DEVICE __host__ __device__
#else
#define TURNOUT_HOST_DEVICE
#endif

// Without these limits on inlining and unrolling, a kernel with a few waits and copies is ten times
// as long.
#ifdef __CUDA_ARCH__
#define TURNOUT_OUT_OF_LINE __noinline__
#define TURNOUT_ROLLED _Pragma("unroll 1")
#else
#define TURNOUT_OUT_OF_LINE
#define TURNOUT_ROLLED
#endif

namespace turnout::comm {

using size_t = decltype(sizeof(0));
using uint32_t = unsigned int;
using uint64_t = unsigned long;

inline constexpr int kMaxRanks = 512;
/// For a signal or a counter that is not wanted.
inline constexpr int kNone = -1;

/// Which peers get a network endpoint. Ranks on one node reach each other without any.
enum class Connection : unsigned char {
  None,
  Full,       ///< Every other rank, if there are several nodes.
  CrossNode,  ///< Every rank on another node.
  Rail,       ///< The ranks with this rank's local index on other nodes.
};

/// How a collective combines the ranks' elements. A NaN wins `Min` and `Max`, integers wrap, and
/// their `Average` is rounded towards zero. For bools, a sum is an or, and a product an and.
enum class Reduction : unsigned char { Sum, Average, Product, Min, Max };

/// Some of a communicator's ranks, in order.
struct Team {
  enum class Kind : unsigned char { World, Local, Rail, CrossNode };

  int size = 0;
  int index = -1;  ///< This rank's index in the team, or -1.
  // The fields from here on are private.
  int stride = 1;  ///< Between the members' world ranks, or 0 if that varies.
  int first = 0;
  const int* ranks = nullptr;  ///< The members, if the stride is 0.
  Kind kind = Kind::World;

  [[nodiscard]] TURNOUT_HOST_DEVICE int world_rank(int member) const {
    return stride != 0 ? first + member * stride : ranks[member];
  }

  /// -1 for a rank that is no member.
  [[nodiscard]] TURNOUT_HOST_DEVICE int index_of(int rank) const {
    if (stride != 0) {
      const int member = (rank - first) / stride;
      return rank >= first && member < size && world_rank(member) == rank ? member : -1;
    }
    TURNOUT_ROLLED
    for (int member = 0; member < size; ++member) {
      if (ranks[member] == rank) return member;
    }
    return -1;
  }
};

/// A window, as kernels take it. It is valid while its `Window` lives.
struct WindowHandle {
  char* data = nullptr;  ///< This rank's part.
  size_t bytes = 0;
  // The fields from here on are private.
  size_t stride = 0;  ///< From one mapped rank's part to the next one's.
  int id = -1;
  int rank = 0;
  int first_mapped = 0;
  int mapped_ranks = 0;

  template <class T = char>
  [[nodiscard]] TURNOUT_HOST_DEVICE T* local(size_t byte_offset = 0) const {
    return reinterpret_cast<T*>(data + byte_offset);
  }

  /// Null for a rank on another node.
  template <class T = char>
  [[nodiscard]] TURNOUT_HOST_DEVICE T* peer(int world_rank, size_t byte_offset = 0) const {
    if (world_rank < first_mapped || world_rank >= first_mapped + mapped_ranks) return nullptr;
    return reinterpret_cast<T*>(data + (world_rank - rank) * static_cast<long>(stride) +
                                byte_offset);
  }
};

}  // namespace turnout::comm
