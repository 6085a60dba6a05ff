// What can be checked of the GPU side, and of UCX, without running them.
#include <map>
#include <regex>
#include <sstream>

#include "comm/capabilities.hpp"
#include "comm/collectives.hpp"
#include "comm/messages/rings.hpp"
#include "comm/network/ucx_api.hpp"
#include "comm/ranks.hpp"
#include "runtime/compiler.hpp"
#include "runtime/driver.hpp"
#include "runtime/nvrtc.hpp"
#include "turnout/system.hpp"

#if __has_include(<ucp/api/ucp.h>)
#include <ucp/api/ucp.h>
#endif

namespace turnout::test {
namespace {

// Ranks on one GPU share its L2, which would hide a narrower scope.
TEST(Ptx, EveryOrderedAccessHasSystemScope) {
  if (const std::string problem = system_report().compiler.problem; !problem.empty())
    GTEST_SKIP() << problem;
  for (const cuda::KernelSource& source :
       {comm::collective_sources(true)[0], comm::message_source(),
        program_source("Ring", Grouping::Warp)}) {
    // For a GPU newer than the compiler, the result is PTX.
    std::istringstream ptx(cuda::compile(source, {99, 0}).image);
    std::map<std::string, int> seen;
    for (std::string word; ptx >> word;) {
      static const std::regex ordered(
          R"((ld|st|red|atom|fence|membar)\..*(relaxed|acquire|release|acq_rel|volatile|\.sc|\.gl|\.nc).*)");
      if (word.find('.') == std::string::npos || word.starts_with("atom.global") ||
          !std::regex_match(word, ordered))
        continue;
      EXPECT_NE(word.find(".sys"), std::string::npos) << word;
      ++seen[word];
    }
    for (const char* due : {"st.release.sys.u64", "ld.acquire.sys.u64"})
      EXPECT_GT(seen[due], 0) << due;
    if (source.name == comm::message_source().name) continue;  // It sends no packets.
    for (const char* due : {"st.relaxed.sys.v2.u64", "ld.relaxed.sys.v2.u64"})
      EXPECT_GT(seen[due], 0) << due;
  }
}

// As CuPy compiles it: as C++17, with no other header, and without our `-default-device`.
TEST(Header, CompilesAloneUnderNvrtc) {
  if (const std::string problem = system_report().compiler.problem; !problem.empty())
    GTEST_SKIP() << problem;
  const auto files = sources();
  const std::string text =
      std::ranges::find(files, std::string_view("turnout/comm.hpp"), &SourceFile::path)->text +
      std::string(R"(using namespace turnout::comm;
      __global__ void use(CommHandle comm, WindowHandle window) {
        Barrier<Block>(Block(), comm).sync();
        MemoryChannel(comm, window, 1).put(Warp(), 0, 0, 64);
        Network(comm).flush(Thread());
      })");
  const cuda::Nvrtc& api = cuda::nvrtc();
  cuda::Nvrtc::Program program = nullptr;
  ASSERT_EQ(api.create(&program, text.c_str(), "use.cu", 0, nullptr, nullptr), 0);
  const std::array options = {"-std=c++17", "-arch=compute_80"};
  const int result = api.compile(program, options.size(), options.data());
  std::size_t size = 0;
  api.log.size(program, &size);
  std::string log(size, '\0');
  api.log.read(program, log.data());
  api.destroy(&program);
  EXPECT_EQ(result, 0) << log;
}

/// Two GPUs with peer atomics but without multicast, whose driver refuses to be asked about it.
struct OldDriver : cuda::Driver {
  static inline int questions = 0;
  static inline int retained = 0;
  static inline char heap = 0;

