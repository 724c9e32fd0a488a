// Device and pinned allocations, and the copies between them.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "../simt/random.h"
#include "queue.h"
#include "sabotage.h"

using namespace driver;

namespace {

constexpr size_t kAlignment = 256;

enum class Space { kDevice, kPinned };

// One heap block of the exact size, so that ASan guards both ends. Poisoned at birth and at death.
struct Allocation {
  Allocation(char* data, size_t bytes, Space space, CUcontext context, unsigned char poison)
      : data(data), bytes(bytes), space(space), context(context), poison(poison) {
    spoil();
    if (space == Space::kDevice) context->allocated_bytes += bytes;
  }
  Allocation(const Allocation&) = delete;
  ~Allocation() {
    spoil();
    // Without this the compiler drops stores that precede a free.
    asm volatile("" : : "r"(data) : "memory");
    std::free(data);
    if (space == Space::kDevice) context->allocated_bytes -= bytes;
  }

  void spoil() { std::memset(data, poison, bytes); }

  char* data;
  size_t bytes;
  Space space;
  CUcontext context;
  unsigned char poison;
  bool made_in_capture = false;
};

// What the host has not freed yet, by address.
std::map<uintptr_t, std::shared_ptr<Allocation>>& allocations() {
  static auto& allocations = *new std::map<uintptr_t, std::shared_ptr<Allocation>>;
  return allocations;
}

uint64_t& live_bytes(Space space) {
  Counts& counts = host_thread().counts;
  return space == Space::kDevice ? counts.live_device_bytes : counts.live_pinned_bytes;
}

CUresult allocate(size_t bytes, Space space, CUcontext context, uintptr_t* address) {
  const size_t used = space == Space::kDevice ? context->allocated_bytes : 0;
  void* data;
  if (bytes > kDeviceBytes - used || posix_memalign(&data, kAlignment, bytes) != 0) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  Counts& counts = host_thread().counts;
  const unsigned char poison = simt::Random(seed_for(++counts.allocations)).poison();
  live_bytes(space) += bytes;
  *address = reinterpret_cast<uintptr_t>(data);
  allocations()[*address] =
      std::make_shared<Allocation>(static_cast<char*>(data), bytes, space, context, poison);
  return CUDA_SUCCESS;
}

CUresult find_allocation(uintptr_t start, Space space, std::shared_ptr<Allocation>* allocation) {
  const auto found = allocations().find(start);
  if (found == allocations().end() || found->second->space != space) return CUDA_ERROR_INVALID_VALUE;
  *allocation = found->second;
  return CUDA_SUCCESS;
}

// The memory itself goes with the last reference.
void forget(const Allocation& allocation) {
  live_bytes(allocation.space) -= allocation.bytes;
  allocations().erase(reinterpret_cast<uintptr_t>(allocation.data));
}

// CUDA's frees outside a stream wait for the whole device.
CUresult wait_and_free(uintptr_t address, Space space) {
  if (!address) return CUDA_SUCCESS;
  TRY(forbid_during_capture());
  std::shared_ptr<Allocation> allocation;
  TRY(find_allocation(address, space, &allocation));
  wait_for_all(allocation->context);
  forget(*allocation);
  return CUDA_SUCCESS;
}

// One end of a copy.
struct Range {
  char* checked() const {
    if (!pageable && owner.expired()) fail("a copy ran after its memory was freed");
    return data;
  }

  char* data;
  bool pageable;
  std::weak_ptr<Allocation> owner;
};

// Null for an address outside every allocation.
std::shared_ptr<Allocation> allocation_around(uintptr_t address) {
  auto next = allocations().upper_bound(address);
  if (next == allocations().begin()) return nullptr;
  const auto& [start, allocation] = *--next;
  return address - start < allocation->bytes ? allocation : nullptr;
}

// A host address outside every allocation is pageable memory, whose bounds are unknown.
CUresult find_range(uintptr_t address, size_t bytes, Space space, Range* range) {
  *range = {reinterpret_cast<char*>(address), true, {}};
  if (const auto allocation = allocation_around(address)) {
    const size_t offset = range->data - allocation->data;
    if (allocation->space != space || bytes > allocation->bytes - offset) return CUDA_ERROR_INVALID_VALUE;
    *range = {range->data, false, allocation};
    return CUDA_SUCCESS;
  }
  return space == Space::kPinned && address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Work copy(Work::Kind kind, Range to, Range from, size_t bytes) {
  return {kind, bytes, [=](Counts&, uint64_t) { std::memcpy(to.checked(), from.checked(), bytes); }};
}

}  // namespace

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  Call call;
  TRY(call.needs_context());
  *free = kDeviceBytes - current_context()->allocated_bytes;
  *total = kDeviceBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  Call call;
  TRY(call.needs_context());
  TRY(forbid_during_capture());
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  return allocate(bytes, Space::kDevice, current_context(), address);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  Call call;
  TRY(call.needs_context());
  return wait_and_free(address, Space::kDevice);
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  Call call;
  TRY(call.needs_context());
  TRY(forbid_during_capture());
  uintptr_t start = 0;
  if (bytes != 0) TRY(allocate(bytes, Space::kPinned, current_context(), &start));
  *address = reinterpret_cast<void*>(start);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  Call call;
  TRY(call.needs_context());
  return wait_and_free(reinterpret_cast<uintptr_t>(address), Space::kPinned);
}

