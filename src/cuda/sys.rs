//! The kernels' C interface. `scripts/bindings` writes this file from `csrc/logitguard.h`.

#![allow(dead_code, missing_docs, non_camel_case_types, unsafe_code)]

pub const LOGITGUARD_F32: u32 = 0;
pub const LOGITGUARD_F16: u32 = 1;
pub const LOGITGUARD_BF16: u32 = 2;
pub const LOGITGUARD_GROUP: u32 = 64;
pub const LOGITGUARD_TILE: u32 = 8192;
pub const LOGITGUARD_MAX_SEGMENTS: u32 = 32;
pub const LOGITGUARD_CAPACITY: u32 = 8192;
pub const LOGITGUARD_COUNTER_ROWS: u32 = 0;
pub const LOGITGUARD_COUNTER_OVERFLOW: u32 = 1;
pub const LOGITGUARD_COUNTER_FALLBACKS: u32 = 2;
pub const LOGITGUARD_COUNTER_FAULTS: u32 = 3;
pub const LOGITGUARD_COUNTER_ROWS_LARGE: u32 = 4;
pub const LOGITGUARD_COUNTER_TIES_CUT: u32 = 5;
pub const LOGITGUARD_COUNTER_TIES_DROPPED: u32 = 6;
pub const LOGITGUARD_COUNTER_FAULTS_LARGE: u32 = 7;
pub const LOGITGUARD_COUNTER_SWITCH: u32 = 8;
pub const LOGITGUARD_COUNTER_SWITCH_LARGE: u32 = 9;
pub const LOGITGUARD_COUNTER_SLOTS: u32 = 10;
pub const LOGITGUARD_ROW_FAULT: i32 = -1;
pub const LOGITGUARD_NONE: u32 = 4294967295;
pub const LOGITGUARD_INCIDENTS: u32 = 4;
pub const LOGITGUARD_RUNNING: u32 = 0;
pub const LOGITGUARD_END_LENGTH: u32 = 1;
pub const LOGITGUARD_END_REPETITION: u32 = 2;
pub const LOGITGUARD_END_DEGENERATE_RUN: u32 = 3;
pub const LOGITGUARD_END_STOP_WORD: u32 = 4;
pub const LOGITGUARD_END_STOP_TOKEN: u32 = 5;
pub const LOGITGUARD_END_EOS: u32 = 6;
pub const LOGITGUARD_END_BAD_ROW: u32 = 7;
pub const LOGITGUARD_END_BROKEN_INVARIANT: u32 = 8;
pub const LOGITGUARD_END_BAD_EDIT: u32 = 9;
pub const LOGITGUARD_END_TOO_MANY_KEPT: u32 = 10;
pub const LOGITGUARD_PASS_ONLY: u32 = 0;
pub const LOGITGUARD_PASS_PROCESSED: u32 = 1;
pub const LOGITGUARD_PASS_RAW: u32 = 2;
pub const LOGITGUARD_ROW_PLAIN: u32 = 1;
pub const LOGITGUARD_ROW_BAD_EDIT: u32 = 2;
pub const LOGITGUARD_NO_PROBES: u32 = 0;
pub const LOGITGUARD_WITNESSES: u32 = 1;
pub const LOGITGUARD_ROW_CHECKS: u32 = 2;
pub const LOGITGUARD_SOUND: u32 = 0;
pub const LOGITGUARD_FLAT: u32 = 1;
pub const LOGITGUARD_DEAD: u32 = 2;
pub const LOGITGUARD_STALE: u32 = 3;
pub const LOGITGUARD_RULE_MIN_P: u32 = 0;
pub const LOGITGUARD_RULE_TOP_K: u32 = 1;
pub const LOGITGUARD_RULE_TOP_N_SIGMA: u32 = 2;
pub const LOGITGUARD_RULE_TOP_P: u32 = 3;
pub const LOGITGUARD_RULE_TYPICAL: u32 = 4;
pub const LOGITGUARD_RULE_XTC: u32 = 5;
pub const LOGITGUARD_DRAW_CUMULATIVE: u32 = 0;
pub const LOGITGUARD_DRAW_GUMBEL: u32 = 1;
pub const LOGITGUARD_DRAW_GUMBEL_ALONE: u32 = 2;
pub const LOGITGUARD_MAX_PATTERN: u32 = 1024;
pub const LOGITGUARD_MAX_FORCED: u32 = 256;
pub const LOGITGUARD_SHARD_KEYS: u32 = 64;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct logitguard_grid {
    pub scan_blocks: u32,
    pub select_blocks: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_matrix {
    pub data: *const ::core::ffi::c_void,
    pub stride: u64,
    pub rows: u32,
    pub width: u32,
    pub dtype: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_verdict {
    pub nan_count: u32,
    pub has_inf: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_workspace {
    pub maxima: *mut u32,
    pub verdicts: *mut logitguard_verdict,
    pub counters: *mut u64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_topk_args {
    pub matrix: logitguard_matrix,
    pub lengths: *const i32,
    pub k: u32,
    pub ascending_ids: u32,
    pub ties_to_highest: u32,
    pub indices: *mut i32,
    pub values: *mut f32,
    pub nan_counts: *mut i32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_touched {
    pub id: u32,
    pub count: u32,
    pub bias: f32,
    pub in_prompt_until: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_list {
    pub at: u32,
    pub count: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_word {
    pub tokens: logitguard_list,
    pub generated_only: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_asked {
    pub token: u32,
    pub place: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_edit {
    pub token: u32,
    pub delta: f32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_link {
    pub amount: u64,
    pub chance: u64,
    pub scale: f32,
    pub reach: f32,
    pub number: f32,
    pub rule: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_filter {
    pub share: u64,
    pub chain: logitguard_list,
    pub temperature: f32,
    pub scale: f32,
    pub reach: f32,
    pub min_p_offset: f32,
    pub top_k: u32,
    pub has_top_p: u32,
    pub needs_sums: u32,
    pub draw: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_thinking {
    pub filter: logitguard_filter,
    pub start: logitguard_list,
    pub end: logitguard_list,
    pub forced_end: logitguard_list,
    pub budget: u32,
    pub ends_loops: u32,
    pub block_start: u32,
    pub loop_end: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_repeats {
    pub single_breakers: logitguard_list,
    pub longer_breakers: logitguard_list,
    pub matches: logitguard_list,
    pub multiplier: f32,
    pub base: f32,
    pub allowed_length: u32,
    pub dry_window: u32,
    pub ngram_size: u32,
    pub counted: u32,
    pub break_end: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_fingerprint {
    pub low: u32,
    pub high: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_witness {
    pub fingerprint: logitguard_fingerprint,
    pub logit: f32,
    pub probe_sum: i32,
    pub flaw: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_request {
    pub seed: u64,
    pub filter: logitguard_filter,
    pub word_lists: u64,
    pub history: logitguard_list,
    pub touched: logitguard_list,
    pub endings: logitguard_list,
    pub allowed: logitguard_list,
    pub bad_words: logitguard_list,
    pub stop_words: logitguard_list,
    pub eos_ids: logitguard_list,
    pub stop_ids: logitguard_list,
    pub guarded_ids: logitguard_list,
    pub loop_matches: logitguard_list,
    pub logprob_ids: logitguard_list,
    pub thinking: logitguard_list,
    pub repeat_rules: logitguard_list,
    pub repetition: f32,
    pub frequency: f32,
    pub presence: f32,
    pub counts_output: u32,
    pub window: u32,
    pub weighs_view: u32,
    pub logprobs: u32,
    pub raw_logprobs: u32,
    pub entropy: u32,
    pub weighs_raw: u32,
    pub kept_room: u32,
    pub output_words: u32,
    pub skipped: u32,
    pub unused: u32,
    pub child_index: u32,
    pub prompt_length: u32,
    pub max_length: u32,
    pub min_tokens: u32,
    pub run_length: u32,
    pub min_pattern_size: u32,
    pub max_pattern_size: u32,
    pub pattern_count: u32,
    pub observe_nan: u32,
    pub end: u32,
    pub last_step: u32,
    pub last_fingerprint: logitguard_fingerprint,
    pub capacity: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_step {
    pub masks: u64,
    pub results: u64,
    pub edits: u64,
    pub repeats: u64,
    pub incidents: u64,
    pub mask_stride: u32,
    pub rows: u32,
    pub number: u32,
    pub scored_top: u32,
    pub faulted: u32,
    pub has_extras: u16,
    pub probes: u16,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_step_row {
    pub request: u64,
    pub span: u32,
    pub earlier_rows: u32,
    pub first_draft: u32,
    pub mask: u32,
    pub result: u32,
    pub scored: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_row_extras {
    pub edits: logitguard_list,
    pub repeats: logitguard_list,
    pub redraws: u32,
    pub flags: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_span_result {
    pub step: u32,
    pub length_before: u32,
    pub judged: u32,
    pub end: u32,
    pub stop_word: u32,
    pub incident: u32,
    pub has_processed: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_row_result {
    pub verdict: logitguard_verdict,
    pub token: u32,
    pub logprob: f32,
    pub rank: u32,
    pub top_count: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_details {
    pub entropy: f32,
    pub kept: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_sample_args {
    pub matrix: logitguard_matrix,
    pub processed: logitguard_matrix,
    pub step: *mut logitguard_step,
    pub scratch: *mut ::core::ffi::c_void,
    pub last_tokens: *mut u32,
    pub accepted: *mut u32,
    pub zero_ids: *const u32,
    pub only_rows: *const u32,
    pub pass: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_shard_step {
    pub digest: u64,
    pub plan: u64,
    pub report_at: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck::Pod, bytemuck::Zeroable)]
pub struct logitguard_route {
    pub gathered: u32,
    pub description_at: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_shard_args {
    pub sample: logitguard_sample_args,
    pub own: logitguard_matrix,
    pub own_processed: logitguard_matrix,
    pub step: *const logitguard_shard_step,
    pub plan: u64,
    pub starts: *const u32,
    pub rank: u32,
    pub ranks: u32,
    pub head_words: u32,
    pub gathers_all: u32,
    pub part_words: [u32; 2usize],
    pub words: [u64; 4usize],
    pub sent: [*mut u64; 4usize],
    pub received: [*const u64; 4usize],
    pub rows: *mut ::core::ffi::c_void,
    pub gathered_rows: *mut u32,
    pub adjusted: *mut f32,
    pub first_stage: u32,
    pub last_stage: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_edit_args {
    pub rows: *const u32,
    pub tokens: *const u32,
    pub deltas: *const f32,
    pub ordered: *mut logitguard_edit,
    pub plans: *const logitguard_step_row,
    pub extras: *mut logitguard_row_extras,
    pub count: u32,
    pub row_count: u32,
    pub width: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct logitguard_repeat_args {
    pub step: *mut logitguard_step,
    pub rows: u32,
    pub width: u32,
}
unsafe extern "C" {
    pub fn logitguard_counter_slots() -> u32;
    pub fn logitguard_groups(width: u32) -> u32;
    pub fn logitguard_error_string(error: ::core::ffi::c_int) -> *const ::core::ffi::c_char;
    pub fn logitguard_init(multiprocessors: u32, grid: *mut logitguard_grid) -> ::core::ffi::c_int;
    pub fn logitguard_topk(
        args: *const logitguard_topk_args,
        workspace: *const logitguard_workspace,
        grid: *const logitguard_grid,
        stream: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int;
    pub fn logitguard_count_nans(
        args: *const logitguard_topk_args,
        workspace: *const logitguard_workspace,
        grid: *const logitguard_grid,
        stream: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int;
    pub fn logitguard_sample_scratch(rows: u32, width: u32) -> u64;
    pub fn logitguard_sample_init(multiprocessors: u32, grid: *mut logitguard_grid) -> ::core::ffi::c_int;
    pub fn logitguard_order_edits(
        args: *const logitguard_edit_args,
        stream: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int;
    pub fn logitguard_find_repeats(
        args: *const logitguard_repeat_args,
        stream: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int;
    pub fn logitguard_sample(
        args: *const logitguard_sample_args,
        workspace: *const logitguard_workspace,
        grid: *const logitguard_grid,
        stream: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int;
    pub fn logitguard_shard_row_size() -> u32;
    pub fn logitguard_shard_init() -> ::core::ffi::c_int;
    pub fn logitguard_shard_stages(
        args: *const logitguard_shard_args,
        workspace: *const logitguard_workspace,
        stream: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int;
}
