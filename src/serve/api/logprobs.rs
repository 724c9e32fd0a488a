//! Logprobs in the layouts of the OpenAI APIs and of vLLM.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::fields::Fields;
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
            partial.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"))
        })
    }

    /// One object for each token, as on Chat Completions and Responses.
    pub fn entries(&self, ids: &[TokenId], logprobs: &[Logprobs]) -> Value {
        let entry = |id, logprob| json!({"token": self.name(id), "logprob": number(logprob), "bytes": self.bytes(id)});
        let with_top = |(&id, logprobs): (&TokenId, &Logprobs)| {
            let mut sampled = entry(id, logprobs.logprob());
            sampled["top_logprobs"] =
                logprobs.top().iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            sampled
        };
        ids.iter().zip(logprobs).map(with_top).collect()
    }

    /// Parallel lists, as on Completions. `offset` counts the characters of the tokens so far.
    pub fn columns<'a>(
        &self,
        tokens: impl Iterator<Item = (TokenId, Option<&'a Logprobs>)>,
        top: usize,
        offset: &mut usize,
    ) -> Value {
        let (mut names, mut sampled, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
        for (id, logprobs) in tokens {
            names.push(self.name(id));
            sampled.push(logprobs.map(|logprobs| number(logprobs.logprob())));
            tops.push(logprobs.map(|logprobs| {
                let best = logprobs.top().iter().take(top).copied().chain([(id, logprobs.logprob())]);
                best.map(|(id, logprob)| (self.name(id), number(logprob))).collect::<Map<_, _>>()
            }));
            offsets.push(*offset);
            // Each character is counted at its first byte.
            *offset += self.bytes(id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
        }
        json!({"tokens": names, "token_logprobs": sampled, "top_logprobs": tops, "text_offset": offsets})
    }

    /// vLLM's `prompt_logprobs`: null for the first token, then a map by id for each other.
    pub fn prompt(&self, ids: &[TokenId], logprobs: &[Logprobs], top: usize) -> Value {
        let position = |(&id, logprobs): (&TokenId, &Logprobs)| {
            let best = logprobs.top().iter().take(top).copied().zip(1..);
            let entries =
                best.chain([((id, logprobs.logprob()), logprobs.rank())]).map(|((id, logprob), rank)| {
                    (
                        id.to_string(),
                        json!({"logprob": number(logprob), "rank": rank, "decoded_token": self.name(id)}),
                    )
                });
            Value::Object(entries.collect())
        };
        std::iter::once(Value::Null).chain(ids.iter().skip(1).zip(logprobs).map(position)).collect()
    }
}

fn number(logprob: f32) -> Value {
    logprob.max(FLOOR).into()
}
