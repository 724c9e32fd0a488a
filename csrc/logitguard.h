// The whole C interface of the kernels. A function that takes a `stream` queues work on it in the calling
// thread's current context, never blocks, and returns a cudaError_t. Pointers in argument
// structs are device addresses.
#ifndef LOGITGUARD_H
#define LOGITGUARD_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LOGITGUARD_F32 0
#define LOGITGUARD_F16 1
#define LOGITGUARD_BF16 2

// Values that share one maximum.
#define LOGITGUARD_GROUP 64
// A row is split across blocks at multiples of this many values, in at most MAX_SEGMENTS parts.
#define LOGITGUARD_TILE 8192
#define LOGITGUARD_MAX_SEGMENTS 32
// Candidates that a block's buffer holds, and so the largest k of logitguard_topk.
#define LOGITGUARD_CAPACITY 8192

// The 64-bit counters, in their order.
#define LOGITGUARD_COUNTER_ROWS 0
#define LOGITGUARD_COUNTER_OVERFLOW 1
#define LOGITGUARD_COUNTER_FALLBACKS 2
#define LOGITGUARD_COUNTER_FAULTS 3
#define LOGITGUARD_COUNTER_ROWS_LARGE 4
#define LOGITGUARD_COUNTER_TIES_CUT 5
#define LOGITGUARD_COUNTER_TIES_DROPPED 6
#define LOGITGUARD_COUNTER_FAULTS_LARGE 7
// The host keeps these two at 1, for "the exact path is in force".
#define LOGITGUARD_COUNTER_SWITCH 8
#define LOGITGUARD_COUNTER_SWITCH_LARGE 9
#define LOGITGUARD_COUNTER_SLOTS 10

// Written in place of a row's NaN count when a kernel finds one of its invariants broken.
#define LOGITGUARD_ROW_FAULT (-1)

// How many blocks of the first and of the second kernel the device holds at once.
typedef struct {
  uint32_t scan_blocks;
  uint32_t select_blocks;
} logitguard_grid;

// Rows of `width` values, `stride` values apart, aligned to one value.
typedef struct {
  const void* data;
  uint64_t stride;
  uint32_t rows;
  uint32_t width;
  uint32_t dtype;
} logitguard_matrix;

// What the scan finds in one segment of a row.
typedef struct {
  uint32_t nan_count;
  uint32_t has_inf;
} logitguard_verdict;

// Scratch memory. It needs no initial contents.
typedef struct {
  // rows * logitguard_groups(width) values.
  uint32_t* maxima;
  // rows * LOGITGUARD_MAX_SEGMENTS values.
  logitguard_verdict* verdicts;
  // LOGITGUARD_COUNTER_SLOTS values. Kernels only add to them.
  uint64_t* counters;
} logitguard_workspace;

typedef struct {
  logitguard_matrix matrix;
  // One for each row, or null for whole rows. Negative is empty; past the width is the width.
  const int32_t* lengths;
  uint32_t k;
  uint32_t ascending_ids;
  uint32_t ties_to_highest;
  // rows * k values, padded with -1.
  int32_t* indices;
  // rows * k values, padded with -inf; or null.
  float* values;
  // One for each row.
  int32_t* nan_counts;
} logitguard_topk_args;

// Stands for no mask, no token and no logprobs.
#define LOGITGUARD_NONE 0xffffffffu

// Faulted rows that a step can copy aside.
#define LOGITGUARD_INCIDENTS 4

// How a request ended.
#define LOGITGUARD_RUNNING 0
#define LOGITGUARD_END_LENGTH 1
#define LOGITGUARD_END_REPETITION 2
#define LOGITGUARD_END_DEGENERATE_RUN 3
#define LOGITGUARD_END_STOP_WORD 4
#define LOGITGUARD_END_STOP_TOKEN 5
#define LOGITGUARD_END_EOS 6
// A corrupt row, or one without candidates.
#define LOGITGUARD_END_BAD_ROW 7
#define LOGITGUARD_END_BROKEN_INVARIANT 8
#define LOGITGUARD_END_BAD_EDIT 9
#define LOGITGUARD_END_TOO_MANY_KEPT 10

// A step with processed rows beside the raw ones is two calls of logitguard_sample. The first draws from the
// processed rows. The second judges and describes the raw ones, and ends the step.
#define LOGITGUARD_PASS_ONLY 0
#define LOGITGUARD_PASS_PROCESSED 1
#define LOGITGUARD_PASS_RAW 2

// The flags of a row. It has no processed row, even if the step has some.
#define LOGITGUARD_ROW_PLAIN 1
#define LOGITGUARD_ROW_BAD_EDIT 2

// What a step wants of the probes of its rows: nothing, witnesses, or those and the row checks.
#define LOGITGUARD_NO_PROBES 0
#define LOGITGUARD_WITNESSES 1
#define LOGITGUARD_ROW_CHECKS 2

