//! A sharded step on the device: launches of one kernel, with the [exchanges](crate::backend::shards::plan) between.

use parking_lot::Mutex;

use super::MAX_STEPS;
use crate::backend::shards::Communicator;
use crate::backend::shards::digest::Digest;
use crate::backend::shards::layout::{Layout, exchange_failed};
use crate::backend::shards::plan::KEYS;
use crate::backend::step::CheckedStep;
use crate::base::limits::MAX_RANKS;
use crate::base::ranks::Ranks;
use crate::base::{BoxError, Result, contained};
use crate::cuda::driver::During;
use crate::cuda::memory::{DeviceBuffer, Pinned};
use crate::cuda::{DeviceCommunicator, DeviceSlice, DeviceSliceMut, Stream, sys};
use crate::logits::Dtype;
use crate::rules::config::SamplerConfig;

const _: () = assert!(KEYS == sys::LOGITGUARD_SHARD_KEYS as usize);

pub(crate) struct DeviceShards {
    pub layout: Layout,
    stream: Stream,
    communicator: Mutex<Box<dyn DeviceCommunicator>>,
    starts: DeviceBuffer,
    /// A `logitguard_shard_step` and its routes, and where each step's are staged.
    step: DeviceBuffer,
    staged: Vec<Pinned>,
    rooms: Rooms,
}

/// The words that a step's results end in: its stamp if the ranks disagree, and then each row's corrupt ranks.
pub(super) fn report_words(rows: usize) -> usize {
    1 + 4 * rows
}

pub(super) fn reported_ranks(report: &[u32], row: usize) -> Ranks {
    Ranks(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&report[report_words(row)..][..4])))
}

/// The memory that a launch needs by its plan. The last buffer is in use. Graphs may still point to the others, which
/// it has outgrown, and which together are smaller.
#[derive(Default)]
struct Rooms {
    buffers: Vec<DeviceBuffer>,
    /// An exchange that has failed may yet run, so its memory is never freed.
    is_lent: bool,
}

impl Rooms {
    fn current(&self) -> &DeviceBuffer {
        &self.buffers[self.buffers.len() - 1]
    }

    fn reserve(&mut self, size: usize, stream: &Stream) -> Result<&DeviceBuffer> {
        let largest = self.buffers.last().map_or(0, DeviceBuffer::size);
        if largest < size {
            // Outside the stream's order, so that it works under capture too.
            self.buffers.push(DeviceBuffer::unpooled(stream, size.max(2 * largest))?);
        }
        Ok(self.current())
    }

    /// Exchanges `size` bytes at `at`, for all ranks' right behind them.
    fn exchange(
        &mut self,
        communicator: &mut dyn DeviceCommunicator,
        (at, size): (usize, usize),
        stream: &Stream,
    ) -> Result<()> {
        let buffer = self.current();
        let queued = contained(|| {
            let (own, all) =
                (buffer.slice(at, size), buffer.slice::<u8>(at + size, size * communicator.ranks()));
            // SAFETY: the buffer is ours, the two ranges lie apart, and it is freed in the order of the stream.
            communicator.all_gather(
                &own,
                &mut unsafe { DeviceSliceMut::from_raw(all.as_raw(), all.len()) },
                stream,
            )
        });
        self.is_lent |= queued.is_err();
        queued.map_err(exchange_failed)
    }
}

impl Drop for Rooms {
    fn drop(&mut self) {
        if self.is_lent {
            self.buffers.drain(..).for_each(std::mem::forget);
        }
    }
}

impl DeviceShards {
    /// For `backend`, see [`Layout::agree`].
    pub fn new<B>(
        config: &SamplerConfig,
        stream: &Stream,
        ids: std::ops::Range<usize>,
        mut communicator: impl DeviceCommunicator,
        backend: Result<B>,
    ) -> Result<(Self, B)> {
        let _bound = stream.bind_uncaptured()?;
        let own = backend.and_then(|backend| {
            // SAFETY: the context is current.
            unsafe { sys::logitguard_shard_init() }.during("loading the kernels")?;
            let size = size_of::<sys::logitguard_shard_step>()
                + config.max_rows() * size_of::<sys::logitguard_route>();
            let (starts, step) =
                (DeviceBuffer::new(stream, 4 * (MAX_RANKS + 1))?, DeviceBuffer::new(stream, size)?);
            step.zero(size)?;
            Ok((
                backend,
                starts,
                step,
                (0..MAX_STEPS).map(|_| Pinned::new(stream, size)).collect::<Result<_>>()?,
            ))
        });
        let (mut rooms, place) = (Rooms::default(), (communicator.rank(), communicator.ranks()));
        let (layout, (backend, starts, step, staged)) =
            Layout::agree(config, (ids, true), place, own, |own, all| {
                rooms.reserve(own.len() + all.len(), stream)?.write(0, own)?;
                rooms.exchange(&mut communicator, (0, own.len()), stream)?;
                rooms.current().read(own.len(), all)
            })?;
        starts.write(0, &layout.starts)?;
        let communicator = Mutex::new(Box::new(communicator) as _);
        Ok((Self { layout, stream: stream.clone(), communicator, starts, step, staged, rooms }, backend))
    }

