// What every driver call shares: the lock, the settings, and the calling thread's state.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "api.h"

// Returns from the calling function if `call` fails.
#define TRY(call)                                                              \
  do {                                                                         \
    if (const CUresult result = (call); result != CUDA_SUCCESS) return result; \
  } while (false)

namespace driver {

struct Stream;

// The limits of an RTX 3090, the smallest device that the kernels must fit.
constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr size_t kMaxSharedBytes = 99 << 10;
// Less than its memory, since every byte is poisoned and so takes real memory.
constexpr size_t kDeviceBytes = size_t{8} << 30;

struct Settings {
  int devices;
  int multiprocessors;
  uint64_t seed;
};

const Settings& settings();

struct Counts {
  uint64_t launches = 0;
  uint64_t graph_launches = 0;
  uint64_t syncs = 0;
  uint64_t context_syncs = 0;
  uint64_t allocations = 0;
  uint64_t mapped_bytes = 0;
  uint64_t lazy_loads = 0;
  uint64_t uploads = 0;
  uint64_t upload_bytes = 0;
  uint64_t readbacks = 0;
  uint64_t readback_bytes = 0;
  uint64_t bytes_loaded = 0;
  uint64_t live_device_bytes = 0;
  uint64_t live_pinned_bytes = 0;
};

// Never freed, since queued work outlives the thread that queued it.
struct HostThread {
  Counts counts;
  std::vector<CUcontext> context_stack;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::map<CUcontext, std::shared_ptr<Stream>> default_streams;
  std::vector<std::string> failing_functions;
};

HostThread& host_thread();

// The seed of the calling thread's `serial`th launch or allocation. It does not depend on other
// threads, so a test that fails among many fails alone too.
uint64_t seed_for(uint64_t serial);

// Held for the length of an entry point: `Call call; TRY(call.needs_context());`
class Call {
 public:
  explicit Call(const char* function = __builtin_FUNCTION());

  // Each of these checks what the one before it does, and more.
  CUresult needs_nothing();
  CUresult needs_init();
  CUresult needs_context();

 private:
  std::lock_guard<std::mutex> lock_;
  const char* function_;
};

// The lock that a Call holds. Work that waits for another thread must let go of it meanwhile.
std::mutex& driver_lock();

void mark_initialised();

// Reports a bug that a real driver would let corrupt memory, and aborts.
[[noreturn]] void fail(const std::string& what);

}  // namespace driver

// A device's primary context.
struct CUctx_st {
  CUdevice device = 0;
  unsigned references = 0;
  size_t allocated_bytes = 0;
  // Freed to the default pool, and still mapped.
  size_t pooled_bytes = 0;
  std::shared_ptr<driver::Stream> legacy_stream;
  // Every live stream, the default ones too.
  std::vector<std::shared_ptr<driver::Stream>> streams;
  // The kernels whose limit on shared memory has been set.
  std::map<const void*, size_t> shared_limits;
  std::set<const void*> loaded_kernels;
};

namespace driver {

// Null if the calling thread has none.
CUcontext current_context();

}  // namespace driver
