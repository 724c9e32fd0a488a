//! The reply budget: no request is admitted whose reply could pass `max_reply_bytes`.
//!
//! A reply is reckoned at its worst: every sequence runs to its token limit, and every token, whether
//! sampled or listed in logprobs, is the longest of the vocabulary.

use super::fields::invalid;
use super::sampling::Sampling;
use crate::base::TokenId;
use crate::generating::engine::Engine;
use crate::rules::config::SamplerConfig;
use crate::rules::wanted::Wanted;
use crate::running::model::Model;
use crate::serve::Server;
use crate::wire::Failure;

/// A request that leaves its length open is ended at the budget if each sequence then has this many
/// tokens. With fewer, answers would often be cut short, and it is refused.
const USEFUL_TOKENS: usize = 1024;
/// An event, or a choice, with nothing in it and without the model's name.
const FRAME_BYTES: usize = 384;
/// The frames that open and end a reply, and those that open and end each of its sequences.
const REPLY_FRAMES: usize = 16;
const SEQUENCE_FRAMES: usize = 3;
/// An id in a list.
pub(super) const ID_BYTES: usize = 8;
/// An id with its logprob, or the entropy with its key.
const PAIR_BYTES: usize = 40;
/// One logprob in any layout, without its token.
const LOGPROB_BYTES: usize = 88;
/// The most that a byte grows to in a JSON string: `\u0000`.
pub(super) const ESCAPED_BYTES: usize = 6;

/// What bounds the size of a request and its reply on one model.
pub(in crate::serve) struct Sizes {
    pub context: usize,
    /// The context, or the KV cache if that is smaller.
    longest_sequence: usize,
    pub config: SamplerConfig,
    /// The longest token, as a JSON string and as a JSON list of bytes.
    pub as_string: usize,
    as_list: usize,
}

impl Sizes {
    pub fn new<M: Model>(server: &Server, engine: &Engine<M>) -> Self {
        let config = engine.runner().sampler().config();
        let vocabulary = server.tokenizer.as_ref().map(|it| it.vocabulary()).unwrap_or_default();
        let tokens = (0..vocabulary.len() as TokenId).map(|id| vocabulary.bytes(id));
        let tokens = tokens.chain([b"token_id:1048575".as_slice()]);
        Self {
            context: config.max_seq_len(),
            longest_sequence: config.max_seq_len().min(engine.runner().kv_layout().tokens()),
            config: config.clone(),
            as_string: tokens.clone().map(escaped_len).max().unwrap_or(0),
            as_list: tokens.map(|token| token.len() * "255,".len()).max().unwrap_or(0),
        }
    }

    /// One position's logprobs in a layout that names its tokens. Completions names the sampled one twice.
    pub fn named_logprobs(&self, top: Option<usize>) -> usize {
        top.map_or(0, |top| (top.min(self.config.max_logprobs()) + 2) * (LOGPROB_BYTES + self.as_string))
    }

    /// The same in the layout that also lists their bytes.
    pub fn listed_logprobs(&self, top: Option<usize>) -> usize {
        top.map_or(0, |top| {
            (top.min(self.config.max_logprobs()) + 1) * (LOGPROB_BYTES + self.as_string + self.as_list)
        })
    }
}

/// At least the length of a token in a JSON string, as text or as its name.
fn escaped_len(token: &[u8]) -> usize {
    let escaped = |character: char| match character {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        '\0'..' ' | '\u{85}' | '\u{2028}' | '\u{2029}' => ESCAPED_BYTES,
        other => other.len_utf8(),
    };
    let partial = "bytes:".len() + token.len() * ESCAPED_BYTES;
    str::from_utf8(token).map_or(partial, |text| text.chars().map(escaped).sum())
}

/// The bytes that a route adds to a reply, beyond its frames and one copy of its text and ids.
#[derive(Default)]
pub(super) struct Extras {
    pub streamed: bool,
    pub once: usize,
    pub per_prompt_token: usize,
    pub per_token: usize,
}

/// Refuses a request that could pass the budget, or gives it the `max_tokens` that it left out.
pub(super) fn fit(
    server: &Server,
    sizes: &Sizes,
    sampling: &mut Sampling,
    prompts: &[&[TokenId]],
    extras: Extras,
) -> Result<(), Failure> {
    let frame = FRAME_BYTES + server.model_name.len() * ESCAPED_BYTES;
    let stop_reason = sampling.stop.iter().map(String::len).max().unwrap_or(0) * ESCAPED_BYTES;
    let (sequences, lengths) = (prompts.len() * sampling.n, prompts.iter().map(|prompt| prompt.len()));
    let fixed = (lengths.clone().sum::<usize>().saturating_mul(extras.per_prompt_token)).saturating_add(
        extras.once + REPLY_FRAMES * frame + sequences * (SEQUENCE_FRAMES * frame + stop_reason),
    );
    let wanted = Wanted::new(&sampling.params, &sizes.config);
    let details = (usize::from(wanted.has_details()) * 2 + wanted.token_ids.len()) * PAIR_BYTES
        + wanted.kept.unwrap_or(0) * ID_BYTES;
    let per_token =
        sizes.as_string + ID_BYTES + details + extras.per_token + if extras.streamed { frame } else { 0 };

    let budget = server.max_reply_bytes;
    let fitting = budget.saturating_sub(fixed) / per_token / sequences;
    let room = sizes.longest_sequence.saturating_sub(lengths.min().unwrap_or(0));
    let asked = sampling.params.max_tokens();
    let tokens = asked.map_or(room, |asked| asked.min(room));
    if tokens <= fitting {
        return Ok(());
    }
    if asked.is_none() && fitting >= USEFUL_TOKENS.max(sampling.params.min_tokens()) {
        sampling.params = std::mem::take(&mut sampling.params).with_max_tokens(fitting);
        return Ok(());
    }
    let most = fixed.saturating_add(tokens.saturating_mul(per_token).saturating_mul(sequences));
    let size = format!("the reply could take {most} bytes, and this server's limit is {budget}");
    Err(match fitting {
        0 => {
            invalid("prompt", format_args!("{size}: ask for fewer logprobs, or lower n or the prompts' size"))
        }
        _ => {
            let name = sampling.length_field;
            invalid(
                name,
                format_args!(
                    "{size}: set {name} to at most {fitting}, or lower n, the logprobs or the details"
                ),
            )
        }
    })
}
