//! The way in for `fuzz/targets/body.rs`.

use crate::generating::engine::{Engine, Event, RequestHandle};
use crate::running::model::Model;
use crate::serve::Server;
use crate::wire::{Api, Failure};

impl Server {
    /// Answers one body on an idle engine, without a socket or a thread.
    #[doc(hidden)]
    pub fn answer_for_fuzzing<M: Model>(
        &self,
        engine: &mut Engine<M>,
        api: Api,
        body: &[u8],
    ) -> Result<String, Failure> {
        let super::Call { requests, streamed, mut format } =
            super::parse(api, body, self, &super::Sizes::new(self, engine))?;
        let n = requests[0].n();
        let submitted: Vec<_> = requests.into_iter().map(|request| engine.submit(request)).collect();
        let ids: Vec<_> = submitted.iter().map(|it| it.as_ref().ok().map(RequestHandle::id)).collect();
        let mut events = if streamed { format.start() } else { String::new() };
        while engine.has_work() {
            for event in engine.step() {
                if let (true, Event::Delta(mut delta)) = (streamed, event) {
                    delta.index += n * ids.iter().take_while(|&&id| id != Some(delta.id)).count();
                    events += &format.delta(&delta);
                }
            }
        }
        let mut completions = Vec::new();
        for handle in submitted {
            completions.push(engine.wait(&handle?)?.clone());
        }
        let completions = Vec::from_iter(&completions);
        Ok(if streamed { events + &format.end(&completions) } else { format.whole(&completions) })
    }
}
