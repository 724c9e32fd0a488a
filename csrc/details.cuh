// What a request can ask for besides logprobs: the entropy, the logprobs of given tokens, and the kept set.
// All threads call each function.
#pragma once

#include "edits.cuh"
#include "ranking.cuh"

namespace logitguard {

// The sum of Softmax::moment over `groups` of the row as it came, whose maximum is `max`.
template <class Block>
OUT_OF_LINE uint64_t moment_of(Block& block, Groups groups, float max) {
  const Softmax softmax = Softmax::at_temperature_one(max);
  uint64_t sum = 0;
  for_logits(
      block, groups, kLevelOfMinusInf, [](uint32_t, float) {},
      [&](uint32_t, Logits& logits, uint32_t) {
        logits.keep_between(kLowestFloat, -kLowestFloat);
#pragma unroll
        for (const float value : logits.at) sum += softmax.moment(value);
      });
  return block_sum(block.partials, sum);
}

// Writes a logprob for each of the request's `logprob_ids`, or NaN unless it lies from `cut` to `high`.
//
// It only opens the view. That passes on the values that a rule has changed, and shows which of the others
// stand as they came.
template <class Block>
OUT_OF_LINE void write_token_logprobs(Block& block, const Softmax softmax, Key cut, Key high, uint64_t total,
                                      float* logprobs) {
  const Request& request = block.view.request;
  const logitguard_asked* asked = request.items<logitguard_asked>(request.logprob_ids);
  const uint32_t count = request.logprob_ids.count;
  const auto row = block.view.row;
  const auto shown = block.view.shown(block.split.bits);
  const auto write = [&](uint32_t place, uint32_t position, float value) {
    const Key key = block.keys()(position, value);
    if (key >= cut && key <= high) in_device_memory(logprobs)[place] = softmax.logprob(key_value(key), total);
  };
  // for_windows has a barrier before anything is written again.
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += Block::kThreads) in_device_memory(logprobs)[i] = absent();
  const auto take = [&](uint32_t position, float value) {
    const uint32_t token = position - row.begin;
#pragma unroll 1
    for (uint32_t i = first_from(asked, count, token); i < count && asked[i].token == token; i++)
      write(asked[i].place, position, value);
  };
  for_windows(block, row.groups(), key_level(cut), take, [&](uint32_t first, uint32_t) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += Block::kThreads) {
      const uint32_t position = asked[i].token + row.begin, offset = position - first * kGroup;
      const bool is_open = offset < kWindow * kGroup &&
                           in_device_memory(block.view.maxima)[position / kGroup] >= key_level(cut);
      if (is_open && shown(offset) >> offset % kChunk & 1)
        write(asked[i].place, position, row.at_position(position));
    }
  });
}

// Writes the processed logprobs of a forced `token`, which was all that could be drawn. It has no barrier.
DEVICE void write_certain(const Request& request, uint32_t token, logitguard_row_result* result,
                          float* logprobs) {
  if (threadIdx.x == 0 && request.logprobs != kNone) {
    result->logprob = 0.0f, result->rank = 1, result->top_count = min(request.logprobs, 1u);
    uint32_t* pairs = reinterpret_cast<uint32_t*>(result + 1);
    if (request.logprobs > 0) pairs[0] = token, pairs[1] = __float_as_uint(0.0f);
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < request.logprob_ids.count; i += kStepThreads) {
    const logitguard_asked asked = request.items<logitguard_asked>(request.logprob_ids)[i];
    logprobs[asked.place] = asked.token == token ? 0.0f : absent();
  }
}

// Writes the ids from `cut` up in ascending order, as far as there is room, and returns how many there are.
//
// It marks them in a bit set, which takes the place of the list. Each thread then writes those of its own
// stretch of positions, behind those of the threads before it.
template <class Block>
OUT_OF_LINE uint32_t write_kept(Block& block, const Top top, Key cut, uint32_t* ids) {
  constexpr uint32_t kWords = sizeof(block.marks) / 4 / Block::kThreads,
                     kGroups = sizeof(block.marks) * 8 / kGroup;
  // A thread's words lie in one bank.
  const auto word = [&](uint32_t index) -> uint32_t& {
    return block.marks[index % kWords * Block::kThreads + index / kWords];
  };
  const uint32_t begin = block.view.row.begin, groups = block.view.row.groups().last;
  const uint32_t room = block.view.request.kept_room;
  uint32_t count = 0;
  // Every draw has a barrier after its last read of the list.
#pragma unroll 1
  for (uint32_t first = 0; first < groups; first += kGroups) {
#pragma unroll 4
    for (uint32_t i = 0; i < kWords; i++) word(threadIdx.x * kWords + i) = 0;
    // for_keys has a barrier before it takes a key.
    for_keys(block, {first, min(groups, first + kGroups)}, cut, top.last_key(), [&](Key key) {
      const uint32_t offset = block.id_of(key) + begin - first * kGroup;
      atomicOr(&word(offset / 32), 1u << offset % 32);
    });
    uint32_t own = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < kWords; i++) own += __popc(word(threadIdx.x * kWords + i));
    const Prefix prefix = block_prefix(block.partials, own);
    uint32_t place = count + uint32_t(prefix.before);
#pragma unroll 1
    for (uint32_t index = threadIdx.x * kWords; own > 0 && place < room; index++) {
#pragma unroll 1
      for (uint32_t bits = word(index); bits != 0 && place < room; bits &= bits - 1, own--)
        in_device_memory(ids)[place++] = first * kGroup + 32 * index + __ffs(bits) - 1 - begin;
    }
    count += uint32_t(prefix.total);
  }
  return count;
}

}  // namespace logitguard
