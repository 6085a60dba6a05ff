// The host API: bootstrap, windows, device communicators and collectives.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "turnout/comm/memory_channel.hpp"
#include "turnout/error.hpp"
#include "turnout/tensor.hpp"

namespace turnout::comm {

namespace detail {
struct Access;
class Allocation;
class ChannelSet;
class DeviceCommState;
class CommState;
class MailboxState;
struct Registration;
}  // namespace detail

/// A rank is missing, has failed, or disagrees. The communicator stays failed.
class CommError : public Error {
 public:
  CommError(int rank, const std::string& message) : Error(ErrorCode::Comm, message), rank_(rank) {}

  /// The rank that the message names, or -1 if there is none.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// This host's addresses, a port and a secret. Pass it to every rank by any means.
struct UniqueId {
  std::array<unsigned char, 128> bytes{};
};

/// Call it on rank 0's host. By default the interface is TURNOUT_SOCKET_IFNAME's, or else all.
[[nodiscard]] UniqueId unique_id(std::string_view network_interface = {});

/// Fills `all` with each rank's `bytes` bytes, in order of rank.
using AllGather = std::function<void(const void* own, void* all, size_t bytes)>;

/// Where torchrun, mpirun or Slurm has put this process.
struct LaunchInfo {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
};

/// Throws Unavailable if none of them started it.
[[nodiscard]] LaunchInfo launch_info();

struct Options {
  Device device = {};
  double timeout = 30;  ///< In seconds, for each wait.
  /// The address space that each rank reserves. Only what it allocates takes memory.
  size_t heap_bytes = size_t{16} << 30U;
  std::string node_id = {};            ///< By default TURNOUT_NODE_ID, or else the host's identity.
  std::string network_interface = {};  ///< By default TURNOUT_SOCKET_IFNAME, or else all.
  /// Lowers `sm_budget()`, where other work on the GPU waits for ranks too. 0 leaves it.
  int max_sms = 0;
  /// Polled by a thread that waits on the host, during set-up too. True aborts.
  std::function<bool()> cancelled = {};
};

/// What a device communicator must have. The ranks give the same.
struct Needs {
  int barriers = 1;
  int signals = 0;
  int counters = 0;
  int contexts = 1;
  int channels = 0;
  Connection connection = Connection::CrossNode;
};

/// What a device offers. A missing feature, device or driver is false.
struct Capabilities {
  bool virtual_memory = false;
  bool descriptor_handles = false;
  bool fabric_handles = false;
  bool multicast = false;  ///< False under TURNOUT_DISABLE_NVLS=1.
  std::vector<int> peers;  ///< The other GPUs whose memory it can reach.
};

[[nodiscard]] Capabilities capabilities(Device device);

/// Whether `cuMemMap` mapped this address. It takes any pointer, on any machine.
[[nodiscard]] bool is_mem_mapped(const void* pointer) noexcept;

/// Runs `work` on a group of that many threads, and waits for them.
void run_threads(int count, const std::function<void(CpuThreads)>& work);

// The owners below share what they own with their copies, and may outlive the communicator.
// On a GPU, destroying the last copy waits for the device, as cudaFree does.

/// Zeroed memory from the symmetric heap.
class Buffer {
 public:
  [[nodiscard]] void* data() const noexcept;
  [[nodiscard]] size_t bytes() const noexcept { return bytes_; }

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Allocation> owned_;
  size_t bytes_ = 0;
};

/// Symmetric memory: the same size on every rank, and reachable by the others. Keep it until they
/// have finished with it. Its place in the heap is free again once all the ranks have dropped it,
/// from their next barrier or window on.
class Window {
 public:
  [[nodiscard]] void* data() const noexcept { return handle().data; }
  [[nodiscard]] size_t bytes() const noexcept { return handle().bytes; }
  /// Null for a rank on another node.
  [[nodiscard]] void* peer(int rank) const noexcept { return handle().peer(rank); }
  [[nodiscard]] const WindowHandle& handle() const noexcept;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Registration> owned_;
};

/// The window, offset and rank that an address belongs to.
struct Location {
  Window window;
  size_t offset = 0;
  int rank = 0;  ///< Whose part of the window it is.
};

class DeviceCommunicator {
 public:
  [[nodiscard]] const CommHandle& handle() const noexcept;
  /// The ranks to which it has a network endpoint.
  [[nodiscard]] std::vector<int> endpoints() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::DeviceCommState> owned_;
};

/// A memory channel to each rank of the node.
class Channels {
 public:
  [[nodiscard]] MemoryChannel to(int peer) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::ChannelSet> owned_;
};

/// One end of a message: the contiguous tensor that is sent to `peer`, or received from it.
struct Message {
  Tensor tensor;
  int peer = 0;
  int tag = 0;
};

/// Messages between two ranks, which arrive in the order of their sends. The receiver must give the
/// sender's tag, dtype and number of elements.
///
/// On a GPU a call is queued on its stream, after the communicator's earlier calls. A send may end
/// before it is received. On the CPU a call returns once its messages have been received. There,
/// messages take no part in the order of collectives, each peer and direction may have a thread of
/// its own, and a single message may also be of GPU tensors.
class Mailboxes {
 public:
  void send(const Tensor& x, int peer, int tag = 0, const Context& context = {}) const;
  void receive(const Tensor& out, int peer, int tag = 0, const Context& context = {}) const;
  /// On the CPU. Receives from a rank whose next message has this tag, and returns that rank.
  [[nodiscard]] int receive_from_any(const Tensor& out, int tag = 0,
                                     const Context& context = {}) const;
  /// All at once, so that none waits for another, as a ring or an all-to-all needs. What is
  /// received may overlap no other message.
  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                const Context& context = {}) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::MailboxState> owned_;
};

/// One rank's handle to a group of threads or processes. All the ranks make the calls that are
/// marked collective in the same order. If some refuse a call and others make it, all of them fail.
class Communicator {
 public:
  Communicator(const UniqueId& id, int size, int rank, const Options& options = {});
  /// `all_gather` is called only before this returns.
  Communicator(const AllGather& all_gather, int size, int rank, const Options& options = {});
  /// For the processes of torchrun, mpirun or Slurm. On several hosts they need TURNOUT_SECRET.
  [[nodiscard]] static Communicator from_environment(const Options& options = {});

