#include "cuda/replay.hpp"

#include <algorithm>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/context.hpp"
#include "cuda/stream.hpp"

namespace turnout::cuda {
namespace {

/// Building a graph takes as long as many calls, so only a run that keeps coming gets one.
constexpr int kCallsBeforeGraph = 8;
constexpr std::size_t kMaxRuns = 64;

/// One run on one stream: a graph's launches wait for each other, whichever streams they are on.
class Run {
 public:
  Run(RunKey key, Stream stream) : key_(key), stream_(stream) {}
  ~Run() { discard(); }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  [[nodiscard]] bool is(RunKey key, Stream stream) const {
    return key == key_ && stream == stream_;
  }

  void launch(const std::function<void()>& enqueue) {
    if (calls_ < kCallsBeforeGraph) {
      if (++calls_ == kCallsBeforeGraph) build(enqueue);
    }
    if (executable_ != nullptr) {
      if (watch(enqueue)) {
        return check(driver().cuGraphLaunch(executable_, native(stream_)), "launching kernels");
      }
      discard();
    }
    enqueue();
  }

  void take(CUfunction function, const LaunchShape& shape, unsigned shared_bytes,
            void** arguments) {
    CUDA_KERNEL_NODE_PARAMS params{};
    params.func = function;
    params.gridDimX = shape.blocks;
    params.blockDimX = shape.threads;
    params.gridDimY = params.gridDimZ = params.blockDimY = params.blockDimZ = 1;
    params.sharedMemBytes = shared_bytes;
    params.kernelParams = arguments;
    fits_ = fits_ && (executable_ == nullptr ? append(params, shape) : update(params, shape));
    ++next_;
  }

  static inline thread_local Run* watching = nullptr;

 private:
  struct Node {
    CUfunction function;
    unsigned cluster;
    CUgraphNode node;
  };

  /// Whether the graph now holds exactly these launches.
  bool watch(const std::function<void()>& enqueue) {
    const auto stop = [](Run* /*run*/) { watching = nullptr; };
    const std::unique_ptr<Run, decltype(stop)> scope(watching = this, stop);
    next_ = 0;
    fits_ = true;
    enqueue();
    return fits_ && next_ == nodes_.size();
  }

  /// Node by node: during a capture, CUDA would refuse other threads a device synchronization.
  /// Whatever fails leaves the run without a graph, and its launches then report it.
  void build(const std::function<void()>& enqueue) {
    const Driver& api = driver();
    const OutsideCapture outside;
    const bool built = api.cuGraphCreate(&graph_, 0) == CUDA_SUCCESS && watch(enqueue) &&
                       api.cuGraphInstantiateWithFlags(&executable_, graph_, 0) == CUDA_SUCCESS;
    if (!built) discard();
  }

  bool append(const CUDA_KERNEL_NODE_PARAMS& params, const LaunchShape& shape) {
    const Driver& api = driver();
    CUgraphNode previous = nodes_.empty() ? nullptr : nodes_.back().node;
    const bool early = previous != nullptr && shape.dependent && api.add_graph_edges != nullptr;
    CUgraphNode node = nullptr;
    if (api.cuGraphAddKernelNode(&node, graph_, &previous, previous == nullptr || early ? 0 : 1,
                                 &params) != CUDA_SUCCESS) {
      return false;
    }
    nodes_.push_back({params.func, shape.cluster, node});
    CUkernelNodeAttrValue cluster{};
    cluster.clusterDim = {shape.cluster, 1, 1};
    CUgraphEdgeData edge{};
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    return (shape.cluster == 1 ||
            api.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                              &cluster) == CUDA_SUCCESS) &&
           (!early || api.add_graph_edges(graph_, &previous, &node, &edge, 1) == CUDA_SUCCESS);
  }

  bool update(const CUDA_KERNEL_NODE_PARAMS& params, const LaunchShape& shape) {
    if (next_ >= nodes_.size()) return false;
    const auto& [function, cluster, node] = nodes_[next_];
    return function == params.func && cluster == shape.cluster &&
           driver().cuGraphExecKernelNodeSetParams(executable_, node, &params) == CUDA_SUCCESS;
  }

  /// The driver keeps what launches in flight still need.
  void discard() {
    if (executable_ != nullptr) driver().cuGraphExecDestroy(std::exchange(executable_, nullptr));
    if (graph_ != nullptr) driver().cuGraphDestroy(std::exchange(graph_, nullptr));
  }

  RunKey key_;
  Stream stream_;
  int calls_ = 0;
  CUgraph graph_ = nullptr;  ///< It owns the nodes that name the executable's.
  CUgraphExec executable_ = nullptr;
  std::vector<Node> nodes_;
  std::size_t next_ = 0;
  bool fits_ = true;
};

}  // namespace

void launch_as_graph(int device, RunKey key, Stream stream, const std::function<void()>& enqueue) {
  const ContextScope scope(device);
  if (is_capturing(device, stream)) return enqueue();
  thread_local std::list<Run> runs;  // The most recent first.
  const auto found =
      std::ranges::find_if(runs, [&](const Run& run) { return run.is(key, stream); });
  if (found != runs.end()) {
    runs.splice(runs.begin(), runs, found);
  } else {
    if (runs.size() == kMaxRuns) runs.pop_back();
    runs.emplace_front(key, stream);
  }
  runs.front().launch(enqueue);
}

bool joins_graph(CUfunction function, const LaunchShape& shape, unsigned shared_bytes,
                 void** arguments) {
  if (Run::watching == nullptr) return false;
  Run::watching->take(function, shape, shared_bytes, arguments);
  return true;
}

}  // namespace turnout::cuda