    /// Uploads the plan of `step`, whose report begins at word `report_at` of its results.
    ///
    /// # Safety
    /// The last copy from the staging memory of this `turn` has run.
    pub(super) unsafe fn prepare(&mut self, step: &CheckedStep, turn: usize, report_at: usize) -> Result<()> {
        let (head, routes) =
            self.staged[turn].bytes_mut().split_at_mut(size_of::<sys::logitguard_shard_step>());
        let (digest, plan) = (step.shards.digest, plan_number(step));
        head.copy_from_slice(bytemuck::bytes_of(&sys::logitguard_shard_step {
            digest,
            plan,
            report_at: report_at as u64,
        }));
        let routes: &mut [sys::logitguard_route] = &mut bytemuck::cast_slice_mut(routes)[..step.rows];
        for (row, out) in routes.iter_mut().enumerate() {
            let route = step.shards.route(row, false);
            out.gathered = route.gathered.map_or(sys::LOGITGUARD_NONE, |number| number as u32);
            out.description_at = route.description_at as u32;
        }
        let size = head.len() + size_of_val(routes);
        // SAFETY: the caller has promised it.
        unsafe { self.step.upload(0, &self.staged[turn], 0..size) }
    }

    /// Queues all of `step` but the sampling of its gathered rows. If it has any, this returns the arguments for that.
    /// In `sample`, the matrices are this rank's parts.
    pub(super) fn launch(
        &mut self,
        step: &CheckedStep,
        (mut sample, workspace): (sys::logitguard_sample_args, sys::logitguard_workspace),
        (raw, processed): (Dtype, Option<Dtype>),
    ) -> Result<Option<sys::logitguard_sample_args>> {
        let (plan, vocab_size, ranks) =
            (step.shards.plan(processed.is_some()), self.layout.vocab_size(), self.layout.ranks());
        let (words, mut end) = (plan.words(raw, processed), 0usize);
        let mut take = |bytes: usize| {
            let at = end.next_multiple_of(256);
            end = at + bytes;
            at
        };
        let whole_values = if plan.gathered_rows > 0 { plan.rows * vocab_size } else { 0 };
        let wholes = [Some(raw), processed].map(|dtype| take(whole_values * dtype.map_or(0, Dtype::size)));
        let messages = words.map(|words| take(8 * words * (1 + ranks)));
        // SAFETY: it is a pure function.
        let rows = take(plan.rows * unsafe { sys::logitguard_shard_row_size() } as usize);
        let (gathered_rows, adjusted) = (take(4 * plan.rows), take(4 * plan.rows * self.layout.own().len()));
        let room = self.rooms.reserve(end, &self.stream)?;
        let (own, own_processed) = (sample.matrix, sample.processed);
        for (matrix, at) in [&mut sample.matrix, &mut sample.processed].into_iter().zip(wholes) {
            (matrix.data, matrix.stride, matrix.width) =
                (room.pointer(at), vocab_size as u64, vocab_size as u32);
        }
        let mut args = sys::logitguard_shard_args {
            sample,
            own,
            own_processed,
            step: self.step.pointer(0),
            plan: plan_number(step),
            starts: self.starts.pointer(0),
            rank: self.layout.rank as u32,
            ranks: ranks as u32,
            head_words: plan.head_words as u32,
            gathers_all: step.shards.gathers_all(processed.is_some()).into(),
            // Never 0 for rows that are there, since some shard has an id.
            part_words: [Some(raw), processed].map(|dtype| dtype.map_or(0, |it| plan.part_words(it)) as u32),
            words: words.map(|words| words as u64),
            sent: messages.map(|at| room.pointer(at)),
            received: std::array::from_fn(|index| {
                room.pointer::<u64>(messages[index] + 8 * words[index]).cast_const()
            }),
            rows: room.pointer(rows),
            gathered_rows: room.pointer(gathered_rows),
            adjusted: room.pointer(adjusted),
            first_stage: 0,
            last_stage: 0,
        };
        room.zero_at(messages[0], 8)?;
        for stage in (0..=words.len()).filter(|&stage| words.get(stage) != Some(&0)) {
            args.last_stage = stage as u32;
            // SAFETY: the context is bound, the logits have been checked, and the room fits the plan.
            unsafe { sys::logitguard_shard_stages(&args, &workspace, self.stream.as_raw()) }
                .during("launching a step")?;
            if let Some(&words) = words.get(stage) {
                self.rooms.exchange(
                    &mut **self.communicator.get_mut(),
                    (messages[stage], 8 * words),
                    &self.stream,
                )?;
            }
            args.first_stage = args.last_stage + 1;
        }
        Ok((plan.gathered_rows > 0)
            .then_some(sys::logitguard_sample_args { only_rows: args.gathered_rows, ..sample }))
    }
}

/// Tells the steps that one graph serves from those that it does not.
fn plan_number(step: &CheckedStep) -> u64 {
    Digest::of_debug(&step.shards.plan(false)).0
}

/// Takes each exchange through the host, and so waits for the stream.
pub(crate) struct ThroughHost<C> {
    communicator: C,
    bytes: Vec<u8>,
}

impl<C> ThroughHost<C> {
    pub fn new(communicator: C) -> Self {
        Self { communicator, bytes: Vec::new() }
    }
}

impl<C: Communicator> DeviceCommunicator for ThroughHost<C> {
    fn rank(&self) -> usize {
        self.communicator.rank()
    }

    fn ranks(&self) -> usize {
        self.communicator.ranks()
    }

    fn all_gather(
        &mut self,
        own: &DeviceSlice<'_, u8>,
        all: &mut DeviceSliceMut<'_, u8>,
        stream: &Stream,
    ) -> Result<(), BoxError> {
        let _bound = stream.bind_uncaptured()?;
        self.bytes.resize(own.len() + all.len(), 0);
        let (sent, received) = self.bytes.split_at_mut(own.len());
        // SAFETY: the slice is borrowed, and has that many bytes.
        unsafe { own.data().read(stream, 0, sent) }?;
        self.communicator.all_gather(sent, received)?;
        Ok(all.write(stream, received)?)
    }
}
