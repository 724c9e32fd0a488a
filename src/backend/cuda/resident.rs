//! A request's copy in device memory: one block of the arena, laid out as `logitguard_request` says.
//!
//! The block starts with that struct, the head. The request's lists follow, and the head holds the offset
//! and length of each. Two of them grow: the penalised tokens and the history. Bad words, stop words and
//! breakers lie apart, in `word_lists.rs`.

use std::collections::BTreeSet;

use super::layout::{Image, output_words, words};
use super::rules::{self, capped};
use super::word_lists::Words;
use crate::base::{Result, TokenId};
use crate::cuda::arena::{Arena, Block};
use crate::cuda::sys;
use crate::rules::config::SamplerConfig;
use crate::rules::masks::narrow_words;
use crate::rules::params::LogprobsMode;
use crate::rules::penalties::Touched;
use crate::rules::repeats::Repeats;
use crate::rules::request::{RESERVED_OUTPUT, Request};
use crate::rules::wanted::Wanted;

/// The history for which each slot has room from the start.
const SHORT_HISTORY: usize = 64;

pub(super) struct Resident {
    pub block: Block,
    pub lists: Words,
    /// The longest history that fits; none once the copy must be replaced.
    pub capacity: Option<usize>,
    /// The words behind each row of its results.
    pub output_words: usize,
    /// The most edits that DRY and n-grams can ever give one of its rows, or 0 if they are off.
    most_repeats: usize,
    /// The longest that its history can be after the steps so far.
    longest: usize,
}

impl Resident {
    /// Uploads `request`, with room for at least `more` tokens.
    pub fn new(
        arena: &mut Arena,
        request: &Request,
        lists: Words,
        config: &SamplerConfig,
        more: usize,
    ) -> Result<Self> {
        let state = &request.state;
        let room = state.room(config).min(RESERVED_OUTPUT.max(state.output().len()).max(more));
        let mut image = Image(vec![0; words::<sys::logitguard_request>()]);
        let mut head = head(request, lists, config, &mut image);
        let capacity = state.tokens.len() + room;
        head.repeat_rules = rules::repeats(request, lists, capacity, &mut image);

        // The two lists that grow come last, each with its room behind it.
        let touched = touched(request);
        let touched_room =
            if head.counts_output == 0 { 0 } else { room.min(config.vocab_size() - touched.len()) };
        head.touched = image.list(&touched);
        let history_at = image.0.len() + touched_room * words::<sys::logitguard_touched>();
        head.history = sys::logitguard_list { at: history_at as u32, count: state.tokens.len() as u32 };
        head.capacity = capacity as u32;
        image.0[..words::<sys::logitguard_request>()].copy_from_slice(bytemuck::cast_slice(&[head]));

        let block = arena
            .take_filled(4 * (history_at + capacity), &[(0, &image.0), (4 * history_at, &state.tokens)])?;
        Ok(Self {
            block,
            lists,
            capacity: Some(capacity),
            output_words: head.output_words as usize,
            most_repeats: request
                .repeats
                .map_or(0, |_| Repeats::reach(&state.params).min(config.vocab_size())),
            longest: state.tokens.len(),
        })
    }

    /// The room that each of a step's `rows` needs for the edits of DRY and n-grams. A history gives at most
    /// one for each of its tokens.
    pub fn repeats_room(&self, rows: usize) -> usize {
        self.most_repeats.min(self.longest + rows)
    }

    /// Notes that a step with `rows` rows has been queued.
    pub fn advance(&mut self, rows: usize) {
        self.longest = (self.longest + rows).min(self.capacity.unwrap_or(usize::MAX));
    }

    /// The bytes that a request with penalties and a short history takes, without any list.
    pub fn base_size() -> usize {
        let history = SHORT_HISTORY * (4 + size_of::<sys::logitguard_touched>());
        Block::footprint(size_of::<sys::logitguard_request>() + history)
    }
}

