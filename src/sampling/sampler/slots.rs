//! Stable places for requests.

use std::collections::HashMap;

use super::unread::Unread;
use crate::base::{Error, Result, unique};
use crate::rules::request::Request;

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
struct Place {
    /// Zero while the place is free.
    generation: u64,
    request: Option<Box<Request>>,
    /// The last step that named the slot.
    step: u64,
    /// Whether the request failed in a step that had no outcomes, and none has told of it since.
    lost: bool,
    unread: Unread,
}

#[derive(Default)]
pub(super) struct Slots {
    places: Vec<Place>,
    free: Vec<u32>,
    /// Discarded requests that unread steps still name. Their outcomes are worked out from them.
    discarded: HashMap<Slot, Place>,
}

impl Slots {
    pub fn live(&self) -> usize {
        self.places.len() - self.free.len()
    }

    pub fn insert(&mut self, request: Request) -> Slot {
        let index = self.free.pop().unwrap_or_else(|| {
            self.places.push(Place::default());
            self.places.len() as u32 - 1
        });
        let generation = unique();
        self.places[index as usize] =
            Place { generation, request: Some(Box::new(request)), ..Place::default() };
        Slot { index, generation }
    }

    pub fn remove(&mut self, slot: Slot) -> Result<Box<Request>> {
        let request = std::mem::take(self.place(slot)?).request.ok_or_else(|| stale(slot))?;
        self.free.push(slot.index);
        Ok(request)
    }

    /// As [`remove`](Self::remove), but keeps the request aside until its steps have been read.
    pub fn discard(&mut self, slot: Slot) -> Result<()> {
        let place = std::mem::take(self.place(slot)?);
        self.free.push(slot.index);
        if place.unread.steps > 0 {
            self.discarded.insert(slot, place);
        }
        Ok(())
    }

    /// The request that an unread step names, unless it has been released.
    #[cfg(feature = "cuda")]
    pub fn awaited(&mut self, slot: Slot) -> Option<&mut Request> {
        match self.discarded.contains_key(&slot) {
            true => self.discarded.get_mut(&slot)?.request.as_deref_mut(),
            false => self.get(slot).ok(),
        }
    }

    /// Notes that a step which names `slot` has been read.
    #[cfg(feature = "cuda")]
    pub fn note_read(&mut self, slot: Slot) {
        if let Some(unread) = self.unread(slot) {
            unread.steps -= 1;
        } else if let Some(mut place) = self.discarded.remove(&slot) {
            place.unread.steps -= 1;
            self.discarded.extend((place.unread.steps > 0).then_some((slot, place)));
        }
    }

    pub fn get(&mut self, slot: Slot) -> Result<&mut Request> {
        self.place(slot)?.request.as_deref_mut().ok_or_else(|| stale(slot))
    }

    /// The request in the slot with this index.
    #[cfg(feature = "cuda")]
    pub fn at(&self, index: usize) -> Option<&Request> {
        self.places.get(index)?.request.as_deref()
    }

    pub fn unread(&mut self, slot: Slot) -> Option<&mut Unread> {
        Some(&mut self.place(slot).ok()?.unread)
    }

    #[cfg(feature = "cuda")]
    pub fn mark_lost(&mut self, slot: Slot) {
        self.place(slot).into_iter().for_each(|place| place.lost = true);
    }

    pub fn take_lost(&mut self, slot: Slot) -> bool {
        self.place(slot).is_ok_and(|place| std::mem::take(&mut place.lost))
    }

    /// Notes that `step` names `slot`, and says whether this is the first time.
    pub fn claim(&mut self, slot: Slot, step: u64) -> Result<bool> {
        Ok(std::mem::replace(&mut self.place(slot)?.step, step) != step)
    }

    /// Lends out the requests of live, distinct `slots` side by side in `scratch`, so that threads
    /// can each change their own.
    #[expect(clippy::vec_box, reason = "moving a pointer out of its place is cheap")]
    pub fn lend(
        &mut self,
        slots: &[Slot],
        scratch: &mut Vec<Box<Request>>,
        work: impl FnOnce(&mut [Box<Request>]),
    ) {
        scratch.extend(slots.iter().filter_map(|slot| self.places[slot.index()].request.take()));
        work(scratch);
        for (slot, request) in slots.iter().zip(scratch.drain(..)) {
            self.places[slot.index()].request = Some(request);
        }
    }

    fn place(&mut self, slot: Slot) -> Result<&mut Place> {
        let place = self.places.get_mut(slot.index());
        place.filter(|place| place.generation == slot.generation).ok_or_else(|| stale(slot))
    }
}

fn stale(slot: Slot) -> Error {
    Error::StaleSlot { index: slot.index() }
}
