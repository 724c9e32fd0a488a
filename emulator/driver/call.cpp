#include "call.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "../simt/random.h"

namespace driver {
namespace {

std::mutex driver_mutex;
bool initialised = false;

uint64_t read_setting(const char* name, uint64_t fallback, uint64_t least, uint64_t most) {
  const char* text = std::getenv(name);
  if (!text || !*text) return fallback;
  char* end;
  errno = 0;
  const uint64_t value = std::strtoull(text, &end, 10);
  if (errno || *end || *text == '-' || value < least || value > most) {
    fail(std::string(name) + " must be a number from " + std::to_string(least) + " to " +
         std::to_string(most) + ", not " + text);
  }
  return value;
}

std::string without_version(std::string_view function) {
  return std::string(function.substr(0, function.find("_v")));
}

}  // namespace

const Settings& settings() {
  static const Settings settings = {
      static_cast<int>(read_setting("LOGITGUARD_EMULATOR_DEVICES", 2, 0, 16)),
      static_cast<int>(read_setting("LOGITGUARD_EMULATOR_SMS", 2, 1, 1024)),
      read_setting("LOGITGUARD_EMULATOR_SEED", 0, 0, UINT64_MAX),
  };
  return settings;
}

HostThread& host_thread() {
  thread_local HostThread* thread = new HostThread;
  return *thread;
}

uint64_t seed_for(uint64_t serial) {
  return simt::Random(simt::Random(settings().seed).next() ^ serial).next();
}

CUcontext current_context() {
  const auto& stack = host_thread().context_stack;
  return stack.empty() ? nullptr : stack.back();
}

std::mutex& driver_lock() { return driver_mutex; }

Call::Call(const char* function) : lock_(driver_mutex), function_(function) {}

CUresult Call::needs_nothing() {
  auto& failing = host_thread().failing_functions;
  if (failing.empty()) return CUDA_SUCCESS;
  const std::string function = without_version(function_);
  const auto found = std::find(failing.begin(), failing.end(), function);
  if (found == failing.end()) return CUDA_SUCCESS;
  failing.erase(found);
  return function.find("Alloc") != std::string::npos ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

CUresult Call::needs_init() {
  TRY(needs_nothing());
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult Call::needs_context() {
  TRY(needs_init());
  if (!current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  return current_context()->references ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

void mark_initialised() { initialised = true; }

void fail(const std::string& what) {
  std::fprintf(stderr, "logitguard emulator: %s\n", what.c_str());
  std::abort();
}

}  // namespace driver

using namespace driver;

uint64_t logitguard_emulator_count(const char* name) {
  static constexpr std::pair<std::string_view, uint64_t Counts::*> kCounts[] = {
      {"launches", &Counts::launches},
      {"graph_launches", &Counts::graph_launches},
      {"syncs", &Counts::syncs},
      {"context_syncs", &Counts::context_syncs},
      {"allocations", &Counts::allocations},
      {"mapped_bytes", &Counts::mapped_bytes},
      {"lazy_loads", &Counts::lazy_loads},
      {"uploads", &Counts::uploads},
      {"upload_bytes", &Counts::upload_bytes},
      {"readbacks", &Counts::readbacks},
      {"readback_bytes", &Counts::readback_bytes},
      {"bytes_loaded", &Counts::bytes_loaded},
      {"live_device_bytes", &Counts::live_device_bytes},
      {"live_pinned_bytes", &Counts::live_pinned_bytes},
  };
  Call call;
  for (const auto& [known, count] : kCounts) {
    if (known == name) return host_thread().counts.*count;
  }
  // Zero would let a misspelt "no syncs" assertion pass.
  fail(std::string("there is no count named ") + name);
}

void logitguard_emulator_fail_next(const char* function) {
  std::string name = without_version(function);
  if (name == "cuLaunchKernel" || name == "cuLaunchKernelEx") name = "cudaLaunchKernelEx";
  host_thread().failing_functions.push_back(name);
}
