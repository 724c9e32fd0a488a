//! A panic inside a step, from wherever it comes, leaves an engine that goes on with all its slots.

use std::time::Duration;

use logitguard::counters::CounterLogger;
use logitguard::engine::Grammar;
use logitguard::{BoxError, TokenId};

use crate::drive::{Driver, assert_same, config, greedy, modes, solo};
use crate::scripted::{A, B, C, Scripted};

/// The engine drops a finished sequence's grammar in the middle of its own bookkeeping, so this stands for
/// a bug there.
struct PanicsWhenDropped;

impl Grammar for PanicsWhenDropped {
    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<(), BoxError> {
        mask.fill(u32::MAX);
        Ok(())
    }

    fn accept(&mut self, _: TokenId) -> Result<(), BoxError> {
        Ok(())
    }

    fn rollback(&mut self, _: usize) -> Result<(), BoxError> {
        Ok(())
    }

    fn fork(&self) -> Box<dyn Grammar> {
        Box::new(Self)
    }
}

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("a bug");
    }
}

#[test]
fn a_panic_of_the_engine_fails_the_requests_in_its_step_and_frees_what_they_held() {
    for mode in modes() {
        let mut driver = Driver::new(Scripted::new(), mode.with_max_batch(2));
        let free =
            |driver: &Driver| (driver.engine.runner().sampler().free_slots(), driver.engine.free_blocks());
        let before = free(&driver);
        let hit = driver.submit(greedy(&[A, B], 1).with_grammar(PanicsWhenDropped));
        let (beside, queued) = (driver.submit(greedy(&[B, C], 9)), driver.submit(greedy(&[C, A], 9)));
        while hit.result().is_none() {
            driver.step();
        }
        // The first had its whole answer by then.
        assert!(hit.result().unwrap().is_ok());
        assert_eq!(beside.result().unwrap().unwrap_err().code(), "internal_error");
        assert_same(&driver.answer(&queued), &solo(Scripted::new(), greedy(&[C, A], 9)), "queued");
        driver.drain();
        assert_eq!(free(&driver), before);
    }
}

/// The cache is so small that sequences are paused, under overlap with tokens in flight.
#[test]
fn wherever_a_panic_falls_no_request_hangs_or_loses_a_token() {
    for (mode, tokens, n) in
        modes().into_iter().flat_map(|mode| (1..12).map(move |it| (mode.clone(), it, 1 + it % 2)))
    {
        let mut driver = Driver::new(Scripted::new(), mode.with_block_size(2).with_kv_tokens(24));
        let blocks = driver.engine.free_blocks();
        driver.submit(greedy(&[A, B], tokens).with_n(n).with_grammar(PanicsWhenDropped));
        let request = |first| greedy(&[first, B, first, B], 12);
        let handles = [4, 5, 6, 7].map(|first| (first, driver.submit(request(first))));
        (0..200).for_each(|_| _ = driver.step());
        assert_eq!((driver.engine.open_requests(), driver.engine.free_blocks()), (0, blocks));
        for (first, handle) in handles {
            match handle.result().unwrap() {
                Ok(_) => {
                    assert_same(&driver.answer(&handle), &solo(Scripted::new(), request(first)), "spared")
                }
                Err(error) => assert_eq!(error.code(), "internal_error"),
            }
        }
    }
}

#[test]
fn a_log_that_panics_fails_no_request() {
    let mut driver = Driver::new(Scripted::new(), config());
    driver
        .engine
        .set_counter_logger(CounterLogger::new(Duration::from_nanos(1)).with_sink(|_| panic!("closed")));
    assert_same(&driver.run(greedy(&[A, B], 5)), &solo(Scripted::new(), greedy(&[A, B], 5)), "logged");
}