/// The head, but for the lists that grow.
fn head(
    request: &Request,
    lists: Words,
    config: &SamplerConfig,
    image: &mut Image,
) -> sys::logitguard_request {
    let (state, params) = (&request.state, &request.state.params);
    let wanted = Wanted::new(params, config);
    let (filter, thinking) =
        (rules::filter(&request.filter, &wanted, image), rules::thinking(request, config, image));
    let (eos_ids, stop_words) =
        if params.ignore_eos() { Default::default() } else { (config.eos_token_ids(), lists.stop) };
    let allowed = request.allowed.as_deref().map(narrow_words).unwrap_or_default();
    let (penalties, detection) =
        (request.penalties.as_ref(), params.repetition_detection().unwrap_or_default());
    let asked =
        wanted.token_ids.iter().zip(0..).map(|(&token, place)| sys::logitguard_asked { token, place });
    let mut asked = Vec::from_iter(asked);
    asked.sort_unstable_by_key(|it| it.token);
    sys::logitguard_request {
        seed: state.seed(),
        filter,
        thinking: image.list(thinking.as_slice()),
        weighs_view: filter.needs_sums | thinking.map_or(0, |it| it.filter.needs_sums),
        endings: image.list(&endings(request, config)),
        allowed: image.list(&allowed),
        word_lists: lists.address,
        bad_words: lists.bad,
        stop_words,
        loop_matches: image.list(&request.loops.matches),
        eos_ids: image.list(eos_ids),
        stop_ids: image.list(params.stop_token_ids()),
        guarded_ids: image.list(config.guarded_ids(params.ignore_eos())),
        logprob_ids: image.list(&asked),
        repetition: params.repetition_penalty(),
        frequency: params.frequency_penalty(),
        presence: params.presence_penalty(),
        window: penalties
            .and_then(|it| it.window.as_ref())
            .map_or(sys::LOGITGUARD_NONE, |it| capped(it.size)),
        counts_output: penalties.is_some_and(|penalties| penalties.counts).into(),
        logprobs: wanted.top.map_or(sys::LOGITGUARD_NONE, |top| top as u32),
        raw_logprobs: wanted.has_logprobs(LogprobsMode::Raw).into(),
        entropy: wanted.entropy.into(),
        weighs_raw: wanted.weighs_raw().into(),
        kept_room: wanted.kept.unwrap_or(0) as u32,
        output_words: output_words(&wanted) as u32,
        skipped: request.skipped as u32,
        child_index: state.child_index,
        prompt_length: state.prompt_len as u32,
        max_length: (state.tokens.len() + state.room(config)) as u32,
        min_tokens: capped(params.min_tokens()),
        run_length: config.degenerate_tokens().run_length() as u32,
        min_pattern_size: *detection.pattern_sizes().start() as u32,
        max_pattern_size: *detection.pattern_sizes().end() as u32,
        pattern_count: detection.min_count() as u32,
        observe_nan: (config.nan_policy() == crate::rules::config::NanPolicy::Observe).into(),
        last_fingerprint: sys::logitguard_fingerprint {
            low: request.last_fingerprint.0 as u32,
            high: (request.last_fingerprint.0 >> 32) as u32,
        },
        end: super::results::end_code(state.end).0,
        ..Default::default()
    }
}

/// The tokens that a bias or a penalty touches.
fn touched(request: &Request) -> Vec<sys::logitguard_touched> {
    let Some(penalties) = &request.penalties else { return Vec::new() };
    let entry = |Touched { id, count, bias, in_prompt }| sys::logitguard_touched {
        id,
        count,
        bias,
        in_prompt_until: in_prompt.into(),
    };
    let mut entries = Vec::from_iter(penalties.tokens().map(entry));
    for position in penalties.last_copies(&request.state) {
        entries[penalties.index_of(request.state.tokens[position])].in_prompt_until = position as u32 + 1;
    }
    entries
}

/// The ids that `min_tokens` may still ban.
fn endings(request: &Request, config: &SamplerConfig) -> Vec<TokenId> {
    let params = &request.state.params;
    let too_early = request.state.output().len() < params.min_tokens();
    let ids = config.eos_token_ids().iter().chain(params.stop_token_ids()).filter(|_| too_early);
    Vec::from_iter(ids.copied().collect::<BTreeSet<_>>())
}
