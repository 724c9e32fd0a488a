//! `allowed_token_ids`. The list may have a million ids, so its bit set is made once, and not at each admission.

use std::sync::Arc;

use super::shared_list::SharedList;
use crate::base::TokenId;
use crate::base::limits::MAX_VOCAB_SIZE;
use crate::rules::masks::{GROUP, set_bit};

#[derive(Clone, PartialEq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(from = "Vec<TokenId>", into = "Vec<TokenId>")
)]
pub(crate) struct AllowList {
    pub ids: SharedList<TokenId>,
    /// It reaches only as far as the greatest id, and is empty if no vocabulary has that.
    pub bits: Arc<[u64]>,
}

impl From<Vec<TokenId>> for AllowList {
    fn from(ids: Vec<TokenId>) -> Self {
        let (ids, mut bits) = (SharedList::from(ids), Vec::new());
        if ids.least_vocab_size <= MAX_VOCAB_SIZE as u64 {
            bits.resize((ids.least_vocab_size as usize).div_ceil(GROUP), 0);
            ids.iter().for_each(|&id| set_bit(&mut bits, id));
        }
        Self { ids, bits: bits.into() }
    }
}

impl From<AllowList> for Vec<TokenId> {
    fn from(list: AllowList) -> Self {
        list.ids.into()
    }
}

impl std::fmt::Debug for AllowList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.ids.fmt(f)
    }
}
