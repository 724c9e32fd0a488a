//! What a batch's block tables must satisfy before any place in the cache is touched.

use crate::base::{Error, Result};
use crate::running::model::{Batch, KvLayout};

pub(super) fn check(batch: &Batch, layout: KvLayout) -> Result<()> {
    let (mut table, mut written) = (Vec::new(), Vec::new());
    for sequence in batch.sequences() {
        let new = sequence.positions();
        let needed = new.end.div_ceil(layout.block_size());
        let Some(blocks) = sequence.blocks().get(..needed) else {
            let expected = format_args!("at least {needed} blocks for {} positions", new.end);
            return Err(Error::shape("a block table", sequence.blocks().len(), expected));
        };
        if let Some(block) = blocks.iter().find(|&&block| block as usize >= layout.blocks()) {
            let expected = format_args!("one of the cache's {} blocks", layout.blocks());
            return Err(Error::invalid("block table", format_args!("block {block}"), expected));
        }
        blocks.clone_into(&mut table);
        check_distinct(&mut table, "distinct blocks in a sequence")?;
        written.extend_from_slice(&blocks[new.start / layout.block_size()..]);
    }
    check_distinct(&mut written, "one sequence to write to a block")
}

fn check_distinct(blocks: &mut [u32], expected: &str) -> Result<()> {
    blocks.sort_unstable();
    match blocks.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::invalid("block table", format_args!("block {} twice", pair[0]), expected)),
        None => Ok(()),
    }
}
