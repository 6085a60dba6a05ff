#include "turnout/dlpack.hpp"

#include <array>

#include "base/fail.hpp"

namespace turnout::detail {
namespace {

// DLPack's ABI fixes these numbers. Naming them here spares the library a dependency on its header.
enum TypeCode : std::uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBfloat = 4,
  kBool = 6,
  kE4M3 = 10
};
enum DeviceType : std::uint8_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };

struct KnownType {
  TypeCode code;
  int bits;
  DType dtype;
};

constexpr auto kKnownTypes = std::to_array<KnownType>({
    {kBfloat, 16, DType::BFloat16},
    {kFloat, 16, DType::Float16},
    {kFloat, 32, DType::Float32},
    {kFloat, 64, DType::Float64},
    {kE4M3, 8, DType::Float8E4M3},
    {kInt, 8, DType::Int8},
    {kInt, 16, DType::Int16},
    {kInt, 32, DType::Int32},
    {kInt, 64, DType::Int64},
    {kUInt, 8, DType::UInt8},
    {kUInt, 16, DType::UInt16},
    {kUInt, 32, DType::UInt32},
    {kUInt, 64, DType::UInt64},
    {kBool, 8, DType::Bool},
});

}  // namespace

DType dtype_from_dlpack(int code, int bits, int lanes) {
  for (const KnownType& type : kKnownTypes) {
    if (type.code == code && type.bits == bits && lanes == 1) return type.dtype;
  }
  fail(ErrorCode::InvalidType, "from_dlpack: the type with code ", code, ", ", bits, " bits and ",
       lanes, " lanes is not supported; view packed codes as uint8");
}

Device device_from_dlpack(int type, int index) {
  if (type == kCpu || type == kCudaHost) return Device::cpu();
  if (type == kCuda || type == kCudaManaged) return Device::cuda(index);
  fail(ErrorCode::InvalidArgument, "from_dlpack: device type ", type,
       " is not supported; move the tensor to the CPU or a CUDA device");
}

Dims dims_from_dlpack(const std::int64_t* values, int rank) {
  if (rank < 0 || rank > Dims::kMaxRank) {
    fail(ErrorCode::InvalidArgument, "from_dlpack: the tensor has ", rank,
         " dimensions; it must have from 0 to ", Dims::kMaxRank);
  }
  if (rank > 0 && values == nullptr) {
    fail(ErrorCode::InvalidArgument, "from_dlpack: the tensor has ", rank,
         " dimensions but a null shape");
  }
  return Dims(std::span(values, static_cast<std::size_t>(rank)));
}

}  // namespace turnout::detail
