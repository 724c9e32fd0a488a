//! Turns a pipeline's outputs into hashes. The bytes that are hashed are part of the file format.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::generating::engine::Choice;

/// SHA-256 in lower-case hexadecimal, by the name of the output.
pub(super) type Hashes = BTreeMap<String, String>;

/// Takes the outputs of one case. Each call appends to the named output, so its hash does not depend
/// on how it was chunked.
#[derive(Debug)]
pub struct Outputs(BTreeMap<String, Output>);

#[derive(Debug, Default)]
struct Output {
    hasher: Sha256,
    has_bytes: bool,
}

impl Output {
    fn push(&mut self, bytes: &[u8]) {
        self.has_bytes |= !bytes.is_empty();
        self.hasher.update(bytes);
    }
}

impl Outputs {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Appends bytes.
    pub fn push_bytes(&mut self, name: &str, bytes: &[u8]) {
        self.output(name).push(bytes);
    }

    /// Appends text as UTF-8, with nothing stripped or normalised.
    pub fn push_text(&mut self, name: &str, text: &str) {
        self.push_bytes(name, text.as_bytes());
    }

    /// Appends audio samples, or any other floats, as their little-endian bits.
    pub fn push_samples(&mut self, name: &str, samples: &[f32]) {
        let output = self.output(name);
        samples.iter().for_each(|sample| output.push(&sample.to_le_bytes()));
    }

    /// Appends little-endian 32-bit words for each token that has logprobs: its id, its logprob's bits,
    /// its rank, the number of best tokens, and each of those as an id and a logprob's bits.
    pub fn push_logprobs(&mut self, name: &str, choice: &Choice) {
        let output = self.output(name);
        for (&token, logprobs) in choice.token_ids.iter().zip(&choice.logprobs) {
            let head =
                [token, logprobs.logprob().to_bits(), logprobs.rank() as u32, logprobs.top().len() as u32];
            let top = logprobs.top().iter().flat_map(|&(id, logprob)| [id, logprob.to_bits()]);
            head.into_iter().chain(top).for_each(|word| output.push(&word.to_le_bytes()));
        }
    }

    fn output(&mut self, name: &str) -> &mut Output {
        self.0.entry(name.to_owned()).or_default()
    }

    /// An empty output is an error because its hash is a constant: a broken pipeline that outputs
    /// nothing would pass every check.
    pub(super) fn finish(mut self, declared: &[String]) -> Result<Hashes, String> {
        let (mut hashes, mut faults) = (Hashes::new(), Vec::new());
        for name in declared {
            match self.0.remove(name) {
                None => faults.push(format!("output {name:?} is missing")),
                Some(Output { has_bytes: false, .. }) => faults.push(format!("output {name:?} is empty")),
                Some(Output { hasher, .. }) => {
                    let hex = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
                    hashes.insert(name.clone(), hex);
                }
            }
        }
        faults.extend(self.0.keys().map(|name| format!("output {name:?} is not declared in the suite")));
        if faults.is_empty() { Ok(hashes) } else { Err(faults.join("; ")) }
    }
}
