// A stand-in for the few calls of NCCL that the adapter and its example make. libnccl.so.2 is a link to this
// library.
//
// Each rank is a thread with a device of its own. An all-gather is work on its stream, so it can be captured,
// and it runs when the host waits. Communicators are non-blocking: a call only reaches the stream after its
// state has been polled twice, so work that is queued too early shows.
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <utility>

#include "queue.h"

using namespace driver;

namespace {

enum ncclResult_t : int {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclInProgress = 7
};

struct Group {
  // Each rank's message, for even and for odd exchanges.
  std::vector<std::string> messages[2];
  uint64_t sent = 0;
  std::condition_variable_any changed;
};

struct Communicator {
  std::shared_ptr<Group> group;
  int rank, ranks, device;
  uint64_t exchanges = 0;
  // The call that is in progress.
  std::function<CUresult()> pending = nullptr;
  int polls = 0;
};

void meet(Communicator& self, const void* from, char* to, size_t bytes) {
  Group& group = *self.group;
  auto& messages = group.messages[++self.exchanges % 2];
  messages[self.rank].assign(static_cast<const char*>(from), bytes);
  group.sent++;
  group.changed.notify_all();
  const auto all_sent = [&] { return group.sent >= self.exchanges * self.ranks; };
  if (!group.changed.wait_for(driver_lock(), std::chrono::seconds(60), all_sent))
    fail("a rank did not join an all-gather");
  for (int rank = 0; rank < self.ranks; rank++) {
    if (messages[rank].size() != bytes) fail("the ranks of an all-gather sent unequal counts");
    std::memcpy(to + rank * bytes, messages[rank].data(), bytes);
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* ncclGetErrorString(int result) {
  return result == ncclInvalidArgument ? "invalid argument" : "an error of the stand-in";
}

int ncclCommInitAll(void** communicators, int ranks, const int* devices) {
  if (ranks < 1 || ranks > settings().devices) return ncclInvalidArgument;
  const auto group = std::make_shared<Group>();
  for (auto& messages : group->messages) messages.resize(ranks);
  for (int rank = 0; rank < ranks; rank++)
    communicators[rank] = new Communicator{group, rank, ranks, devices ? devices[rank] : rank};
  return ncclSuccess;
}

int ncclCommDestroy(void* communicator) {
  delete static_cast<Communicator*>(communicator);
  return ncclSuccess;
}

int ncclCommCount(void* communicator, int* count) {
  if (!communicator) return ncclInvalidArgument;
  *count = static_cast<Communicator*>(communicator)->ranks;
  return ncclSuccess;
}

int ncclCommUserRank(void* communicator, int* rank) {
  if (!communicator) return ncclInvalidArgument;
  *rank = static_cast<Communicator*>(communicator)->rank;
  return ncclSuccess;
}

int ncclAllGather(const void* from, void* to, size_t count, int type, void* communicator, CUstream handle) {
  Call call;
  Communicator& self = *static_cast<Communicator*>(communicator);
  Stream* stream;
  if (call.needs_context() || find_stream(handle, &stream)) return ncclUnhandledCudaError;
  // The first two types are those of one byte.
  if (type > 1 || stream->context->device != self.device) return ncclInvalidArgument;
  if (self.pending) return ncclInvalidUsage;
  const auto run = [=, &self](Counts&, uint64_t) { meet(self, from, static_cast<char*>(to), count); };
  self.pending = [=] { return submit(*stream, {Work::Kind::kOnDevice, count, run}); };
  return ncclInProgress;
}

int ncclCommGetAsyncError(void* communicator, int* state) {
  Call call;
  Communicator& self = *static_cast<Communicator*>(communicator);
  *state = self.pending ? ncclInProgress : ncclSuccess;
  if (self.pending && ++self.polls % 2 == 0)
    *state = std::exchange(self.pending, nullptr)() ? ncclUnhandledCudaError : ncclSuccess;
  return ncclSuccess;
}
}
#pragma GCC visibility pop
