//! A model that computes nothing but is as strict about its paged cache as a real one, and a grammar
//! that is as strict about its state.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use logitguard::engine::Grammar;
use logitguard::model::{Batch, KvLayout, Model, ModelSpec, Sequence};
use logitguard::text::Vocabulary;
use logitguard::{BoxError, DegenerateTokens, Logits, ThinkingMarkers, TokenId};

/// Wide enough for a grammar mask of two words.
pub const VOCAB: usize = 40;
/// Rows are padded with NaN.
const STRIDE: usize = VOCAB + 3;
pub const CONTEXT: usize = 96;
/// The length of a degenerate run.
pub const RUN: usize = 4;

pub const EOS: TokenId = 0;
/// Declared degenerate, and invisible in text.
pub const PAD: TokenId = 1;
/// Declared degenerate, and visible in text.
pub const TILDE: TokenId = 2;
/// Its cache entry is NaN, and so is every row that reads it. It is never drawn.
pub const ROT: TokenId = 3;
/// The first of the six letters `a` to `f`, among which unscripted output mostly cycles.
pub const A: TokenId = 4;
pub const B: TokenId = 5;
pub const C: TokenId = 6;
pub const D: TokenId = 7;

#[rustfmt::skip]
const PIECES: [&[u8]; VOCAB] = [
    b"</s>", b"[PAD]", b"~", b"?!", b"a", b"b", b"c", b"d", b"e", b"f",
    b"-", b"a-b-c", b".\n", b"Tom", b"?", b":", b"[", b"PAD", b"]", b" ",
    b"\xE2", b"\x82", b"\xAC", b"\xE2\x82", b"\xFF", b"g", b"h", b"i", b"j", b"k",
    b"l", b"m", b"n", b"o", b"p", b"q", b"r", b"s", b"t", b"u",
];

pub fn vocabulary() -> Arc<Vocabulary> {
    Vocabulary::new(PIECES).with_special([EOS, PAD]).into()
}

/// The token with these bytes.
pub fn id(piece: impl AsRef<[u8]>) -> TokenId {
    PIECES.iter().position(|&known| known == piece.as_ref()).expect("a piece of the vocabulary") as TokenId
}

fn mix(hash: u64, value: u64) -> u64 {
    let mixed = (hash ^ value).wrapping_add(0x9E37_79B9_7F4A_7C15).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    (mixed ^ mixed >> 29).wrapping_mul(0x94D0_49BB_1331_11EB) ^ mixed >> 32
}

/// A scripted row of logits.
#[derive(Clone, Copy, Debug)]
pub enum Row {
    Token(TokenId),
    /// An even chance for each.
    Either(TokenId, TokenId),
    /// The token, with NaN in this many of the last logits.
    Nan(TokenId, usize),
    /// The token, with +inf in the last logit.
    Inf(TokenId),
}

/// A way for a whole forward pass to go wrong.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Error,
    Panic,
    ExtraRow,
    MissingRow,
    NarrowRows,
}

/// Like real keys and values, an entry depends on everything before it.
#[derive(Clone, Copy)]
struct Entry {
    token: TokenId,
    prefix_hash: u64,
}

type Rule = Box<dyn Fn(&[TokenId]) -> Option<Row> + Send>;

#[derive(Default)]
pub struct Scripted {
    rules: Vec<Rule>,
    block_size: usize,
    /// `None` is poison.
    cache: Vec<Option<Entry>>,
    logits: Vec<f32>,
    /// What the next forward pass does instead of its work.
    pub failure: Cell<Option<Failure>>,
    /// The positions of each sequence of each forward pass.
    pub passes: Vec<Vec<Range<usize>>>,
}

impl Scripted {
    pub fn new() -> Self {
        Self::default()
    }

    /// Has `rule` choose the row that follows a history.
    pub fn with_rule(mut self, rule: impl Fn(&[TokenId]) -> Option<Row> + Send + 'static) -> Self {
        self.rules.push(Box::new(rule));
        self
    }

    /// Answers `prompt` with `rows`, one for each position.
    pub fn with_rows(self, prompt: &[TokenId], rows: impl IntoIterator<Item = Row>) -> Self {
        let (prompt, rows) = (prompt.to_vec(), Vec::from_iter(rows));
        self.with_rule(move |history| rows.get(history.strip_prefix(&prompt[..])?.len()).copied())
    }

    pub fn saying(prompt: &[TokenId], answer: &[TokenId]) -> Self {
        Self::new().with_rows(prompt, answer.iter().map(|&token| Row::Token(token)))
    }

    fn place(&self, sequence: Sequence<'_>, position: usize) -> usize {
        sequence.blocks()[position / self.block_size] as usize * self.block_size + position % self.block_size
    }

    /// Poisons the rest of the block too: it holds rejected drafts, or the last owner's entries.
    fn write(&mut self, sequence: Sequence<'_>, position: usize, entry: Option<Entry>) {
        let place = self.place(sequence, position);
        self.cache[place..(place + 1).next_multiple_of(self.block_size)].fill(None);
        self.cache[place] = entry;
    }

