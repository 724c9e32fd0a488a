//! Constrained output.

use crate::base::{BoxError, TokenId, contained};
use crate::running::runner::MaskRequest;

/// A constraint on the output, such as an llguidance matcher. An error or a panic in any method
/// fails its request, and no other.
///
/// An error that only a draft leads to counts only if the output gets there. The engine rolls back
/// and goes on, so a call that returns an error must leave the state as it was, or fail the rollback.
///
/// ```
/// # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
/// # use toy::Counting;
/// use logitguard::engine::{Engine, EngineConfig, Grammar, Request};
/// use logitguard::{BoxError, SamplingParams, TokenId};
///
/// /// Allows only token 2, so it has no state to move or to take back.
/// struct Twos;
///
/// impl Grammar for Twos {
///     fn fill_mask(&mut self, mask: &mut [u32]) -> Result<(), BoxError> {
///         mask[0] = 1 << 2;
///         Ok(())
///     }
///     fn accept(&mut self, _: TokenId) -> Result<(), BoxError> { Ok(()) }
///     fn rollback(&mut self, _: usize) -> Result<(), BoxError> { Ok(()) }
///     fn fork(&self) -> Box<dyn Grammar> { Box::new(Twos) }
/// }
///
/// let mut engine = Engine::new(Counting::default(), EngineConfig::new())?;
/// let grammar: Box<dyn Grammar> = Box::new(Twos);
/// let request = Request::new([0], SamplingParams::new().with_max_tokens(3)).with_grammar(grammar);
/// let handle = engine.submit(request)?;
/// assert_eq!(engine.wait(&handle)?.choices[0].token_ids, [2, 2, 2]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
pub trait Grammar: Send {
    /// Sets the bit of each token that may come next. `mask` starts out clear, in the layout of
    /// [`GrammarMasks`](crate::GrammarMasks). Where the output may end, it must allow EOS.
    ///
    /// # Errors
    /// Whatever keeps the grammar from going on.
    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<(), BoxError>;

    /// Moves past a token that the last mask allowed. That can be EOS, if the request has `ignore_eos`.
    ///
    /// # Errors
    /// Whatever keeps the grammar from going on.
    fn accept(&mut self, token: TokenId) -> Result<(), BoxError>;

    /// Takes back the last `tokens` tokens. It is called only when the engine drafts.
    ///
    /// # Errors
    /// Whatever keeps the grammar from going on.
    fn rollback(&mut self, tokens: usize) -> Result<(), BoxError>;

    /// A copy in the same state, for each further sequence of a request.
    fn fork(&self) -> Box<dyn Grammar>;
}

impl<G: Grammar + ?Sized> Grammar for Box<G> {
    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<(), BoxError> {
        (**self).fill_mask(mask)
    }

    fn accept(&mut self, token: TokenId) -> Result<(), BoxError> {
        (**self).accept(token)
    }

    fn rollback(&mut self, tokens: usize) -> Result<(), BoxError> {
        (**self).rollback(tokens)
    }

    fn fork(&self) -> Box<dyn Grammar> {
        (**self).fork()
    }
}

/// A grammar, and how much of its sequence's output it has accepted.
pub(super) struct Constraint {
    grammar: Box<dyn Grammar>,
    accepted: usize,
    /// An error met among the last drafts, and the length of output at which it counts.
    deferred: Option<(usize, String)>,
}

impl Constraint {
    pub fn new(grammar: Box<dyn Grammar>) -> Self {
        Self { grammar, accepted: 0, deferred: None }
    }

    /// Fills the mask of each row of a span. The row after a draft needs the grammar's state after that
    /// draft, so the grammar catches up with the output, accepts the drafts one by one, and is then rolled
    /// back.
    pub fn fill(&mut self, mut request: MaskRequest<'_>) -> Result<(), BoxError> {
        self.deferred = None;
        contained(|| {
            for &token in &request.output()[self.accepted..] {
                self.grammar.accept(token)?;
                self.accepted += 1;
            }
            let (drafts, mut walked) = (request.drafts(), 0);
            let mut masks = request.masks();
            let Some(mut last) = masks.next() else { return Ok(()) };
            self.grammar.fill_mask(last)?;
            for (row, (&draft, mask)) in (1..).zip(drafts.iter().zip(masks)) {
                if last[draft as usize / 32] >> (draft % 32) & 1 == 0 {
                    break;
                }
                let accepted = self.grammar.accept(draft).inspect(|()| walked += 1);
                if let Err(error) = accepted.and_then(|()| self.grammar.fill_mask(mask)) {
                    // An empty mask faults its row, but only if every draft before it comes true.
                    mask.fill(0);
                    self.deferred = Some((self.accepted + row, error.to_string()));
                    break;
                }
                last = mask;
            }
            if walked > 0 { self.grammar.rollback(walked) } else { Ok(()) }
        })
    }

    /// The error that emptied the mask after `generated` tokens, if one did.
    pub fn error_at(&mut self, generated: usize) -> Option<String> {
        self.deferred.take_if(|(at, _)| *at == generated).map(|(_, error)| error)
    }
}
