//! Stable places for requests.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::base::{Error, Result, unique};
use crate::rules::request::Request;
use crate::rules::state::RequestState;

/// A request's place in a [`Sampler`](crate::Sampler), from admission to release. After that, or in
/// another sampler, using it is an error, even when the place has a new request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    index: u32,
    generation: u64,
}

impl Slot {
    /// A number below `max_slots` that no other live slot has, for indexing the caller's own tables.
    pub fn index(&self) -> usize {
        self.index as usize
    }
}

#[derive(Default)]
pub(super) struct Place {
    /// Zero while the place is free.
    generation: u64,
    pub request: Option<Box<Request>>,
    /// The number of the last step that named the slot.
    step: u64,
    /// Whether the request failed in a step that had no outcomes, and none has told of it since.
    pub lost: bool,
    pub unread: Unread,
}

/// A request's part in the steps that have been collected and not read.
#[derive(Clone, Copy, Default)]
pub(super) struct Unread {
    pub rows: usize,
    /// Whether each of those rows gives it one token, unless it ends.
    pub predictable: bool,
    /// The number of the newest of those steps, and the request's row in it.
    pub newest: (u64, usize),
}

#[derive(Default)]
pub(super) struct Slots {
    places: Vec<Place>,
    /// The lowest goes first. The crate's own short-lived requests may take places past `max_slots`, and a caller
    /// must never get one of those.
    free: BinaryHeap<Reverse<u32>>,
    /// Requests that have left while unread steps name them. Their outcomes are worked out from these.
    pub departed: HashMap<Slot, Place>,
    #[expect(clippy::vec_box, reason = "requests move here from their places, by pointer")]
    lent: Vec<Box<Request>>,
}

impl Slots {
    pub fn live(&self) -> usize {
        self.places.len() - self.free.len()
    }

    pub fn insert(&mut self, request: Request) -> Slot {
        let Reverse(index) = self.free.pop().unwrap_or_else(|| {
            self.places.push(Place::default());
            Reverse(self.places.len() as u32 - 1)
        });
        let generation = unique();
        self.places[index as usize] =
            Place { generation, request: Some(Box::new(request)), ..Place::default() };
        Slot { index, generation }
    }

    /// Frees a slot. It returns the request, unless unread steps need it, which then stays in `departed`.
    pub fn remove(&mut self, slot: Slot) -> Result<Option<Box<Request>>> {
        let place = std::mem::take(self.place(slot)?);
        self.free.push(Reverse(slot.index));
        if place.unread.rows == 0 {
            return Ok(place.request);
        }
        self.departed.insert(slot, place);
        Ok(None)
    }

    /// Frees a slot and returns its state, which is a copy if unread steps need the request.
    pub fn release(&mut self, slot: Slot) -> Result<RequestState> {
        let state = self.remove(slot)?.map(|request| request.state);
        let copy = || Some(self.departed.get(&slot)?.request.as_ref()?.state.clone());
        let mut state = state.or_else(copy).ok_or_else(|| stale(slot))?;
        // Admission reserved room for a long output.
        state.tokens.shrink_to_fit();
        Ok(state)
    }

    pub fn get(&mut self, slot: Slot) -> Result<&mut Request> {
        self.place(slot)?.request.as_deref_mut().ok_or_else(|| stale(slot))
    }

    pub fn take_lost(&mut self, slot: Slot) -> bool {
        self.place(slot).is_ok_and(|place| std::mem::take(&mut place.lost))
    }

    /// Notes that `step` names `slot`, and says whether this is the first time.
    pub fn claim(&mut self, slot: Slot, step: u64) -> Result<bool> {
        Ok(std::mem::replace(&mut self.place(slot)?.step, step) != step)
    }

    /// Lends out the requests of live, distinct `slots` side by side, so that threads can each change
    /// their own. They come back after a panic too.
    pub fn lend<T>(&mut self, slots: &[Slot], work: impl FnOnce(&mut [Box<Request>]) -> T) -> T {
        self.lent.extend(slots.iter().filter_map(|slot| self.places[slot.index()].request.take()));
        let worked = catch_unwind(AssertUnwindSafe(|| work(&mut self.lent)));
        for (slot, request) in slots.iter().zip(self.lent.drain(..)) {
            self.places[slot.index()].request = Some(request);
        }
        worked.unwrap_or_else(|panic| resume_unwind(panic))
    }

    pub fn place(&mut self, slot: Slot) -> Result<&mut Place> {
        let place = self.places.get_mut(slot.index());
        place.filter(|place| place.generation == slot.generation).ok_or_else(|| stale(slot))
    }
}

fn stale(slot: Slot) -> Error {
    Error::StaleSlot { index: slot.index() }
}
