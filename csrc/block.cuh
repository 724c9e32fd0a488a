// What the threads of one block do together.
//
// A function that takes Partials, and sort_descending, must be reached by all threads of the block. Each ends
// in a barrier after its last use of shared memory, so calls can follow each other freely.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>
#include <string.h>

#define DEVICE __device__ __forceinline__
// For code that is rare or has several callers. A step follows a forward pass, which has driven our
// code out of the caches, so the usual path should be short and in one piece.
#define OUT_OF_LINE static __device__ __noinline__

namespace logitguard {

constexpr uint32_t kWarp = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;
constexpr uint32_t kMaxWarps = 16;

__host__ DEVICE uint32_t at_most(uint32_t limit, uint32_t count) { return limit < count ? limit : count; }
__host__ DEVICE uint32_t divide_up(uint32_t count, uint32_t size) { return (count + size - 1) / size; }

// The block's dynamic shared memory. It starts out undefined.
template <class T>
DEVICE T& shared_memory() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
#else
  return *static_cast<T*>(simt::dynamic_shared());
#endif
}

// Tells the compiler that an address which was stored somewhere is in device memory, so that its loads
// need not ask which memory is meant.
template <class T>
DEVICE T* in_device_memory(T* address) {
#ifdef __CUDACC__
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// Queues `kernel` with room for a `Shared`.
template <class Shared, class Args>
cudaError_t launch(void (*kernel)(Args), uint32_t blocks, uint32_t threads, void* stream, const Args& args) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = sizeof(Shared);
  config.stream = static_cast<cudaStream_t>(stream);
  return cudaLaunchKernelEx(&config, kernel, args);
}

// Loads `kernel` now, as its first launch would otherwise wait for that, and lets it use a `Shared`.
// Lowers `blocks` to as many of its blocks as the device holds at once.
template <class Shared, class Args>
cudaError_t load_kernel(void (*kernel)(Args), uint32_t threads, uint32_t multiprocessors, uint32_t* blocks) {
  static_assert(sizeof(Shared) <= 99 * 1024, "the shared memory of an RTX 3090");
  cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  int resident = 0;
  if (error == cudaSuccess) {
    error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, sizeof(Shared));
  }
  *blocks = at_most(*blocks, multiprocessors * (resident > 0 ? resident : 1));
  return error;
}

// threadIdx.x, read anew each time. Otherwise the compiler keeps all that follows from it in registers for a
// whole kernel, and spills them around calls.
DEVICE uint32_t fresh_thread_index() {
  uint32_t index = threadIdx.x;
#ifdef __CUDACC__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}

DEVICE uint32_t lane_index() { return fresh_thread_index() % kWarp; }
DEVICE uint32_t warp_index() { return fresh_thread_index() / kWarp; }

// Calls `visit` with the index of each bit that is set.
template <class Visit>
DEVICE void for_bits(uint32_t bits, Visit visit) {
#pragma unroll 1
  while (bits != 0) {
    const uint32_t highest = 31 - __clz(bits);
    bits ^= 1u << highest;
    visit(highest);
  }
}

// One thread's next words of an array that a block reads. They are loaded together, so that the thread
// waits for memory once.
template <uint32_t kThreads>
struct Batch {
  static constexpr uint32_t kDepth = 8, kSize = kDepth * kThreads;
  uint32_t at[kDepth];

  // Word `i` is element `first + i * kThreads`, or `missing` if that is `count` or more. Elements lie
  // `stride` words apart.
  DEVICE Batch(const uint32_t* words, uint32_t first, uint32_t count, uint32_t missing, uint32_t stride = 1) {
    const uint32_t* own = in_device_memory(words) + size_t(first) * stride;
#pragma unroll
    for (uint32_t i = 0; i < kDepth; i++)
      at[i] = i * kThreads < count - first ? own[size_t(i * kThreads) * stride] : missing;
  }

  // A bit for each word that passes `test`.
  template <class Test>
  DEVICE uint32_t where(Test test) const {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < kDepth; i++) {
      if (test(at[i])) bits |= 1u << i;
    }
    return bits;
  }
};

// `values[index]`, by selects, because registers cannot be indexed.
template <class T, uint32_t kCount>
DEVICE T pick(const T (&values)[kCount], uint32_t index) {
  T value = values[0];
#pragma unroll
  for (uint32_t i = 1; i < kCount; i++) value = index == i ? values[i] : value;
  return value;
}

// One partial result for each warp.
struct Partials {
  uint64_t of_warp[kMaxWarps];
};

