// Stands in for NVIDIA's header when g++ compiles the kernels: the language's keywords, the
// built-in variables and the part of the runtime API that launches kernels.
#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include "simt/collectives.h"
#include "simt/math.h"
#include "simt/memory.h"
#include "simt/runtime.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
// Forcing it would double the time that g++ takes.
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))

// The runtime and the driver give these errors the same numbers, and the driver has more.
enum cudaError_t : int {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  struct cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

#pragma GCC visibility push(default)
namespace simt {

cudaError_t queue_launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body);
cudaError_t allow_shared_bytes(const void* kernel, int bytes);
cudaError_t resident_blocks(int* blocks);
const char* describe_error(int error);

}  // namespace simt
#pragma GCC visibility pop

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters must fit in 4 KiB");
  // The arguments are converted and copied now, however late or often the kernel runs.
  return [&](Parameters... frozen) {
    return simt::queue_launch(*config, reinterpret_cast<const void*>(kernel), [=] { kernel(frozen...); });
  }(std::forward<Arguments>(arguments)...);
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return simt::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return simt::resident_blocks(blocks);
}

inline const char* cudaGetErrorString(cudaError_t error) { return simt::describe_error(error); }
