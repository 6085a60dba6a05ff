// Lets clang-tidy read the kernels as C++ for nvptx64, by declaring what NVRTC has built in.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define __CUDA_ARCH__ 900
#define __device__
#define __shared__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

// clang-format off
template <class T> struct Two { T x, y; };
template <class T> struct Four { T x, y, z, w; };
using float2 = Two<float>;
using uint2 = Two<unsigned>;
using ushort2 = Two<unsigned short>;
using float4 = Four<float>;
using int4 = Four<int>;
using uint4 = Four<unsigned>;
extern const uint4 threadIdx, blockIdx, blockDim, gridDim;

template <class A, class B> auto min(A a, B b) -> decltype(a + b);
template <class A, class B> auto max(A a, B b) -> decltype(a + b);
template <class T> T atomicAdd(T* place, T value);
template <class T> T atomicExch(T* place, T value);
template <class T> T atomicOr(T* place, T bits);
template <class T> T __ldcg(const T* place);
template <class T> T __ldcs(const T* place);
template <class T> T __ldg(const T* place);
template <class T> T __shfl_sync(unsigned mask, T value, int lane);
template <class T> T __shfl_up_sync(unsigned mask, T value, int distance);
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance);
template <class T> T __reduce_add_sync(unsigned mask, T value);
template <class T> T __reduce_max_sync(unsigned mask, T value);
template <class T> T __reduce_min_sync(unsigned mask, T value);
// clang-format on
unsigned __ballot_sync(unsigned mask, bool vote);
int __popc(unsigned bits);
unsigned __byte_perm(unsigned a, unsigned b, unsigned selector);
unsigned __float_as_uint(float value);
float __uint_as_float(unsigned bits);
unsigned long __cvta_generic_to_shared(const void* pointer);
void* __cvta_shared_to_generic(unsigned long address);
float expf(float value);
float __fdividef(float a, float b);
unsigned __isGlobal(const void* pointer);
float __fdiv_rn(float a, float b);
float fabsf(float value);
unsigned __vmaxu2(unsigned a, unsigned b);
float fmaf(float a, float b, float c);
void __syncwarp();
void __threadfence();
// NOLINTEND(bugprone-reserved-identifier)

#include "backend/cuda/kernels/copy/strided_copy.cuh"
#include "backend/cuda/kernels/fused/layer.cuh"
#include "backend/cuda/kernels/fused/logits.cuh"
#include "backend/cuda/kernels/gather/sort.cuh"
#include "backend/cuda/kernels/gather/strided_product.cuh"
#include "backend/cuda/kernels/gemm/gemm.cuh"
#include "backend/cuda/kernels/gemv/gemv.cuh"
#include "backend/cuda/kernels/moe/combine.cuh"
#include "backend/cuda/kernels/moe/given_ids.cuh"
#include "backend/cuda/kernels/moe/permute.cuh"
#include "backend/cuda/kernels/moe/received.cuh"
#include "backend/cuda/kernels/moe/routing.cuh"
#include "backend/cuda/kernels/packing/packing.cuh"
#include "backend/cuda/kernels/post_op/post_op.cuh"
#include "backend/cuda/kernels/quantize/predecode.cuh"
#include "backend/cuda/kernels/quantize/quantize.cuh"
