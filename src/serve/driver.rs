//! The engine's thread: it takes commands, steps the engine, and sends each step's events to their jobs.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Shared;
use super::job::{Job, Outbox, shutting_down};
use crate::base::Error;
use crate::generating::engine::{Engine, Event, Request, RequestError, RequestHandle, RequestId};
use crate::rules::end::Blame;
use crate::running::health::Health;
use crate::running::model::Model;
use crate::wire::Failure;

/// Commands between two steps, so that a flood of them cannot starve the open requests.
const COMMANDS_PER_STEP: usize = 256;

pub(super) enum Command {
    Submit(Job),
    ResetHealth(oneshot::Sender<Result<(), Failure>>),
    Drain,
}

/// A job that the engine is running.
struct Open {
    handles: Vec<RequestHandle>,
    unfinished: usize,
    /// Sequences for each prompt.
    n: usize,
    /// Whether it biases or restricts tokens. A degenerate run is then its own doing, and not worth a retry.
    steered: bool,
    outbox: Outbox,
}

struct Driver<'a, M> {
    engine: &'a mut Engine<M>,
    shared: &'a Shared,
    /// By the id of the first request. A job's requests are submitted in a row and ids only grow, so
    /// each belongs to the last job at or below its id.
    jobs: BTreeMap<RequestId, Open>,
    draining_since: Option<Instant>,
}

/// Returns after `Command::Drain`, once the open jobs have finished or their time is up.
pub(super) fn run<M: Model>(engine: &mut Engine<M>, shared: &Shared, commands: Receiver<Command>) {
    let mut driver = Driver { engine, shared, jobs: BTreeMap::new(), draining_since: None };
    while !driver.is_drained() {
        if !driver.engine.has_work()
            && let Ok(command) =
                commands.recv_timeout(driver.engine.next_canary_in().unwrap_or(Duration::MAX))
        {
            driver.obey(command);
        }
        commands.try_iter().take(COMMANDS_PER_STEP).for_each(|command| driver.obey(command));
        driver.step();
    }
    while let Some((&key, _)) = driver.jobs.first_key_value() {
        driver.fail(key, shutting_down());
    }
}

impl<M: Model> Driver<'_, M> {
    fn is_drained(&self) -> bool {
        let limit = self.shared.server.drain_time;
        self.draining_since.is_some_and(|since| self.jobs.is_empty() || since.elapsed() >= limit)
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(Job { requests, admitted, outbox }) => {
                let _ = admitted.send(self.submit(requests, outbox));
            }
            Command::ResetHealth(reply) => {
                let result = self.reset_health().map_err(Failure::from);
                self.publish_health();
                let _ = reply.send(result);
            }
            Command::Drain => {
                self.shared.draining.store(true, Ordering::Relaxed);
                self.draining_since = Some(Instant::now());
                tracing::info!(open_requests = self.jobs.len(), "draining");
            }
        }
    }

    /// A reset needs a slot to warm up in. An unhealthy engine has failed its requests, so one without a free
    /// slot is at worst suspect, and a canary settles that.
    fn reset_health(&mut self) -> Result<(), Error> {
        match self.engine.reset_health() {
            Err(Error::SlotsFull { .. }) => {}
            result => return result,
        }
        let events = self.engine.check_health();
        self.report(events);
        match self.engine.health() {
            Health::Unhealthy(reason) => Err(Error::Unhealthy(reason.clone())),
            Health::Healthy | Health::Suspect(_) => Ok(()),
        }
    }

    fn submit(&mut self, requests: Vec<Request>, outbox: Outbox) -> Result<(), Failure> {
        if self.draining_since.is_some() {
            return Err(shutting_down());
        }
        let Some(first) = requests.first() else { return Ok(()) };
        let steered = first.params().logit_bias().len() > 0 || first.params().allowed_token_ids().is_some();
        let mut open =
            Open { handles: Vec::new(), unfinished: requests.len(), n: first.n(), steered, outbox };
        for request in requests {
            match self.engine.submit(request) {
                Ok(handle) => open.handles.push(handle),
                Err(error) => {
                    self.cancel(&open);
                    return Err(error.into());
                }
            }
        }
        self.jobs.insert(open.handles[0].id(), open);
        Ok(())
    }

    fn step(&mut self) {
        let abandoned: Vec<_> = self.jobs.extract_if(.., |_, open| open.outbox.is_abandoned()).collect();
        abandoned.iter().for_each(|(_, open)| self.cancel(open));
        let events = self.engine.step();
        self.report(events);
    }

    fn report(&mut self, events: Vec<Event>) {
        // Before the events, so that a client that is told `unhealthy` finds /health in agreement.
        self.publish_health();
        metrics::gauge!("logitguard_open_requests").set(self.engine.open_requests() as f64);
        metrics::gauge!("logitguard_free_kv_blocks").set(self.engine.free_blocks() as f64);
        events.into_iter().for_each(|event| self.post(event));
    }

    fn post(&mut self, event: Event) {
        let id = match &event {
            Event::Delta(delta) => delta.id,
            Event::Completed(id) | Event::Failed(id, _) => *id,
        };
        let Some((&key, open)) = self.jobs.range_mut(..=id).next_back() else { return };
        let Ok(prompt) = open.handles.binary_search_by_key(&id, RequestHandle::id) else { return };
        match event {
            Event::Delta(mut delta) => {
                delta.index += prompt * open.n;
                if let Err(failure) = open.outbox.send(delta) {
                    self.fail(key, failure);
                }
            }
            Event::Completed(_) => {
                open.unfinished -= 1;
                if open.unfinished == 0
                    && let Some(open) = self.jobs.remove(&key)
                {
                    open.outbox.close(Ok(open.handles));
                }
            }
            Event::Failed(_, error) => {
                let own_doing = open.steered
                    && matches!(error, RequestError::Fault(fault) if fault.blame() == Blame::Either);
                let failure = Failure::from(error);
                self.fail(key, if own_doing { failure.with_should_retry(false) } else { failure });
            }
        }
    }

    fn fail(&mut self, key: RequestId, failure: Failure) {
        if let Some(open) = self.jobs.remove(&key) {
            self.cancel(&open);
            open.outbox.close(Err(failure));
        }
    }

    fn cancel(&mut self, open: &Open) {
        open.handles.iter().for_each(|handle| _ = self.engine.cancel(handle.id()));
    }

    fn publish_health(&self) {
        let health = self.engine.health();
        self.shared.health.lock().clone_from(health);
        metrics::gauge!("logitguard_ready").set(u8::from(!matches!(health, Health::Unhealthy(_))));
    }
}