  OldDriver() {
    device_count = 2;
    cuDeviceGet = [](CUdevice* handle, int index) {
      *handle = index;
      return CUDA_SUCCESS;
    };
    cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice /*device*/) {
      ++questions;
      *value = 1;
      const bool unknown = which == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED ||
                           which == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
      return unknown ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    };
    cuDeviceCanAccessPeer = [](int* reaches, CUdevice /*device*/, CUdevice /*peer*/) {
      *reaches = 1;
      return CUDA_SUCCESS;
    };
    cuDeviceGetP2PAttribute = [](int* value, CUdevice_P2PAttribute /*which*/, CUdevice /*device*/,
                                 CUdevice /*peer*/) {
      *value = 1;
      return CUDA_SUCCESS;
    };
    cuDeviceGetUuid = [](CUuuid* uuid, CUdevice device) {
      uuid->bytes[0] = static_cast<char>(device + 1);
      return CUDA_SUCCESS;
    };
    cuMemRetainAllocationHandle = [](CUmemGenericAllocationHandle* /*handle*/, void* pointer) {
      retained += pointer == &heap ? 1 : 0;
      return pointer == &heap ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    };
    cuMemRelease = [](CUmemGenericAllocationHandle /*handle*/) {
      --retained;
      return CUDA_SUCCESS;
    };
  }
};

TEST(Capabilities, ADriverWithoutMulticastIsAskedOnce) {
  const OldDriver driver;
  cuda::SharingProbe probe(driver);
  OldDriver::questions = 0;
  for (const char* disabled : {"", "1", ""}) {
    setenv("TURNOUT_DISABLE_NVLS", disabled, 1);
    const comm::Capabilities found = comm::capabilities_from(probe, 1);
    EXPECT_TRUE(found.virtual_memory && found.descriptor_handles);
    EXPECT_FALSE(found.multicast || found.fabric_handles);
    EXPECT_EQ(found.peers, std::vector{0});
    EXPECT_TRUE(probe.is_mem_mapped(&OldDriver::heap));
    EXPECT_FALSE(probe.is_mem_mapped(&driver) || probe.is_mem_mapped(nullptr));
    EXPECT_EQ(OldDriver::questions, 4);
  }
  EXPECT_EQ(OldDriver::retained, 0);
  EXPECT_FALSE(comm::capabilities_from(probe, 2).virtual_memory);
  EXPECT_FALSE(comm::capabilities(Device::cuda(99)).virtual_memory);
}

TEST(Capabilities, MulticastCanBeTurnedOff) {
  OldDriver driver;
  driver.cuDeviceGetAttribute = [](int* value, CUdevice_attribute /*which*/, CUdevice /*device*/) {
    *value = 1;
    return CUDA_SUCCESS;
  };
  cuda::SharingProbe probe(driver);
  for (const bool disabled : {true, false}) {
    setenv("TURNOUT_DISABLE_NVLS", disabled ? "1" : "0", 1);
    EXPECT_EQ(comm::capabilities_from(probe, 0).multicast, !disabled);
  }
}

/// As rank 0 sees them, which is on the first of OldDriver's GPUs.
comm::Topology two_ranks(int second_gpu, u64 second_node) {
  std::vector<comm::RankInfo> infos(2, {.size = 2, .on_gpu = true, .gpu = {1}});
  infos[1].rank = 1;
  infos[1].gpu[0] = static_cast<u8>(second_gpu + 1);
  infos[1].node[0] = second_node;
  return {infos, 0};
}

TEST(Capabilities, SignalsNeedAtomicsBetweenTheGpusOfANode) {
  const OldDriver with_atomics;
  OldDriver without_atomics;
  without_atomics.cuDeviceGetP2PAttribute = [](int* value, CUdevice_P2PAttribute which,
                                               CUdevice /*device*/, CUdevice /*peer*/) {
    *value = which == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED ? 0 : 1;
    return CUDA_SUCCESS;
  };
  const auto require = [](const OldDriver& driver, const comm::Topology& topology) {
    cuda::SharingProbe probe(driver);
    comm::require_peer_atomics(topology, Device::cuda(0), &probe);
  };
  expect_refusal(ErrorCode::Unavailable, "from cuda:0 to the GPU of rank 1 lacks the atomics",
                 [&] { require(without_atomics, two_ranks(1, 0)); });
  EXPECT_NO_THROW(require(with_atomics, two_ranks(1, 0)));
  EXPECT_NO_THROW(require(without_atomics, two_ranks(0, 0)));  // They share a GPU.
  EXPECT_NO_THROW(require(without_atomics, two_ranks(1, 1)));  // They use the network.

  OldDriver without_access;
  without_access.cuDeviceCanAccessPeer = [](int* reaches, CUdevice device, CUdevice /*peer*/) {
    *reaches = device;
    return CUDA_SUCCESS;
  };
  const auto is_a_node = [](const OldDriver& driver, const std::vector<int>& devices) {
    cuda::SharingProbe probe(driver);
    return comm::can_form_a_node(devices, probe);
  };
  EXPECT_TRUE(is_a_node(with_atomics, {0, 1, 0}));
  EXPECT_FALSE(is_a_node(without_atomics, {0, 1}));
  EXPECT_FALSE(is_a_node(without_access, {1, 0}));
  EXPECT_TRUE(is_a_node(without_access, {0, 0}));
}

TEST(Ucx, OurDeclarationsMatchItsHeader) {
#if __has_include(<ucp/api/ucp.h>)
  using namespace comm::ucx;
#define TURNOUT_SAME_PLACE(Ours, ours, Theirs, theirs) \
  EXPECT_EQ(offsetof(Ours, ours), offsetof(Theirs, theirs))
  TURNOUT_SAME_PLACE(ContextParams, features, ucp_params_t, features);
  TURNOUT_SAME_PLACE(WorkerParams, thread_mode, ucp_worker_params_t, thread_mode);
  TURNOUT_SAME_PLACE(EndpointParams, error_mode, ucp_ep_params_t, err_mode);
  TURNOUT_SAME_PLACE(EndpointParams, argument, ucp_ep_params_t, err_handler.arg);
  TURNOUT_SAME_PLACE(RequestParams, callback, ucp_request_param_t, cb);
  TURNOUT_SAME_PLACE(RequestParams, user_data, ucp_request_param_t, user_data);
  TURNOUT_SAME_PLACE(RequestParams, memory_type, ucp_request_param_t, memory_type);
  TURNOUT_SAME_PLACE(HandlerParams, argument, ucp_am_handler_param_t, arg);
  EXPECT_EQ(sizeof(Status), sizeof(ucs_status_t));
  const std::vector<std::pair<i64, i64>> constants = {
      {kInProgress, UCS_INPROGRESS},
      {kLastError, UCS_ERR_LAST},
      {ContextParams().features, UCP_FEATURE_WAKEUP | UCP_FEATURE_AM},
      {WorkerParams::kSerialized, UCS_THREAD_MODE_SERIALIZED},
      {EndpointParams().mask, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                  UCP_EP_PARAM_FIELD_ERR_HANDLER},
      {EndpointParams::kReportsPeerErrors, UCP_ERR_HANDLING_MODE_PEER},
      {RequestParams::kHasCallback, UCP_OP_ATTR_FIELD_CALLBACK},
      {RequestParams::kHasUserData, UCP_OP_ATTR_FIELD_USER_DATA},
      {RequestParams::kHasFlags, UCP_OP_ATTR_FIELD_FLAGS},
      {RequestParams::kHasMemoryType, UCP_OP_ATTR_FIELD_MEMORY_TYPE},
      {RequestParams::kForceClose, UCP_EP_CLOSE_FLAG_FORCE},
      {RequestParams().memory_type, UCS_MEMORY_TYPE_HOST},
      {Arrival::kKeepable, UCP_AM_RECV_ATTR_FLAG_DATA},
      {Arrival::kRendezvous, UCP_AM_RECV_ATTR_FLAG_RNDV},
      {HandlerParams::kWholeMessages, UCP_AM_FLAG_WHOLE_MSG}};
  for (const auto& [ours, theirs] : constants) EXPECT_EQ(ours, theirs);
#else
  GTEST_SKIP() << "UCX's headers are not installed";
#endif
}

}  // namespace
}  // namespace turnout::test
