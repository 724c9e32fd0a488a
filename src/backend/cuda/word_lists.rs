//! A request's bad words, stop words and breakers in device memory. They can take megabytes, so all the sequences that
//! share them on the host share one block here too.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::layout::Image;
use crate::base::{Result, TokenId};
use crate::cuda::arena::{Arena, Block};
use crate::cuda::sys;
use crate::rules::params::{SamplingParams, StopScope};

/// What a request's head needs to find its words. The default has none.
#[derive(Clone, Copy, Default)]
pub(super) struct Words {
    /// The addresses of the three lists on the host.
    key: [usize; 3],
    pub address: u64,
    pub bad: sys::logitguard_list,
    pub stop: sys::logitguard_list,
    pub single_breakers: sys::logitguard_list,
    pub longer_breakers: sys::logitguard_list,
}

struct Uploaded {
    words: Words,
    block: Block,
    users: usize,
    /// Keeps other lists from getting the addresses in the key.
    _params: SamplingParams,
}

#[derive(Default)]
pub(super) struct WordLists(HashMap<[usize; 3], Uploaded>);

impl WordLists {
    /// The words of `params`, which are uploaded unless they are there already.
    pub fn take(&mut self, arena: &mut Arena, params: &SamplingParams) -> Result<Words> {
        let (bad, stop) = (params.bad_words(), params.stop_words());
        let breakers = params.breakers().filter(|it| params.has_dry() && !it.ids.is_empty());
        if bad.is_empty() && stop.is_empty() && breakers.is_none() {
            return Ok(Words::default());
        }
        let key =
            [bad.as_ptr().addr(), stop.as_ptr().addr(), breakers.map_or(0, |it| it.ids.as_ptr().addr())];
        let uploaded = match self.0.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mut image = Image::default();
                let bad = list(&mut image, bad.iter().map(|word| (&word[..], StopScope::GeneratedOnly)));
                let stop = list(&mut image, stop.iter().map(|word| (word.token_ids(), word.scope())));
                let of_length = |is_single: bool| {
                    breakers
                        .iter()
                        .flat_map(|it| it.indexed())
                        .filter(move |word| (word.len() == 1) == is_single)
                };
                let single_breakers = image.list(&bit_set(of_length(true).map(|word| word[0])));
                let longer_breakers =
                    list(&mut image, of_length(false).map(|word| (word, StopScope::Spanning)));
                let block = arena.take_filled(4 * image.0.len(), &[(0, &image.0)])?;
                let words =
                    Words { key, address: block.address(), bad, stop, single_breakers, longer_breakers };
                entry.insert(Uploaded { words, block, users: 0, _params: params.clone() })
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

/// It reaches only as far as the greatest id.
fn bit_set(ids: impl Iterator<Item = TokenId>) -> Vec<u32> {
    let mut words = Vec::new();
    for id in ids {
        words.resize(words.len().max(id as usize / 32 + 1), 0);
        words[id as usize / 32] |= 1 << (id % 32);
    }
    words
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
