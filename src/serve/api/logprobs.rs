//! Logprobs in the layouts of the OpenAI APIs and of vLLM.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Map;

use super::fields::Fields;
use super::lazy::{Field, List, Object, Pairs};
use crate::backend::logprobs::Logprobs;
use crate::base::TokenId;
use crate::generating::text::Vocabulary;
use crate::models::Tokenizer;
use crate::serve::Server;
use crate::wire::Failure;

/// OpenAI's stand-in for a token that is as good as impossible. JSON has no infinity.
const FLOOR: f32 = -9999.0;

pub(super) struct LogprobWriter {
    /// Without one, tokens are written `token_id:N`.
    vocabulary: Option<Arc<Vocabulary>>,
}

impl LogprobWriter {
    pub fn parse(fields: &mut Fields, server: &Server) -> Result<Self, Failure> {
        let as_ids = fields.take("return_tokens_as_token_ids")?.unwrap_or(false);
        Ok(Self { vocabulary: server.tokenizer.as_ref().filter(|_| !as_ids).map(Tokenizer::vocabulary) })
    }

    fn bytes(&self, id: TokenId) -> Cow<'_, [u8]> {
        match &self.vocabulary {
            Some(vocabulary) => vocabulary.bytes(id).into(),
            None => format!("token_id:{id}").into_bytes().into(),
        }
    }

    /// A token that is only part of a character is spelled out, so that no two share a name.
    fn name(&self, id: TokenId) -> String {
        String::from_utf8(self.bytes(id).into_owned()).unwrap_or_else(|partial| {
            partial.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"))
        })
    }

    /// One object for each token, as on Chat Completions and Responses.
    pub fn entries(&self, ids: &[TokenId], logprobs: &[Logprobs]) -> impl Serialize {
        let entry = move |id, logprob| Entry {
            token: self.name(id),
            logprob: number(logprob),
            bytes: self.bytes(id),
        };
        List(ids.iter().zip(logprobs).map(move |(&id, logprobs)| {
            let top = logprobs.top().iter().map(move |&(id, logprob)| entry(id, logprob));
            entry(id, logprobs.logprob()).with("top_logprobs", List(top))
        }))
    }

    /// Parallel lists, as on Completions.
    pub fn columns<'a>(
        &self,
        tokens: impl Iterator<Item = (TokenId, Option<&'a Logprobs>)> + Clone,
        top: usize,
        offsets: Vec<usize>,
    ) -> impl Serialize {
        // A map for one position at a time, since two ids can have one name.
        let best = move |id, logprobs: &Logprobs| {
            let best = logprobs.top().iter().take(top).copied().chain([(id, logprobs.logprob())]);
            best.map(|(id, logprob)| (self.name(id), number(logprob).into())).collect::<Map<_, _>>()
        };
        Field("tokens", List(tokens.clone().map(move |(id, _)| self.name(id))))
            .with("token_logprobs", List(tokens.clone().map(|(_, it)| it.map(|it| number(it.logprob())))))
            .with("top_logprobs", List(tokens.map(move |(id, it)| it.map(|it| best(id, it)))))
            .with("text_offset", offsets)
    }

    /// vLLM's `prompt_logprobs`: null for the first token, then a map by id for each other.
    pub fn prompt(&self, ids: &[TokenId], logprobs: &[Logprobs], top: usize) -> impl Serialize {
        let positions = ids.iter().skip(1).zip(logprobs).map(move |(&id, logprobs)| {
            let best = logprobs.top().iter().take(top).copied().zip(1..);
            let listed = best.clone().any(|((other, _), _)| other == id);
            let own = (!listed).then_some(((id, logprobs.logprob()), logprobs.rank()));
            Some(Pairs(best.chain(own).map(move |((id, logprob), rank)| {
                (id, Ranked { logprob: number(logprob), rank, decoded_token: self.name(id) })
            })))
        });
        List(std::iter::once(()).map(|()| None).chain(positions))
    }
}

#[derive(Serialize)]
struct Entry<'a> {
    token: String,
    logprob: f64,
    bytes: Cow<'a, [u8]>,
}

#[derive(Serialize)]
struct Ranked {
    logprob: f64,
    rank: usize,
    decoded_token: String,
}

/// Widened, so that a client that reads doubles gets the exact value.
fn number(logprob: f32) -> f64 {
    logprob.max(FLOOR).into()
}