// What those checks find.
#define LOGITGUARD_SOUND 0
#define LOGITGUARD_FLAT 1
#define LOGITGUARD_DEAD 2
#define LOGITGUARD_STALE 3

// The filters that a chain's link can be.
#define LOGITGUARD_RULE_MIN_P 0
#define LOGITGUARD_RULE_TOP_K 1
#define LOGITGUARD_RULE_TOP_N_SIGMA 2
#define LOGITGUARD_RULE_TOP_P 3
#define LOGITGUARD_RULE_TYPICAL 4
#define LOGITGUARD_RULE_XTC 5

// The draws. The last is the Gumbel draw where nobody asks for the kept set or its logprobs.
#define LOGITGUARD_DRAW_CUMULATIVE 0
#define LOGITGUARD_DRAW_GUMBEL 1
#define LOGITGUARD_DRAW_GUMBEL_ALONE 2

// The most pattern sizes of a loop, and the most tokens in the forced end of a thinking block.
#define LOGITGUARD_MAX_PATTERN 1024
#define LOGITGUARD_MAX_FORCED 256

// A token that a bias or a penalty touches.
typedef struct {
  uint32_t id;
  // Copies in the output, within the penalties' window.
  uint32_t count;
  float bias;
  // It counts as in the prompt while that window begins before this position.
  uint32_t in_prompt_until;
} logitguard_touched;

// An array that begins `at` 32-bit words after the start of its request.
typedef struct {
  uint32_t at;
  uint32_t count;
} logitguard_list;

typedef struct {
  logitguard_list tokens;
  uint32_t generated_only;
} logitguard_word;

// One of logprob_token_ids, and its place in that list.
typedef struct {
  uint32_t token, place;
} logitguard_asked;

typedef struct {
  uint32_t token;
  float delta;
} logitguard_edit;

// One filter of a chain.
typedef struct {
  // top_k, or the filter's share as a 64-bit fraction.
  uint64_t amount;
  // XTC acts if its coin is below this.
  uint64_t chance;
  // Of the temperature that it sees.
  float scale, reach;
  // top_n_sigma, or min_p's offset.
  float number;
  uint32_t rule;
} logitguard_link;

// The temperature and the filters.
typedef struct {
  // top_p as a 64-bit fraction.
  uint64_t share;
  // logitguard_link. They stand in for min_p. If top_k and top_p follow them, each link only sets a least
  // logit.
  logitguard_list chain;
  float temperature, scale, reach, min_p_offset;
  // 0 is off, and 1 is greedy.
  uint32_t top_k;
  uint32_t has_top_p;
  // Whether the first filter, or else the draw, needs sums over the whole row.
  uint32_t needs_sums;
  uint32_t draw;
} logitguard_filter;

// What a request with a thinking parameter has. Kernels change the last two.
typedef struct {
  // It replaces the request's inside a block.
  logitguard_filter filter;
  // Ids.
  logitguard_list start, end, forced_end;
  // LOGITGUARD_NONE for no budget.
  uint32_t budget, ends_loops;
  // Where the open block's first token is, or LOGITGUARD_NONE; and where its last loop ended, or 0.
  uint32_t block_start, loop_end;
} logitguard_thinking;

// What a request with DRY or n-grams has. logitguard_find_repeats changes `matches` and the last two. One
// more word follows it, in which that kernel counts the request's finished rows, and which it leaves at 0.
typedef struct {
  // In the word lists: the breakers of one token as a bit set, and the others as logitguard_word, sorted as
  // read backwards. None of those ends in another.
  logitguard_list single_breakers, longer_breakers;
  // For each distance from 1 up, how many of the last tokens equal the token that many places before. Its
  // count is the greatest distance that matters.
  logitguard_list matches;
  float multiplier, base;
  // A window or a size of 0 is off.
  uint32_t allowed_length, dry_window, ngram_size;
  // The length of the history that `matches` and `break_end` are of.
  uint32_t counted;
  // Where the last breaker ends.
  uint32_t break_end;
} logitguard_repeats;

typedef struct {
  uint32_t low, high;
} logitguard_fingerprint;

// What a row's probes show.
typedef struct {
  logitguard_fingerprint fingerprint;
  float logit;
  int32_t probe_sum;
  uint32_t flaw;
} logitguard_witness;

