// The scheduler. Blocks run one after another in random order. Each thread is a fiber, which runs
// until it meets a barrier, a warp collective or an atomic.
#include "launch.h"

#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "call_path.h"
#include "fiber.h"
#include "random.h"
#include "ready_queue.h"
#include "simt/runtime.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace simt {

uint64_t bytes_loaded;

namespace {

// TSan takes all that one fiber does as ordered, so blocks that shared fibers could never race.
// Blocks therefore take turns in several seats, each with its own fibers and shared memory. TSan
// slows with every fiber and dies near 8,000, so there are only a few.
#ifdef SIMT_TSAN
constexpr unsigned kSeats = 4;
#else
constexpr unsigned kSeats = 1;
#endif

// Orderings come in pairs that are used in turn: otherwise a thread that is slow to leave one
// meeting would acquire what a fast one released on arriving at the next.
struct Meeting {
  Ordering& current() { return orderings[completed % 2]; }
  Ordering& previous() { return orderings[(completed + 1) % 2]; }
  Ordering orderings[2];
  unsigned completed = 0;
};

struct Seat {
  Fiber fibers[kMaxThreads];
  void* shared = nullptr;
  Meeting handover;
  Meeting barrier;
  // Indexed by the first thread in the mask.
  Meeting syncwarp[kMaxThreads];
};

enum class State { kReady, kInCollective, kAtBarrier, kExited };

struct Thread {
  State state;
  Collective kind;
  unsigned mask;
  unsigned source_lane;
  uint64_t value;
  uint64_t result;
  Site site;
};

// What a thread has done that can pair with a fence or an atomic to come.
struct Fences {
  bool fenced;
  void* last_atomic;
};

struct Barrier {
  unsigned arrived;
  unsigned votes;
  Site site;
  CallPath path;
};

const Launch* launch;
Random random;
Fiber host;
Ordering launch_begins, launch_ends;
Seat seats[kSeats];

// The running block.
Seat* seat;
Thread threads[kMaxThreads];
Fences fences[kMaxThreads];
ReadyQueue ready;
unsigned exited;
unsigned lanes_in_collective[kMaxThreads / kWarpSize];
Barrier open_barrier;
unsigned last_barrier_votes;

bool same_line(Site a, Site b) {
  return a.line == b.line && (a.file == b.file || std::strcmp(a.file, b.file) == 0);
}

unsigned lowest_lane(unsigned mask) { return __builtin_ctz(mask); }

void wake(unsigned thread) {
  threads[thread].state = State::kReady;
  ready.push(thread);
}

[[noreturn]] void fail_deadlock() {
  for (const State state : {State::kInCollective, State::kAtBarrier}) {
    for (unsigned thread = 0; thread < launch->threads; ++thread) {
      if (threads[thread].state != state) continue;
      threadIdx.x = thread;
      fail(state == State::kAtBarrier ? "divergent barrier: some threads exited without reaching it"
                                      : "bad warp mask: its lanes do not all make this call with this mask",
           threads[thread].site);
    }
  }
  std::abort();
}

// Suspends `running`, and returns when it is chosen again.
void schedule(Fiber& running) {
  if (ready.empty()) {
    if (exited != launch->threads) fail_deadlock();
    return running.switch_to(host);
  }
  threadIdx.x = ready.pop(random);
  running.switch_to(seat->fibers[threadIdx.x]);
}

void suspend() { schedule(seat->fibers[threadIdx.x]); }

// A fiber serves one thread of every block in its seat, so a launch sets up no stacks.
void serve_threads() {
  Fiber::entered();
  for (;;) {
    launch_begins.acquire();
    seat->handover.previous().acquire();
    launch->body();
    seat->handover.current().release();
    launch_ends.release();
    threads[threadIdx.x].state = State::kExited;
    ++exited;
    suspend();
  }
}

void prepare(Seat& unused) {
  for (unsigned thread = 0; thread < launch->threads; ++thread) {
    if (!unused.fibers[thread].created()) unused.fibers[thread].create(serve_threads);
  }
  // An allocation of the exact size, so that ASan guards both ends.
  if (posix_memalign(&unused.shared, 16, launch->shared_bytes) != 0) std::abort();
}

void run_block(unsigned block) {
  blockIdx.x = block;
  exited = 0;
  std::fill_n(fences, launch->threads, Fences{});
  std::memset(seat->shared, random.poison(), launch->shared_bytes);
  ready.reset(random.below(2));
  for (unsigned thread = 0; thread < launch->threads; ++thread) wake(thread);
  schedule(host);
  ++seat->handover.completed;
}

// Out of line, to keep the frames of waiting threads small.
__attribute__((noinline)) void check_same_barrier(Site site, const void* frame) {
  const CallPath path = CallPath::from(frame);
  if (same_line(site, open_barrier.site) && path.matches(open_barrier.path)) return;
  std::fprintf(stderr, "Other threads wait at %s:%d\n%sThis thread is at %s:%d\n%s", open_barrier.site.file,
               open_barrier.site.line, open_barrier.path.describe().c_str(), site.file, site.line,
               path.describe().c_str());
  fail("divergent barrier: other threads wait at a different one", site);
}

// Gives each lane of `mask` its result and wakes it, unless some wait in another collective.
bool complete_collective(unsigned first_thread, const Thread& last) {
  Thread* warp = &threads[first_thread];
  uint64_t combined = 0;
  for (unsigned rest = last.mask; rest; rest &= rest - 1) {
    const unsigned lane = lowest_lane(rest);
    const Thread& peer = warp[lane];
    if (peer.kind != last.kind || peer.mask != last.mask || !same_line(peer.site, last.site)) return false;
    if (last.kind == Collective::kBallot) combined |= peer.value << lane;
    if (last.kind == Collective::kAdd) combined += peer.value;
    if (last.kind == Collective::kMax) combined = std::max(combined, peer.value);
  }
  for (unsigned rest = last.mask; rest; rest &= rest - 1) {
    Thread& peer = warp[lowest_lane(rest)];
    peer.result = last.kind == Collective::kShuffle ? warp[peer.source_lane].value : combined;
    wake(first_thread + lowest_lane(rest));
  }
  return true;
}

}  // namespace