    /// The first `len` tokens as the cache has them, and their hash.
    fn read(&self, sequence: Sequence<'_>, len: usize) -> (Vec<TokenId>, u64) {
        let mut hash = 0;
        let tokens = (0..len).map(|position| {
            let entry = self.cache[self.place(sequence, position)].expect("read a poisoned cache entry");
            assert_eq!(entry.prefix_hash, hash, "read a cache entry of another history");
            hash = mix(hash, entry.token.into());
            entry.token
        });
        (tokens.collect(), hash)
    }

    fn row(&self, history: &[TokenId], hash: u64) -> [f32; STRIDE] {
        let mut row = [f32::NAN; STRIDE];
        if history.contains(&ROT) {
            return row;
        }
        for (token, logit) in (0..).zip(&mut row[..VOCAB]) {
            *logit = (mix(hash, token) >> 40) as f32 / (1 << 23) as f32;
        }
        row[ROT as usize] = f32::NEG_INFINITY;
        let mut favour = |token: TokenId, logit| row[token as usize] = logit;
        match self.rules.iter().find_map(|rule| rule(history)) {
            Some(Row::Token(token)) => favour(token, 90.0),
            Some(Row::Either(one, other)) => [one, other].into_iter().for_each(|token| favour(token, 90.0)),
            Some(Row::Nan(token, count)) => {
                favour(token, 90.0);
                row[VOCAB - count..].fill(f32::NAN);
            }
            Some(Row::Inf(token)) => {
                favour(token, 90.0);
                row[VOCAB - 1] = f32::INFINITY;
            }
            // The next letter four times in five, so that drafts often come true and often do not.
            None if hash % 5 >= 1 => favour(A + (history[history.len() - 1] + 3) % 6, 7.0),
            None => favour(A + (hash >> 8) as TokenId % 6, 7.0),
        }
        row
    }
}

impl Model for Scripted {
    fn spec(&self) -> ModelSpec {
        let declared = DegenerateTokens::new([PAD, TILDE]).unwrap().with_run_length(RUN).unwrap();
        ModelSpec::new(VOCAB, CONTEXT)
            .with_eos_token_ids([EOS])
            .with_degenerate_tokens(declared)
            .with_thinking_markers(
                ThinkingMarkers::new([B, C], [id("h")]).with_forced_end([id("g"), id("h")]),
            )
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        (self.block_size, self.cache) = (layout.block_size(), vec![None; layout.tokens()]);
        Ok(())
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        self.passes.push(batch.sequences().map(|sequence| sequence.positions()).collect());
        if let Some(failure) = self.failure.take() {
            for sequence in batch.sequences() {
                sequence.positions().for_each(|position| self.write(sequence, position, None));
            }
            let (rows, stride) = match failure {
                Failure::Error => return Err("scripted error".into()),
                Failure::Panic => panic!("scripted panic"),
                Failure::ExtraRow => (batch.logit_rows() + 1, STRIDE),
                Failure::MissingRow => (batch.logit_rows() - 1, STRIDE),
                Failure::NarrowRows => (batch.logit_rows(), VOCAB - 1),
            };
            self.logits = vec![0.0; rows * stride];
            return Ok(Logits::new(&self.logits, stride)?);
        }
        // Every write comes before the reads for logits, so that two owners of a block clash.
        for sequence in batch.sequences() {
            let (_, mut prefix_hash) = self.read(sequence, sequence.positions().start);
            for (position, &token) in sequence.positions().zip(sequence.token_ids()) {
                self.write(sequence, position, Some(Entry { token, prefix_hash }));
                prefix_hash = mix(prefix_hash, token.into());
            }
        }
        self.logits.clear();
        for sequence in batch.sequences() {
            let end = sequence.positions().end;
            for len in end + 1 - sequence.logit_rows()..=end {
                let (history, hash) = self.read(sequence, len);
                self.logits.extend(self.row(&history, hash));
            }
        }
        Ok(Logits::new(&self.logits, STRIDE)?)
    }
}

/// Allows about three tokens in four, and others after every token.
#[derive(Clone, Default)]
pub struct Shifting(Vec<TokenId>);

impl Shifting {
    pub fn allows(output: &[TokenId], token: TokenId) -> bool {
        let hash = output.iter().fold(1, |hash, &token| mix(hash, token.into()));
        mix(hash, token.into()) >> 62 > 0
    }
}

impl Grammar for Shifting {
    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<(), BoxError> {
        assert!(mask.iter().all(|&word| word == 0), "the mask starts out clear");
        for token in (0..VOCAB).filter(|&token| Self::allows(&self.0, token as TokenId)) {
            mask[token / 32] |= 1 << (token % 32);
        }
        Ok(())
    }

    fn accept(&mut self, token: TokenId) -> Result<(), BoxError> {
        assert!(Self::allows(&self.0, token), "the mask forbade {token}");
        self.0.push(token);
        Ok(())
    }

    fn rollback(&mut self, tokens: usize) -> Result<(), BoxError> {
        self.0.truncate(self.0.len() - tokens);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Grammar> {
        Box::new(self.clone())
    }
}