// The head of a request's allocation. Kernels change `end`, `last_step`, `last_fingerprint`, `loop_matches`,
// and the lists `history` and `touched`, behind which the host has left room.
typedef struct {
  uint64_t seed;
  logitguard_filter filter;
  // The address that words, their tokens and breakers count from. Requests may share that memory.
  uint64_t word_lists;
  // Ids: the prompt, then the output.
  logitguard_list history;
  // logitguard_touched, in any order, with no id twice.
  logitguard_list touched;
  // The ids that min_tokens bans, none twice.
  logitguard_list endings;
  // The words of a bit set; none if every token is allowed.
  logitguard_list allowed;
  // logitguard_word.
  logitguard_list bad_words, stop_words;
  // Ids. The host leaves out what ignore_eos drops, here and in `stop_words`.
  logitguard_list eos_ids, stop_ids, guarded_ids;
  // For each pattern size from 1 up, how many of the last tokens equal the token that many places before.
  logitguard_list loop_matches;
  // logitguard_asked, in the order of their tokens.
  logitguard_list logprob_ids;
  // At most one logitguard_thinking, and one logitguard_repeats.
  logitguard_list thinking, repeat_rules;
  float repetition, frequency, presence;
  uint32_t counts_output;
  // The last tokens that the penalties count, or LOGITGUARD_NONE for all.
  uint32_t window;
  // Whether either filter needs sums.
  uint32_t weighs_view;
  uint32_t logprobs, raw_logprobs, entropy;
  // Whether those need the weight of the row as it came.
  uint32_t weighs_raw;
  // The most kept ids that a result holds, or 0 if they are not wanted.
  uint32_t kept_room;
  // The words behind each logitguard_row_result.
  uint32_t output_words;
  // Generated tokens that the history leaves out. They count only toward the random word.
  uint32_t skipped;
  uint32_t unused;
  uint32_t child_index, prompt_length, max_length, min_tokens;
  uint32_t run_length, min_pattern_size, max_pattern_size, pattern_count;
  uint32_t observe_nan;
  uint32_t end, last_step;
  logitguard_fingerprint last_fingerprint;
  // The longest history that has room.
  uint32_t capacity;
} logitguard_request;

// Everything that differs from step to step lies in device memory, so one graph serves all steps on
// one matrix of logits. In the same upload follow a logitguard_step_row for each row, any extras, and the
// drafts.
typedef struct {
  // The addresses of 32-bit words.
  uint64_t masks, results;
  // The addresses of logitguard_edit: the caller's, and those of DRY and n-grams.
  uint64_t edits, repeats;
  // Room for LOGITGUARD_INCIDENTS faulted rows, or 0. Each is its logitguard_row_extras, its mask's index,
  // the raw and the processed row as f32, and its mask's words.
  uint64_t incidents;
  uint32_t mask_stride;
  // The kernels do nothing unless the logits have this many.
  uint32_t rows;
  // Never the same twice in a row, and never 0.
  uint32_t number;
  // The pairs of logprobs that a scored row lists.
  uint32_t scored_top;
  // Faulted rows so far. The kernels count it up from 0.
  uint32_t faulted;
  // Whether a logitguard_row_extras for each row follows the rows.
  uint16_t has_extras;
  uint16_t probes;
} logitguard_step;

typedef struct {
  // The address of a logitguard_request, or 0 for an idle row.
  uint64_t request;
  // How many rows the request has, and how many of them come before this one.
  uint32_t span, earlier_rows;
  uint32_t first_draft;
  uint32_t mask;
  // The word of the results at which the request's logitguard_span_result begins.
  uint32_t result;
  // The token to score, or LOGITGUARD_NONE. Such rows share one greedy request with raw logprobs, which is
  // never changed.
  uint32_t scored;
} logitguard_step_row;

// What few steps give their rows. All zeros stand for nothing.
typedef struct {
  // Which of the step's edits the row has, counted in edits. They are in the order of their tokens.
  logitguard_list edits;
  // The same of the step's repeats. The host says where they begin, and leaves room.
  logitguard_list repeats;
  uint32_t redraws, flags;
} logitguard_row_extras;

// Room for a logitguard_row_result of each row follows it, and then for a logitguard_witness of each, unless
// the step has LOGITGUARD_NO_PROBES. Only those of the judged rows count.
typedef struct {
  uint32_t step, length_before, judged, end, stop_word;
  // Which of the step's incidents holds the last judged row, or LOGITGUARD_NONE.
  uint32_t incident;
  // Whether the step had processed rows.
  uint32_t has_processed;
} logitguard_span_result;

// Room for the request's `logprobs` pairs of id and logprob follows it, and then logitguard_details if it
// asks for any.
typedef struct {
  logitguard_verdict verdict;
  uint32_t token;
  float logprob;
  uint32_t rank, top_count;
} logitguard_row_result;

// A logprob for each of the request's `logprob_ids` follows it, NaN for none, and then room for the kept ids.
typedef struct {
  float entropy;
  uint32_t kept;
} logitguard_details;