  ~Communicator();
  Communicator(Communicator&& other) noexcept = default;
  Communicator& operator=(Communicator&& other) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Collective. Those of one colour form a communicator, in order of key and then of rank. A
  /// negative colour joins none.
  [[nodiscard]] std::optional<Communicator> split(int color, int key = 0);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int node() const;
  [[nodiscard]] int nodes() const;
  [[nodiscard]] Device device() const;
  /// For use on the host.
  [[nodiscard]] Team team(Team::Kind kind) const;
  /// This rank's share of its GPU's SMs. Blocks that wait for other ranks must fit in them.
  [[nodiscard]] int sm_budget() const;

  /// The lowest free place that fits. It is null for 0 bytes.
  [[nodiscard]] Buffer allocate(size_t bytes);
  /// Collective.
  [[nodiscard]] Window allocate_window(size_t bytes);
  /// Collective. The memory is any piece of a `Buffer`, which the window keeps alive. It must be at
  /// the same place in each rank's heap, as it is if they allocate alike.
  [[nodiscard]] Window register_window(void* data, size_t bytes);
  /// The newest window that holds the address, in this rank's part or a mapped peer's.
  [[nodiscard]] std::optional<Location> find(const void* pointer) const;
  /// Collective. The memory comes from the heap, or from cudaMalloc.
  [[nodiscard]] Channels connect(void* data, size_t bytes);
  /// Collective.
  [[nodiscard]] DeviceCommunicator device_communicator(const Needs& needs = {});
  /// Collective.
  [[nodiscard]] Mailboxes mailboxes();

  // The collectives take contiguous tensors. `x` has one shape on all the ranks, and `out` any with
  // the right number of elements. An output is memory of its own, or the input, or the one is this
  // rank's part of the other. They need no workspace. Reductions are of float32, bfloat16, float16,
  // float64, int8, uint8, int32, int64 or bool.
  void all_reduce(const Tensor& x, const Tensor& out, const Context& context = {},
                  Reduction reduction = Reduction::Sum);
  /// Only `root` writes its `out`.
  void reduce(const Tensor& x, const Tensor& out, int root, const Context& context = {},
              Reduction reduction = Reduction::Sum);
  void all_gather(const Tensor& x, const Tensor& out, const Context& context = {});
  void reduce_scatter(const Tensor& x, const Tensor& out, const Context& context = {},
                      Reduction reduction = Reduction::Sum);
  void all_to_all(const Tensor& x, const Tensor& out, const Context& context = {});
  void broadcast(const Tensor& x, const Tensor& out, int root, const Context& context = {});
  /// Sends `sent[r]` elements to rank r, and gets `received[r]` from it, in order of rank. The host
  /// waits until the ranks have compared their counts, so a graph cannot capture it.
  void all_to_all_uneven(const Tensor& x, const Tensor& out, std::span<const std::int64_t> sent,
                         std::span<const std::int64_t> received, const Context& context = {});

  /// Collective. The host waits for this rank's collectives, and then for the other ranks.
  void barrier();

  /// Throws if the communicator has failed so far. It does not wait for a stream.
  void check() const;
  /// Ends every wait, on every rank. Any thread may call it at any time.
  void abort() noexcept;
  /// Waits for this rank's work, and leaves. Peers can still finish what it has finished.
  void close() noexcept;

 private:
  friend struct detail::Access;
  explicit Communicator(std::shared_ptr<detail::CommState> owned) : owned_(std::move(owned)) {}
  [[nodiscard]] detail::CommState& state() const;

  std::shared_ptr<detail::CommState> owned_;
};

}  // namespace turnout::comm