// An address that CUDA does not know is no error, and gets zeros.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  Call call;
  TRY(call.needs_init());
  const auto found = allocation_around(address);
  for (unsigned i = 0; i < count; ++i) {
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *static_cast<unsigned*>(answers[i]) =
            found ? (found->space == Space::kDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST) : 0;
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *static_cast<void**>(answers[i]) = found ? found->data : nullptr;
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *static_cast<size_t*>(answers[i]) = found ? found->bytes : 0;
        break;
      default:
        return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream handle) {
  Call call;
  TRY(call.needs_context());
  Stream* stream;
  TRY(find_stream(handle, &stream));
  *address = 0;
  if (!stream->capture) TRY(forbid_during_capture());
  if (bytes == 0) return CUDA_SUCCESS;
  TRY(allocate(bytes, Space::kDevice, stream->context, address));
  const std::shared_ptr<Allocation> allocation = allocations()[*address];
  Work node = {Work::Kind::kMarker, 0, nullptr};
  if (stream->capture) {
    // The graph keeps the address, and each replay finds new rubbish there.
    allocation->made_in_capture = true;
    node.run = [allocation](Counts&, uint64_t) { allocation->spoil(); };
  } else {
    const size_t reused = std::min(bytes, stream->context->pooled_bytes);
    stream->context->pooled_bytes -= reused;
    host_thread().counts.mapped_bytes += bytes - reused;
  }
  const CUresult result = submit(*stream, std::move(node));
  if (result != CUDA_SUCCESS) forget(*allocation);
  return result;
}

// cudarc frees a dropped slice on its stream without making the context current.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  Call call;
  TRY(call.needs_init());
  Stream* stream;
  TRY(find_stream(handle, &stream));
  if (!address) return CUDA_SUCCESS;
  std::shared_ptr<Allocation> allocation;
  TRY(find_allocation(address, Space::kDevice, &allocation));
  if (!stream->capture) {
    TRY(forbid_during_capture());
  } else if (!allocation->made_in_capture) {
    // A graph can free only what a graph has allocated.
    return stream->capture->invalidate(CUDA_ERROR_INVALID_VALUE);
  }
  // The marker's reference keeps the memory until the stream reaches it.
  TRY(submit(*stream, {Work::Kind::kMarker, 0, [allocation](Counts&, uint64_t) {}}));
  if (!allocation->made_in_capture) allocation->context->pooled_bytes += allocation->bytes;
  forget(*allocation);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream handle) {
  Call call;
  TRY(call.needs_context());
  Stream* stream;
  TRY(find_stream(handle, &stream));
  if (bytes == 0) return CUDA_SUCCESS;
  Range device, host;
  TRY(find_range(to, bytes, Space::kDevice, &device));
  TRY(find_range(reinterpret_cast<uintptr_t>(from), bytes, Space::kPinned, &host));
  if (!host.pageable || stream->capture)
    return submit(*stream, copy(Work::Kind::kUpload, device, host, bytes));

  // CUDA stages pageable memory before it returns, so the caller may reuse it at once. It may wait for
  // the stream to do so, or not. So this counts as a wait, and yet runs nothing that could hide a bug.
  ++host_thread().counts.syncs;
  auto upload = [device, staged = std::vector<char>(host.data, host.data + bytes)](Counts&, uint64_t) {
    std::memcpy(device.checked(), staged.data(), staged.size());
  };
  return submit(*stream, {Work::Kind::kUpload, bytes, std::move(upload)});
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream handle) {
  Call call;
  TRY(call.needs_context());
  Stream* stream;
  TRY(find_stream(handle, &stream));
  if (bytes == 0) return CUDA_SUCCESS;
  Range host, device;
  TRY(find_range(reinterpret_cast<uintptr_t>(to), bytes, Space::kPinned, &host));
  TRY(find_range(from, bytes, Space::kDevice, &device));
  TRY(submit(*stream, corrupted(copy(Work::Kind::kReadback, host, device, bytes), to)));
  // A copy to pageable memory returns only when it is done.
  if (host.pageable && !stream->capture) wait_until(stream->end());
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  Call call;
  TRY(call.needs_context());
  Stream* stream;
  TRY(find_stream(handle, &stream));
  if (bytes == 0) return CUDA_SUCCESS;
  Range target, source;
  TRY(find_range(to, bytes, Space::kDevice, &target));
  TRY(find_range(from, bytes, Space::kDevice, &source));
  if (to < from + bytes && from < to + bytes) fail("the two ends of a copy overlap");
  return submit(*stream, copy(Work::Kind::kOnDevice, target, source, bytes));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream handle) {
  Call call;
  TRY(call.needs_context());
  Stream* stream;
  TRY(find_stream(handle, &stream));
  if (bytes == 0) return CUDA_SUCCESS;
  Range target;
  TRY(find_range(to, bytes, Space::kDevice, &target));
  const auto fill = [=](Counts&, uint64_t) { std::memset(target.checked(), value, bytes); };
  return submit(*stream, {Work::Kind::kOnDevice, bytes, fill});
}
