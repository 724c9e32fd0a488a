use logitguard::model::{Batch, Model, ModelSpec};
use logitguard::{BoxError, Logits};

/// Counts up from its last token to 7, which is EOS. It needs no cache.
#[derive(Default)]
pub struct Counting {
    rows: Vec<f32>,
}

impl Model for Counting {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(8, 64).with_eos_token_ids([7])
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        self.rows.clear();
        for sequence in batch.sequences() {
            let tokens = sequence.token_ids();
            for &token in &tokens[tokens.len() - sequence.logit_rows()..] {
                self.rows.extend((0..8).map(|id| if id == token + 1 { 9.0 } else { 0.0 }));
            }
        }
        Ok(Logits::new(&self.rows, 8)?)
    }
}
