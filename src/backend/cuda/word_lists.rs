//! A request's bad words and stop words in device memory. They can take megabytes, so all the sequences that
//! share them on the host share one block here too.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::layout::Image;
use crate::base::{Result, TokenId};
use crate::cuda::arena::{Arena, Block};
use crate::cuda::sys;
use crate::rules::params::{SamplingParams, StopScope, StopWord};

/// What a request's head needs to find its words. The default has none.
#[derive(Clone, Copy, Default)]
pub(super) struct Words {
    /// The addresses of the two lists on the host.
    key: (usize, usize),
    pub address: u64,
    pub bad: sys::logitguard_list,
    pub stop: sys::logitguard_list,
}

struct Uploaded {
    words: Words,
    block: Block,
    users: usize,
    /// Keeps other lists from getting the addresses in the key.
    _lists: (Arc<[Vec<TokenId>]>, Arc<[StopWord]>),
}

#[derive(Default)]
pub(super) struct WordLists(HashMap<(usize, usize), Uploaded>);

impl WordLists {
    /// The words of `params`, which are uploaded unless they are there already.
    pub fn take(&mut self, arena: &mut Arena, params: &SamplingParams) -> Result<Words> {
        let (bad, stop) = (params.bad_words(), params.stop_words());
        if bad.is_empty() && stop.is_empty() {
            return Ok(Words::default());
        }
        let key = (bad.as_ptr().addr(), stop.as_ptr().addr());
        let uploaded = match self.0.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mut image = Image::default();
                let bad = list(&mut image, bad.iter().map(|word| (&word[..], StopScope::GeneratedOnly)));
                let stop = list(&mut image, stop.iter().map(|word| (word.token_ids(), word.scope())));
                let block = arena.take_filled(4 * image.0.len(), &[(0, &image.0)])?;
                let words = Words { key, address: block.address(), bad, stop };
                entry.insert(Uploaded { words, block, users: 0, _lists: params.shared_words() })
            }
        };
        uploaded.users += 1;
        Ok(uploaded.words)
    }

    /// Undoes one [`take`](Self::take). The last frees the block, after the steps queued so far.
    pub fn give_back(&mut self, arena: &mut Arena, words: Words) {
        if let Entry::Occupied(mut entry) = self.0.entry(words.key) {
            entry.get_mut().users -= 1;
            if entry.get().users == 0 {
                arena.give_back(entry.remove().block);
            }
        }
    }
}

fn list<'a>(
    image: &mut Image,
    words: impl Iterator<Item = (&'a [TokenId], StopScope)>,
) -> sys::logitguard_list {
    let word = |(tokens, scope)| sys::logitguard_word {
        tokens: image.list(tokens),
        generated_only: u32::from(scope == StopScope::GeneratedOnly),
    };
    let words: Vec<_> = words.map(word).collect();
    image.list(&words)
}