typedef struct {
  // Its width is the vocabulary.
  logitguard_matrix matrix;
  // In LOGITGUARD_PASS_RAW, the matrix of the pass before.
  logitguard_matrix processed;
  logitguard_step* step;
  // logitguard_sample_scratch(rows, width) bytes or more, aligned to 16. They need no initial contents.
  void* scratch;
  // For each row: its request's last token after the step, and how many tokens the step gave it.
  uint32_t* last_tokens;
  uint32_t* accepted;
  // The bit set of the ids that are declared to be zero, or null.
  const uint32_t* zero_ids;
  // For each row, whether to take it at all; or null for all.
  const uint32_t* only_rows;
  uint32_t pass;
} logitguard_sample_args;

// The keys in a rank's head of a row.
#define LOGITGUARD_SHARD_KEYS 64

// What a sharded step adds to a logitguard_step. A logitguard_route for each row follows it.
typedef struct {
  uint64_t digest, plan;
  // The word of the results that gets the step's number if the ranks disagree. Behind it are four words for
  // each row: a bit for each rank whose part was corrupt.
  uint64_t report_at;
} logitguard_shard_step;

typedef struct {
  // The row's number among those that are gathered, or LOGITGUARD_NONE.
  uint32_t gathered;
  uint32_t description_at;
} logitguard_route;

// Sizes are in words of 64 bits. Arrays of four have an entry for each exchange.
typedef struct {
  // Its matrices are the room for the gathered rows.
  logitguard_sample_args sample;
  // This rank's parts.
  logitguard_matrix own, own_processed;
  const logitguard_shard_step* step;
  // The kernel does nothing unless the step has this plan.
  uint64_t plan;
  // Each rank's first id, and then the vocabulary.
  const uint32_t* starts;
  uint32_t rank, ranks, head_words, gathers_all;
  // Of one rank's part of a gathered raw row, and of a processed one, or 0 if the launch has none.
  uint32_t part_words[2];
  // One rank's message, or 0 if the exchange is left out.
  uint64_t words[4];
  // The first word of the first must be 0.
  uint64_t* sent[4];
  const uint64_t* received[4];
  // Scratch memory: for each row logitguard_shard_row_size() bytes, a word for `only_rows`, and its part as
  // f32.
  void* rows;
  uint32_t* gathered_rows;
  float* adjusted;
  // The stages to run. Stage n comes before exchange n, and stage 4 after them all.
  uint32_t first_stage, last_stage;
} logitguard_shard_args;

typedef struct {
  // The caller's edits, `count` values each.
  const uint32_t* rows;
  const uint32_t* tokens;
  const float* deltas;
  // Room for twice as many, aligned to 8.
  logitguard_edit* ordered;
  // Those of the step.
  const logitguard_step_row* plans;
  logitguard_row_extras* extras;
  uint32_t count, row_count, width;
} logitguard_edit_args;

typedef struct {
  // Its rows have extras.
  logitguard_step* step;
  uint32_t rows, width;
} logitguard_repeat_args;

// The counters that this build has.
uint32_t logitguard_counter_slots(void);
// The maxima that a row of `width` values needs.
uint32_t logitguard_groups(uint32_t width);
// A static description of an error code.
const char* logitguard_error_string(int error);

// Loads the kernels on the current device, which has `multiprocessors`, and sizes their grids.
int logitguard_init(uint32_t multiprocessors, logitguard_grid* grid);
// Two launches.
int logitguard_topk(const logitguard_topk_args* args, const logitguard_workspace* workspace,
                    const logitguard_grid* grid, void* stream);
// Two launches. It uses only `matrix`, `lengths` and `nan_counts` of its arguments, and no maxima.
int logitguard_count_nans(const logitguard_topk_args* args, const logitguard_workspace* workspace,
                          const logitguard_grid* grid, void* stream);

// The bytes of scratch memory that a step of up to `rows` rows needs, besides the workspace.
uint64_t logitguard_sample_scratch(uint32_t rows, uint32_t width);
// As logitguard_init, for logitguard_sample.
int logitguard_sample_init(uint32_t multiprocessors, logitguard_grid* grid);
// One launch, which gives each row of a step its edits, or flags it.
int logitguard_order_edits(const logitguard_edit_args* args, void* stream);
// One launch, which gives each row of a step the edits of DRY and n-grams.
int logitguard_find_repeats(const logitguard_repeat_args* args, void* stream);
// Two launches.
int logitguard_sample(const logitguard_sample_args* args, const logitguard_workspace* workspace,
                      const logitguard_grid* grid, void* stream);

uint32_t logitguard_shard_row_size(void);
// Loads the kernel of sharded steps on the current device.
int logitguard_shard_init(void);
// One launch.
int logitguard_shard_stages(const logitguard_shard_args* args, const logitguard_workspace* workspace,
                            void* stream);

#ifdef __cplusplus
}
#endif

#endif