uint64_t run(const Launch& requested, uint64_t seed) {
  launch = &requested;
  random = Random(seed);
  gridDim = launch->blocks;
  blockDim = launch->threads;
  bytes_loaded = 0;

  std::vector<unsigned> order(launch->blocks);
  std::iota(order.begin(), order.end(), 0);
  for (unsigned i = 1; i < launch->blocks; ++i) std::swap(order[i], order[random.below(i + 1)]);

  const unsigned seats_used = std::min(kSeats, launch->blocks);
  for (unsigned i = 0; i < seats_used; ++i) prepare(seats[i]);
  host.adopt_host_thread();
  // A GPU knows nothing of the host's floating-point mode.
  std::fenv_t host_mode;
  std::fegetenv(&host_mode);
  std::fesetenv(FE_DFL_ENV);
  launch_begins.release();
  for (unsigned i = 0; i < launch->blocks; ++i) {
    seat = &seats[i % kSeats];
    run_block(order[i]);
  }
  launch_ends.acquire();
  std::fesetenv(&host_mode);
  for (unsigned i = 0; i < seats_used; ++i) std::free(seats[i].shared);
  return bytes_loaded;
}

void* dynamic_shared() { return seat->shared; }

bool is_left_out(Site site) {
  static const char* const named = std::getenv("LOGITGUARD_EMULATOR_WITHOUT");
  if (!named) return false;
  const char* colon = std::strchr(named, ':');
  if (!colon) fail("LOGITGUARD_EMULATOR_WITHOUT must be FILE:LINE", site);
  const char* slash = std::strrchr(site.file, '/');
  return site.line == std::atoi(colon + 1) &&
         std::string_view(slash ? slash + 1 : site.file) == std::string_view(named, colon - named);
}

unsigned barrier(bool vote, Site site) {
  Thread& self = threads[threadIdx.x];
  self.state = State::kAtBarrier;
  self.site = site;

  const void* frame = __builtin_frame_address(0);
  if (open_barrier.arrived == 0) {
    open_barrier = {0, 0, site, CallPath::from(frame)};
  } else if (!same_line(site, open_barrier.site) || !open_barrier.path.is_at(frame)) {
    check_same_barrier(site, frame);
  }

  Ordering& ordering = seat->barrier.current();
  ordering.release();
  open_barrier.votes += vote;
  if (++open_barrier.arrived == launch->threads) {
    // No later barrier can complete, and overwrite this, before every thread has read it.
    last_barrier_votes = open_barrier.votes;
    open_barrier.arrived = 0;
    ++seat->barrier.completed;
    for (unsigned thread = 0; thread < launch->threads; ++thread) wake(thread);
  }
  suspend();
  ordering.acquire();
  return last_barrier_votes;
}

uint64_t collective(Collective kind, unsigned mask, uint64_t value, unsigned source_lane, Site site) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned first_thread = threadIdx.x - lane;
  if (!(mask >> lane & 1)) fail("bad warp mask: it leaves out the calling lane", site);
  if (kind == Collective::kShuffle && !(mask >> source_lane & 1)) {
    fail("bad warp mask: it leaves out the lane that the shuffle reads", site);
  }
  Thread& self = threads[threadIdx.x];
  self = {State::kInCollective, kind, mask, source_lane, value, 0, site};

  // Shuffles, votes and reductions promise nothing about memory.
  const bool orders_memory = kind == Collective::kSyncWarp;
  Meeting& meeting = seat->syncwarp[first_thread + lowest_lane(mask)];
  Ordering* ordering = orders_memory ? &meeting.current() : nullptr;
  if (ordering) ordering->release();

  unsigned& waiting = lanes_in_collective[first_thread / kWarpSize];
  waiting |= 1u << lane;
  if ((waiting & mask) == mask && complete_collective(first_thread, self)) {
    waiting &= ~mask;
    if (orders_memory) ++meeting.completed;
  }
  suspend();
  if (ordering) ordering->acquire();
  return self.result;
}

void before_atomic(void* address) {
  Fences& own = fences[threadIdx.x];
  if (std::exchange(own.fenced, false)) ordering_at(address).release();
  own.last_atomic = address;
  // Yielding varies the order in which threads win.
  if (random.below(16) != 0) return;
  wake(threadIdx.x);
  suspend();
}

void fence() {
  Fences& own = fences[threadIdx.x];
  if (own.last_atomic) ordering_at(own.last_atomic).acquire();
  own = {true, nullptr};
}

void fail(const char* what, Site site) {
  std::fprintf(stderr, "logitguard emulator: %s (%s:%d, block %u, thread %u)\n", what, site.file, site.line,
               blockIdx.x, threadIdx.x);
  std::abort();
}

}  // namespace simt
