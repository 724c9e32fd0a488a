//! A communicator for ranks that are threads of one process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};

use super::Communicator;
use crate::base::BoxError;

/// One rank of a group of threads. Once a rank has been dropped or has timed out, every later exchange fails.
#[derive(Debug)]
pub struct Threads {
    rank: usize,
    exchanges: usize,
    timeout: Duration,
    group: Arc<Group>,
}

#[derive(Debug)]
struct Group {
    /// Each rank's message, for even and for odd exchanges. A rank cannot get two exchanges ahead of a reader.
    messages: Vec<[RwLock<Vec<u8>>; 2]>,
    /// The messages that have been sent, and whether the group has broken up.
    state: Mutex<(usize, bool)>,
    changed: Condvar,
}

impl Threads {
    /// A communicator for each of `ranks` threads, in order.
    pub fn group(ranks: usize) -> Vec<Self> {
        let messages = Vec::from_iter((0..ranks).map(|_| Default::default()));
        let group = Arc::new(Group { messages, state: Mutex::default(), changed: Condvar::new() });
        let member =
            |rank| Self { rank, exchanges: 0, timeout: Duration::from_secs(60), group: Arc::clone(&group) };
        (0..ranks).map(member).collect()
    }

    settings! {
        /// How long an exchange waits for the other ranks. Default: 60 s.
        timeout, with_timeout: Duration;
    }

    fn break_up(&self) {
        self.group.state.lock().1 = true;
        self.group.changed.notify_all();
    }

    /// Counts this rank's message in, and waits until `sent` messages have been.
    fn meet(&self, sent: usize) -> Result<(), &'static str> {
        let mut state = self.group.state.lock();
        state.0 += usize::from(!state.1);
        if state.0 == sent {
            self.group.changed.notify_all();
        }
        self.group.changed.wait_while_for(&mut state, |state| state.0 < sent && !state.1, self.timeout);
        match *state {
            (count, _) if count >= sent => Ok(()),
            (_, true) => Err("another rank has left"),
            (_, false) => Err("another rank did not come in time"),
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.break_up();
    }
}

impl Communicator for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.group.messages.len()
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.exchanges += 1;
        let turn = self.exchanges % 2;
        own.clone_into(&mut self.group.messages[self.rank][turn].write());
        self.meet(self.exchanges * self.ranks()).inspect_err(|_| self.break_up())?;
        for (rank, messages) in self.group.messages.iter().enumerate() {
            let message = messages[turn].read();
            let place = all
                .get_mut(rank * own.len()..(rank + 1) * own.len())
                .ok_or("there is no room for every message")?;
            if message.len() != own.len() {
                return Err(
                    format!("rank {rank} sent {} bytes, and this one {}", message.len(), own.len()).into()
                );
            }
            place.copy_from_slice(&message);
        }
        Ok(())
    }
}
