//! The rows that `scripts/record-rows` has written.

use std::error::Error;
use std::path::Path;

use logitguard::{Logits, RequestState, Sampler, SamplerConfig, SamplingParams, TokenId};

pub struct Recorded {
    pub rows: Vec<Vec<f32>>,
    /// The ids of the text that the rows are of.
    pub history: Vec<TokenId>,
}

impl Recorded {
    pub fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        let bytes = std::fs::read(path).map_err(|error| {
            format!("cannot read {}: {error}; scripts/record-rows writes it", path.display())
        })?;
        let file = safetensors::SafeTensors::deserialize(&bytes)?;
        let (logits, history) = (file.tensor("logits")?, file.tensor("history")?);
        let values = Vec::from_iter(logits.data().as_chunks().0.iter().copied().map(f32::from_le_bytes));
        Ok(Self {
            rows: values.chunks_exact(logits.shape()[1]).map(Vec::from).collect(),
            history: history.data().as_chunks().0.iter().copied().map(TokenId::from_le_bytes).collect(),
        })
    }

    /// The whole public call, guard on and on one thread, from the index of a row to its token. The text stands as
    /// the output so far.
    pub fn stepper(&self, params: SamplingParams) -> logitguard::Result<impl FnMut(usize) -> TokenId> {
        let width = self.rows[0].len();
        let mut sampler = Sampler::cpu(SamplerConfig::new(width))?;
        let state = RequestState::new(params.with_seed(1), &[0]).with_output(&self.history);
        let (mut slot, mut steps) = (sampler.resume(&state)?, 0);
        Ok(move |row: usize| {
            let ticket = sampler.submit(Logits::new(&self.rows[row], width).unwrap(), &[slot]).unwrap();
            let token = sampler.wait(ticket).unwrap().next().unwrap().tokens().unwrap()[0];
            steps += 1;
            // The history stays short, and the draws do not repeat, however long the benchmark runs.
            if steps % 257 == 0 {
                sampler.discard(slot).unwrap();
                slot = sampler.resume(&state.clone().with_child_index(steps)).unwrap();
            }
            token
        })
    }
}
