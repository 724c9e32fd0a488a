//! A vocabulary that is split over MPI processes. Each rank checks its tokens against an unsharded sampler's.
//!
//! ```sh
//! cargo build --example mpi_shards
//! mpirun -n 4 target/debug/examples/mpi_shards [STEPS]
//! ```
//!
//! It loads MPICH's library when it starts, so that building it needs no MPI. An engine would call its own bindings.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libloading::{Library, Symbol};
use logitguard::shards::{Communicator, even_shard};
use logitguard::{Backend, BoxError, Logits, Sampler, SamplerConfig, SamplingParams};

const VOCAB_SIZE: usize = 32_003;
/// `MPI_COMM_WORLD` and `MPI_BYTE`, in the binary interface of MPICH and its relatives.
const WORLD: c_int = 0x4400_0000;
const BYTE: c_int = 0x4c00_010d;

type AllGather = unsafe extern "C" fn(*const u8, c_int, c_int, *mut u8, c_int, c_int, c_int) -> c_int;

struct Mpi {
    rank: usize,
    ranks: usize,
    all_gather: Symbol<'static, AllGather>,
}

fn check(code: c_int) -> Result<(), BoxError> {
    if code == 0 { Ok(()) } else { Err(format!("MPI error {code}").into()) }
}

impl Communicator for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        assert_eq!(all.len(), self.ranks * own.len());
        let count = c_int::try_from(own.len())?;
        // SAFETY: `all` has room for `count` bytes from each rank.
        check(unsafe { (self.all_gather)(own.as_ptr(), count, BYTE, all.as_mut_ptr(), count, BYTE, WORLD) })
    }
}

fn main() -> Result<(), BoxError> {
    let steps = std::env::args().nth(1).map_or(Ok(50), |steps| steps.parse())?;
    // SAFETY: the types are those of mpi.h, and the library is never unloaded.
    unsafe {
        let library =
            Box::leak(Box::new(Library::new("libmpi.so.12").or_else(|_| Library::new("libmpich.so.12"))?));
        check(library.get::<unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int>("MPI_Init")?(
            null_mut(),
            null_mut(),
        ))?;
        let ask = |name: &str| -> Result<usize, BoxError> {
            let mut answer = 0;
            check(library.get::<unsafe extern "C" fn(c_int, *mut c_int) -> c_int>(name)?(
                WORLD,
                &mut answer,
            ))?;
            Ok(answer.try_into()?)
        };
        let (rank, ranks) = (ask("MPI_Comm_rank")?, ask("MPI_Comm_size")?);
        generate(Mpi { rank, ranks, all_gather: library.get("MPI_Allgather")? }, steps)?;
        check(library.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")?())
    }
}

fn generate(mpi: Mpi, steps: u32) -> Result<(), BoxError> {
    let (rank, ids, config) =
        (mpi.rank, even_shard(VOCAB_SIZE, mpi.rank, mpi.ranks), SamplerConfig::new(VOCAB_SIZE));
    let (mut sharded, mut whole) =
        (Sampler::sharded(Backend::Cpu, config.clone(), ids.clone(), mpi)?, Sampler::cpu(config)?);
    println!("rank {rank} has ids {ids:?}, in process {}", std::process::id());

    // Every rank admits the same requests. These have no seed, so the ranks pick one together.
    let (params, mut slots, mut twins) =
        (SamplingParams::new().with_repetition_penalty(1.2), Vec::new(), Vec::new());
    for params in [params.clone().with_top_k(50), params.clone().with_logprobs(2), params.with_top_p(0.9)] {
        slots.push(sharded.admit(&params, &[1, 2, 3])?);
        twins.push(whole.resume(sharded.state(slots[slots.len() - 1])?)?);
    }
    for step in 0..steps {
        let (part, rows) =
            (forward(step, slots.len(), ids.clone()), forward(step, slots.len(), 0..VOCAB_SIZE));
        let ticket = sharded.submit(Logits::new(&part, ids.len())?, &slots)?;
        let expected = whole.submit(Logits::new(&rows, VOCAB_SIZE)?, &twins)?;
        for (outcome, expected) in sharded.wait(ticket)?.zip(whole.wait(expected)?) {
            if (outcome.tokens()?, outcome.logprobs()) != (expected.tokens()?, expected.logprobs()) {
                return Err(
                    format!("rank {rank} got {outcome:?}, and the unsharded sampler {expected:?}").into()
                );
            }
        }
    }
    println!("rank {rank} agrees with the unsharded sampler");
    Ok(())
}

/// Stands in for a rank's part of the output layer.
fn forward(step: u32, rows: usize, ids: std::ops::Range<usize>) -> Vec<f32> {
    let logit = |row: usize, id: usize| {
        ((id as u32 ^ step << 15 ^ (row as u32) << 30).wrapping_mul(0x9E37_79B9) >> 20) as f32 / 256.0
    };
    (0..rows).flat_map(|row| ids.clone().map(move |id| logit(row, id))).collect()
}
