#include "runtime/kernel.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "base/parallel.hpp"
#include "base/shared_memory.hpp"
#include "runtime/capabilities.hpp"
#include "runtime/context.hpp"
#include "runtime/modules.hpp"
#include "runtime/stream.hpp"

namespace turnout::cuda {

struct Kernel {
  CUcontext context = nullptr;
  CUfunction function = nullptr;
  unsigned dynamic_shared_bytes = 0;
  const Capabilities* device = nullptr;
  int index = 0;
};

namespace {

Kernel build(int device, const KernelSource& source) {
  Kernel kernel = {
      .context = primary_context(device), .device = &capabilities(device), .index = device};
  CUmodule module = module_of(device, source);

  const Driver& api = driver();
  const ContextScope scope(kernel.context);
  const OutsideCapture outside;
  check(api.cuModuleGetFunction(&kernel.function, module, source.name.c_str()), "finding a kernel");
  if (source.shared_bytes > kMaxStaticSharedBytes) {
    kernel.dynamic_shared_bytes = static_cast<unsigned>(source.shared_bytes);
    check(api.cuFuncSetAttribute(kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 source.shared_bytes),
          "raising a kernel's shared-memory limit");
  }
  // Kernels can share an SM, as PDL needs, only if they split its L1 the same way.
  check(api.cuFuncSetAttribute(kernel.function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                               CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
        "setting a kernel's share of L1");
  return kernel;
}

bool may_start_early(const Kernel& kernel, Stream stream) {
  constexpr int kFirstDriverWithPdlInGraphs = 12030;
  return driver().version >= kFirstDriverWithPdlInGraphs || !is_capturing(kernel.index, stream);
}

using Attributes = std::array<CUlaunchAttribute, 3>;

CUlaunchConfig configure(const Kernel& kernel, const LaunchShape& shape, Stream stream,
                         Attributes& attributes) {
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes.at(count).id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes.at(count++).value.clusterDim = {shape.cluster, 1, 1};
  }
  if (const std::size_t bytes =
          std::min(shape.read_once.size(), kernel.device->policy_window_bytes)) {
    attributes.at(count).id = CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW;
    attributes.at(count++).value.accessPolicyWindow = {const_cast<u8*>(shape.read_once.data()),
                                                       bytes, 1, CU_ACCESS_PROPERTY_STREAMING,
                                                       CU_ACCESS_PROPERTY_STREAMING};
  }
  if (shape.pdl && may_start_early(kernel, stream)) {
    attributes.at(count).id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes.at(count++).value.programmaticStreamSerializationAllowed = 1;
  }
  return {
      shape.blocks,      1,    1, shape.threads, 1, 1, kernel.dynamic_shared_bytes, native(stream),
      attributes.data(), count};
}

}  // namespace

const Kernel& load(int device, const KernelSource& source) {
  struct Loaded {
    std::mutex mutex;
    std::map<std::tuple<int, const SourceFile*, std::string, std::string>, Kernel, std::less<>>
        kernels;
  };
  // Never destroyed: other threads may still be launching while the process exits.
  static auto* const loaded = new Loaded;
  const SourceFile* const headers = source.headers.data();
  const auto key = std::tie(device, headers, source.name, source.text);
  {
    const std::scoped_lock lock(loaded->mutex);
    if (const auto found = loaded->kernels.find(key); found != loaded->kernels.end()) {
      return found->second;
    }
  }
  const Kernel kernel = build(device, source);
  const std::scoped_lock lock(loaded->mutex);
  return loaded->kernels.try_emplace(key, kernel).first->second;
}

void preload(int device, std::span<const KernelSource> sources) {
  std::vector<const KernelSource*> distinct;
  std::set<std::string_view> seen;
  for (const KernelSource& source : sources) {
    if (seen.insert(source.text).second) distinct.push_back(&source);
  }
  parallel_for(std::ssize(distinct), [&](i64 index, int /*thread*/) {
    static_cast<void>(load(device, *distinct[static_cast<std::size_t>(index)]));
  });
}

void encode_tensor_map(const Kernel& kernel, const BoxedTensor& tensor, void* map) {
  constexpr std::array<u32, 3> kSteps = {1, 1, 1};
  const ContextScope scope(kernel.context);
  check(driver().cuTensorMapEncodeTiled(
            static_cast<CUtensorMap*>(map), CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
            const_cast<void*>(tensor.data), tensor.extents.data(), tensor.outer_stride_bytes.data(),
            tensor.box.data(), kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a TMA descriptor");
}

void launch(const Kernel& kernel, LaunchShape shape, const void* params, Stream stream) {
  if (shape.blocks == 0) return;
  shape.pdl = shape.pdl && kernel.device->pdl;
  const ContextScope scope(kernel.context);
  void* argument = const_cast<void*>(params);  // The driver only copies it.
  Attributes attributes{};
  const CUlaunchConfig config = configure(kernel, shape, stream, attributes);
  check(driver().cuLaunchKernelEx(&config, kernel.function, &argument, nullptr),
        "launching a kernel");
}

}  // namespace turnout::cuda
