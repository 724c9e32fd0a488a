//! The blocks of the KV cache, counted by reference so that a request's sequences can share its prompt.

use crate::running::model::KvLayout;

pub(super) struct Blocks {
    layout: KvLayout,
    /// Holders of each block that has ever been used. Freed blocks are reused first, so that the
    /// model touches no more memory than it must.
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Blocks {
    pub fn new(layout: KvLayout) -> Self {
        Self { layout, holders: Vec::new(), free: Vec::new() }
    }

    pub fn free(&self) -> usize {
        self.free.len() + self.layout.blocks() - self.holders.len()
    }

    /// The most positions that a table of `blocks` blocks could grow to hold.
    pub fn reach(&self, blocks: usize) -> usize {
        (blocks + self.free()) * self.layout.block_size()
    }

    /// Grows `table` to hold `positions`, which are within its [`reach`](Self::reach).
    pub fn grow(&mut self, table: &mut Vec<u32>, positions: usize) {
        while table.len() * self.layout.block_size() < positions {
            let block = self.free.pop().unwrap_or_else(|| {
                self.holders.push(0);
                self.holders.len() as u32 - 1
            });
            self.holders[block as usize] = 1;
            table.push(block);
        }
    }

    pub fn share(&mut self, blocks: &[u32]) -> Vec<u32> {
        blocks.iter().for_each(|&block| self.holders[block as usize] += 1);
        blocks.to_vec()
    }

    pub fn release(&mut self, table: Vec<u32>) {
        for block in table.into_iter().rev() {
            self.holders[block as usize] -= 1;
            if self.holders[block as usize] == 0 {
                self.free.push(block);
            }
        }
    }
}