// Hands each lane the partial of the warp with its number, or 0 if there is no such warp.
DEVICE uint64_t exchange(Partials& partials, uint64_t from_last_lane) {
  if (lane_index() == kWarp - 1) partials.of_warp[warp_index()] = from_last_lane;
  __syncthreads();
  const uint64_t partial = lane_index() < blockDim.x / kWarp ? partials.of_warp[lane_index()] : 0;
  __syncthreads();
  return partial;
}

DEVICE uint32_t block_count(Partials& partials, uint32_t value) {
  return __reduce_add_sync(kAllLanes, uint32_t(exchange(partials, __reduce_add_sync(kAllLanes, value))));
}

DEVICE uint32_t block_max(Partials& partials, uint32_t value) {
  return __reduce_max_sync(kAllLanes, uint32_t(exchange(partials, __reduce_max_sync(kAllLanes, value))));
}

// Hands all threads the `value` of the one that `has` it. If none does, each keeps its own.
template <class T>
DEVICE T from_one(Partials& partials, bool has, T value) {
  static_assert(sizeof(T) <= sizeof(Partials), "it passes through the partials");
  if (has) memcpy(&partials, &value, sizeof(T));
  if (__syncthreads_or(has)) memcpy(&value, &partials, sizeof(T));
  __syncthreads();
  return value;
}

// Sums over a whole warp, in three 32-bit reductions whose carries cannot overflow.
DEVICE uint64_t warp_sum(uint64_t value) {
  constexpr uint32_t kPart = (1u << 24) - 1;
  const uint64_t low = __reduce_add_sync(kAllLanes, uint32_t(value) & kPart);
  const uint64_t middle = __reduce_add_sync(kAllLanes, uint32_t(value >> 24) & kPart);
  const uint64_t high = __reduce_add_sync(kAllLanes, uint32_t(value >> 48));
  return low + (middle << 24) + (high << 48);
}

DEVICE uint64_t block_sum(Partials& partials, uint64_t value) {
  return warp_sum(exchange(partials, warp_sum(value)));
}

DEVICE uint64_t warp_max(uint64_t value) {
  const uint32_t high = __reduce_max_sync(kAllLanes, uint32_t(value >> 32));
  return uint64_t(high) << 32 | __reduce_max_sync(kAllLanes, value >> 32 == high ? uint32_t(value) : 0);
}

DEVICE uint64_t block_max_wide(Partials& partials, uint64_t value) {
  return warp_max(exchange(partials, warp_max(value)));
}

// The sum of the values of all earlier threads, and of all threads.
struct Prefix {
  uint64_t before, total;
};

DEVICE Prefix block_prefix(Partials& partials, uint64_t value) {
  unsigned long long through = value;
#pragma unroll
  for (uint32_t step = 1; step < kWarp; step *= 2) {
    const unsigned long long earlier = __shfl_up_sync(kAllLanes, through, step);
    if (lane_index() >= step) through += earlier;
  }
  const uint64_t of_warp = exchange(partials, through);
  return {warp_sum(lane_index() < warp_index() ? of_warp : 0) + through - value, warp_sum(of_warp)};
}

// Counts this block in at `arrivals`, which began at zero, and says whether it is the last of
// `expected`. If so, it sees all that the others wrote before they came here, and none of them is
// still reading. No block ever waits for another.
//
// This is the only place that orders blocks of one launch. The barrier and the first fence put every
// thread's accesses before the count. The second fence and the vote put every thread's later
// accesses after it. What the others wrote must not be read with __ldg, which fences do not cover.
DEVICE bool arrives_last(uint32_t* arrivals, uint32_t expected) {
  __syncthreads();
  if (expected == 1) return true;
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(arrivals, 1u) == expected - 1;
    if (is_last) __threadfence();
  }
  return __syncthreads_or(is_last);
}

// Sorts `count` non-zero keys, greatest first, with a bitonic network. `keys` has room for the next
// power of two.
DEVICE void sort_descending(uint64_t* keys, uint32_t count) {
  const uint32_t size = count > 1 ? 1u << (32 - __clz(count - 1)) : count;
  for (uint32_t i = count + threadIdx.x; i < size; i += blockDim.x) keys[i] = 0;
  __syncthreads();
  for (uint32_t run = 2; run <= size; run *= 2) {
    for (uint32_t gap = run / 2; gap > 0; gap /= 2) {
      for (uint32_t pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        const uint32_t left = 2 * pair - (pair & (gap - 1));
        const uint64_t a = keys[left], b = keys[left + gap];
        if ((a < b) == ((left & run) == 0)) {
          keys[left] = b;
          keys[left + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

}  // namespace logitguard
