//! A vocabulary that is split over all the GPUs of a machine, with a thread for each. A rank captures one graph for each
//! plan of exchanges, NCCL's calls included, and checks its tokens against the unsharded CPU sampler's.
//! An engine should give each rank a process. Threads must meet at barriers, so that none allocates during an exchange.
//!
//! ```sh
//! cargo run --features cudarc-0-19,nccl --example nccl_shards
//! scripts/emulate cargo run --features cudarc-0-19,nccl --example nccl_shards   # without a GPU
//! ```
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::sync::Barrier;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::{CudaContext, sys};
use libloading::Library;
use logitguard::cuda::{DeviceSlice, Nccl, Stream};
use logitguard::shards::even_shard;
use logitguard::{BoxError, Logits, Sampler, SamplerConfig, SamplingParams};

const VOCAB_SIZE: usize = 32_003;
const ROWS: usize = 2;

/// The GPU bundle calls this too.
pub(crate) fn main() -> Result<(), BoxError> {
    // Without a driver cudarc would panic, where this is an error.
    Stream::new(0)?;
    let ranks = CudaContext::device_count()?;
    let mut communicators = vec![0usize; ranks as usize];
    // SAFETY: the types are those of nccl.h, and there is room for a communicator on each device.
    let (library, code) = unsafe {
        // What the engine has already.
        let library = Library::new("libnccl.so.2")?;
        let init = library
            .get::<unsafe extern "C" fn(*mut usize, c_int, *const c_int) -> c_int>("ncclCommInitAll")?;
        let code = init(communicators.as_mut_ptr(), ranks, std::ptr::null());
        (library, code)
    };
    if code != 0 {
        return Err(format!("ncclCommInitAll gave {code}").into());
    }
    // NCCL's own threads run until the process ends.
    std::mem::forget(library);
    let barrier = &Barrier::new(ranks as usize);
    std::thread::scope(|scope| {
        for (rank, communicator) in communicators.into_iter().enumerate() {
            scope.spawn(move || {
                // The other ranks would wait for this one for ever.
                if let Err(error) = run_rank(rank, ranks as usize, communicator as *mut c_void, barrier) {
                    eprintln!("rank {rank}: {error}");
                    std::process::exit(1);
                }
            });
        }
    });
    Ok(())
}

fn run_rank(rank: usize, ranks: usize, communicator: *mut c_void, barrier: &Barrier) -> Result<(), BoxError> {
    let context = CudaContext::new(rank)?;
    // SAFETY: all the work is on one stream, which orders it.
    unsafe { context.disable_event_tracking() };
    let (stream, ids) = (context.new_stream()?, even_shard(VOCAB_SIZE, rank, ranks));
    let (mut buffer, config) = (stream.alloc_zeros::<f32>(ROWS * ids.len())?, SamplerConfig::new(VOCAB_SIZE));
    // SAFETY: the communicator is this device's, and is never destroyed.
    let nccl = unsafe { Nccl::from_raw(communicator) }?;
    let mut sampler = Sampler::cuda_sharded(config.clone(), &Stream::try_from(&stream)?, ids.clone(), nccl)?;
    let (mut whole, mut graphs) = (Sampler::cpu(config)?, HashMap::new());

    let params = SamplingParams::new().with_seed(7).with_repetition_penalty(1.2);
    for first in [params.clone().with_top_k(50), params.clone().with_logprobs(2), params.with_top_p(0.9)] {
        let slots = [sampler.admit(&first, &[1])?, sampler.admit(&SamplingParams::greedy(), &[2])?];
        let twins = [whole.resume(sampler.state(slots[0])?)?, whole.resume(sampler.state(slots[1])?)?];
        for step in 0..3 {
            let rows = Vec::from_iter(
                (0..(ROWS * VOCAB_SIZE) as u32)
                    .map(|at| ((at ^ step << 20).wrapping_mul(0x9E37_79B9) >> 20) as f32 / 256.0),
            );
            stream.memcpy_htod(
                &Vec::from_iter(rows.chunks(VOCAB_SIZE).flat_map(|row| &row[ids.clone()]).copied()),
                &mut buffer,
            )?;

            // Every rank finds the same plan, so all capture together.
            sampler.prepare(&slots)?;
            let graph = match graphs.entry(sampler.exchange_plan()?) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
                    let launched =
                        sampler.launch(Logits::from_device(&DeviceSlice::from(&buffer), ROWS, ids.len())?);
                    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
                    launched?;
                    new.insert(graph?.ok_or("the capture gave no graph")?)
                }
            };
            barrier.wait();
            graph.launch()?;
            let (ticket, expected) =
                (sampler.collect()?, whole.submit(Logits::new(&rows, VOCAB_SIZE)?, &twins)?);
            for (outcome, expected) in sampler.wait(ticket)?.zip(whole.wait(expected)?) {
                if (outcome.tokens()?, outcome.logprobs()) != (expected.tokens()?, expected.logprobs()) {
                    return Err(format!("got {outcome:?}, and the unsharded sampler {expected:?}").into());
                }
            }
            barrier.wait();
        }
    }
    println!("rank {rank} of {ranks} agrees with the unsharded sampler, with {} graphs", graphs.len());
    Ok(())
}
