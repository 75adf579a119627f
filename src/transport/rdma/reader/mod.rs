//! The reader's end: takes pulls from the engine, and ends each once no NIC can write its memory.
//!
//! `striping` divides the pulls among the rails, and `failover` opens rails and deals with their loss.

mod failover;
mod striping;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;
use tokio::sync::oneshot;

use super::Rdma;
use super::buffer::{Buffer, LazyBuffer, SLOTS};
use super::control::{Description, ToOwner, ToReader};
use super::permits::Permits;
use super::pull::Pull;
use super::queue_pair::{QueuePair, Side};
use super::rail::{Rail, Stripe};
use super::registrar::{KeyLookup, MemoryKeys, Registrar};
use super::task::{Context, End, OWN_TOKENS, Task};
use crate::error::{Error, Result, ensure, error};
use crate::id::ReadId;
use crate::link::Link;
use crate::os::Timer;
use crate::transport::lanes::Receiver;
use crate::transport::{Completion, DeviceDirect, ReaderEnd, Target};

const TIMER: u64 = OWN_TOKENS;
const FIRST_RAIL: u64 = OWN_TOKENS + 1;
/// Descriptions that may wait for their pulls. An owner grants far fewer reads at a time.
const DESCRIPTIONS_MAX: usize = 4096;
/// Names the exposed pieces of a read, which make a pull of their own.
const EXPOSED_BIT: u64 = 1 << 62;
/// Names the looks of a claimed read, which a late registration of its data must not reach.
const LOOK_BIT: u64 = 1 << 61;

enum Command {
    /// Try the rails, and say when the first is up.
    Open(oneshot::Sender<Result<()>>),
    Pull(ReadId, Box<Pull>),
    /// `None` while the registration goes on.
    Registered(ReadId, Option<MemoryKeys>),
    Abort(ReadId),
    /// A rail has been connected.
    Probe(usize, Result<Box<QueuePair>>, Buffer),
}

/// What the [`Reader`] and its task both use.
struct Shared {
    progress: AtomicU64,
    /// The last pull went over `tcp`, and the log has said so.
    is_falling_back: AtomicBool,
    /// The fallback, if both peers allow it.
    tcp: Option<Receiver>,
}

pub(super) struct Reader {
    shared: Arc<Shared>,
    task: Task<Command>,
    registrar: Arc<Registrar>,
    permits: Permits,
}

impl Reader {
    /// Waits until one of the rails works.
    pub async fn open(rdma: &Rdma, control: Link, tcp: Option<Receiver>, rails: Vec<Rail>) -> Result<Self> {
        let Rdma { ref registrar, ref workers, stall_timeout, .. } = *rdma;
        let (context, timer) = (Context::new(control, false, workers)?, Timer::new()?);
        context.poller.add(&timer, TIMER, EventFlags::IN)?;
        let shared = Arc::new(Shared { progress: 0.into(), is_falling_back: false.into(), tcp });
        let end = ReaderTask {
            rails,
            pulls: FxHashMap::default(),
            turns: VecDeque::new(),
            descriptions: FxHashMap::default(),
            free_slots: (0..SLOTS as u8).collect(),
            packing: Vec::new(),
            packed: VecDeque::new(),
            probe: LazyBuffer::probe(Side::Reader),
            slots: LazyBuffer::slots(Side::Reader),
            opening: None,
            moved_at: Instant::now(),
            has_lost_rail: false,
            stall_timeout,
            timer,
            context,
            shared: Arc::clone(&shared),
            registrar: Arc::clone(registrar),
        };
        let (task, (opened, opening)) = (Task::start(end, workers)?, oneshot::channel());
        task.post(Command::Open(opened))?;
        opening.await.unwrap_or_else(|_| Err(error!(PeerLost, "the link was closed")))?;
        Ok(Self { shared, task, registrar: Arc::clone(registrar), permits: Permits::default() })
    }
}

impl ReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<Target>, completion: Arc<Completion>) {
        let (exposed, served): (Vec<_>, Vec<_>) =
            targets.into_iter().partition(|target| target.locator.is_some());
        let exposed = (!exposed.is_empty()).then(|| {
            let (id, pull) = (read.0 | EXPOSED_BIT, Pull::of_exposed(exposed, Arc::clone(&completion)));
            match self.permits.take_look(read) {
                Some(look) => (ReadId(id | LOOK_BIT), pull.map(|pull| look.before(pull))),
                None => (ReadId(id), pull),
            }
        });
        let served = (!served.is_empty()).then(|| (read, Ok(Pull::new(served, Arc::clone(&completion)))));
        for (id, pull) in exposed.into_iter().chain(served) {
            let posted = pull.and_then(|pull| self.task.post(Command::Pull(id, Box::new(pull))));
            if let Err(reason) = posted {
                completion.abort(&reason);
            }
        }
    }

    fn reaches_unmapped(&self) -> bool {
        !self.shared.is_falling_back.load(Ordering::Relaxed)
    }

    fn abort(&mut self, read: ReadId) {
        let _ = self.task.post(Command::Abort(read));
    }

    fn progress(&self) -> u64 {
        self.shared.progress.load(Ordering::Relaxed) + self.shared.tcp.as_ref().map_or(0, Receiver::progress)
    }

    fn permits(&mut self) -> Option<&mut Permits> {
        Some(&mut self.permits)
    }

    fn device_direct(&self) -> Option<&dyn DeviceDirect> {
        Some(&*self.registrar)
    }
}

struct ReaderTask {
    /// The nearest first. They drop, and so drain, before the pulls and the buffers.
    rails: Vec<Rail>,
    pulls: FxHashMap<ReadId, Box<Pull>>,
    /// The pulls, in the order in which they next get a chain.
    turns: VecDeque<ReadId>,
    /// The descriptions that came before their pulls.
    descriptions: FxHashMap<ReadId, Description>,
    /// One number stands for a slot on each side.
    free_slots: Vec<u8>,
    packing: Vec<Stripe>,
    packed: VecDeque<(Stripe, Buffer)>,
    probe: LazyBuffer,
    slots: LazyBuffer,
    opening: Option<oneshot::Sender<Result<()>>>,
    /// When work last arrived at an idle end, or advanced.
    moved_at: Instant,
    /// A rail that was up has failed since `moved_at`.
    has_lost_rail: bool,
    stall_timeout: Duration,
    timer: Timer,
    context: Context<Command>,
    shared: Arc<Shared>,
    registrar: Arc<Registrar>,
}

impl ReaderTask {
    fn advance(&mut self, progress: u64) {
        self.shared.progress.fetch_add(progress, Ordering::Relaxed);
        (self.moved_at, self.has_lost_rail) = (Instant::now(), false);
    }

    fn begin(&mut self, read: ReadId, mut pull: Box<Pull>) {
        if self.pulls.is_empty() {
            self.advance(0);
        }
        match self.descriptions.remove(&read).map(|description| pull.describe(description)) {
            Some(Ok(())) => {}
            Some(Err(error)) => pull.completion.abort(&error),
            None if pull.exposed => {}
            None => self.context.tell(&ToOwner::Awaiting { read }),
        }
        let pieces = pull.views.iter().enumerate().map(|(piece, view)| (pull.targets.sg_list(piece), view));
        let (inbox, completion) = (Arc::clone(&self.context.inbox), Arc::downgrade(&pull.completion));
        let report = move |keys| {
            inbox.post(Command::Registered(read, keys)).is_none() && completion.strong_count() > 0
        };
        pull.ours = self.registrar.resolve(KeyLookup::new(pieces, Side::Reader), report);
        self.pulls.insert(read, pull);
        self.turns.push_back(read);
    }

    /// Lets go of the pulls that have ended, and hands to `tcp` those that are to go on there. True if the next step
    /// of a claimed read has begun.
    fn retire(&mut self) -> bool {
        let mut next_steps = Vec::new();
        let ended = |pull: &Pull| pull.posted == 0 && (pull.unlanded_bytes == 0 || !pull.is_running());
        for (read, mut pull) in self.pulls.extract_if(|_, pull| ended(pull)) {
            self.turns.retain(|&other| other != read);
            pull.flush();
            let completion = Arc::clone(&pull.completion);
            let (landed, exposed, is_look) = (pull.unlanded_bytes == 0, pull.exposed, pull.is_look());
            let next = pull.step.take().filter(|_| pull.is_running()).and_then(|step| step.next(&completion));
            next_steps.extend(next.map(|next| (ReadId(read.0 ^ LOOK_BIT), Box::new(next))));
            let Pull { targets, indices, .. } = *{ pull };
            match &self.shared.tcp {
                _ if is_look || completion.is_aborted() => {}
                Some(tcp) if !landed => {
                    completion.mark_fallback();
                    // SAFETY: the contract of `pull`, whose completion this is.
                    unsafe { tcp.start(read, targets, indices, completion) };
                }
                _ => {
                    self.shared.is_falling_back.fetch_and(exposed, Ordering::Relaxed);
                    completion.settle(targets.len());
                }
            }
        }
        let has_begun = !next_steps.is_empty();
        next_steps.into_iter().for_each(|(read, pull)| self.begin(read, pull));
        has_begun
    }

    /// Sends a pull over `tcp` instead, if that is allowed. `taken` are bytes of it that `rdma` has given up.
    fn fall_back(&mut self, read: ReadId, taken: Range<u64>, reason: &Error) {
        let Some(pull) = self.pulls.get_mut(&read) else { return };
        if self.shared.tcp.is_none() || pull.is_withdrawn(&taken) {
            let is_retryable = pull.needs_staging(&taken);
            return pull.fail(taken, reason, is_retryable);
        }
        if !self.shared.is_falling_back.swap(true, Ordering::Relaxed) {
            tracing::warn!(wanted = "rdma", using = "tcp", %reason, "falling back to a slower transport");
        }
        pull.falls_back = !pull.exposed;
        if pull.exposed {
            // When they are asked for again, its pieces are staged.
            let again = error!(Unsupported, "{reason}");
            for range in std::mem::take(&mut pull.untaken).into_iter().chain([taken]) {
                pull.fail(range, &again, true);
            }
        }
    }
}

impl End for ReaderTask {
    type Command = Command;
    type Message = ToReader;

    fn context(&mut self) -> &mut Context<Command> {
        &mut self.context
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Open(opened) => (self.opening, self.moved_at) = (Some(opened), Instant::now()),
            Command::Pull(read, pull) => self.begin(read, pull),
            Command::Registered(read, keys) => {
                self.advance(keys.is_none().into());
                if let Some(pull) = self.pulls.get_mut(&read) {
                    pull.ours = keys;
                }
            }
            Command::Probe(rail, queue, remote) => {
                if let Err(reason) = queue.and_then(|queue| self.admit(rail, *queue, remote)) {
                    self.lose_rail(rail, Some(reason));
                }
            }
            Command::Abort(read) => {
                if let Some(tcp) = &self.shared.tcp {
                    tcp.cancel(read);
                }
            }
        }
    }

    fn handle_message(&mut self, message: ToReader) -> Result<()> {
        match message {
            ToReader::Connected { rail, answer } => self.handle_connected(rail as usize, answer)?,
            ToReader::Described { read, description } => match self.pulls.get_mut(&read) {
                Some(pull) if pull.theirs.is_none() => pull.describe(description)?,
                Some(_) => {}
                None => {
                    let has_room = self.descriptions.len() < DESCRIPTIONS_MAX;
                    ensure!(has_room, Io, "the owner described too many reads");
                    self.descriptions.insert(read, description);
                }
            },
            ToReader::Registering => self.advance(1),
            ToReader::Released { read } => {
                self.descriptions.remove(&read);
                // The read's memory may go at any moment. What the owner packs instead fails the check.
                if let Some(pull) = self.pulls.get_mut(&read) {
                    pull.theirs = Some(Description::default());
                }
            }
            ToReader::Packed { slot, remote } => self.handle_packed(slot, remote)?,
        }
        Ok(())
    }

    fn handle_ready(&mut self, tokens: &[u64]) -> Result<()> {
        if tokens.contains(&TIMER) {
            self.timer.clear();
        }
        for rail in tokens.iter().filter_map(|token| token.checked_sub(FIRST_RAIL)) {
            self.poll_rail(rail as usize);
        }
        loop {
            self.feed();
            self.maintain_rails()?;
            if !self.retire() {
                return Ok(());
            }
        }
    }

    fn fail(&mut self, reason: &Error, unseen: Vec<Command>) {
        self.rails.clear();
        if let Some(opened) = self.opening.take() {
            let _ = opened.send(Err(reason.clone()));
        }
        for (_, mut pull) in self.pulls.drain() {
            pull.completion.abort(reason);
            pull.flush();
        }
        if let Some(tcp) = &self.shared.tcp {
            tcp.fail(reason);
        }
        for command in unseen {
            if let Command::Pull(_, pull) = command {
                pull.completion.abort(reason);
            }
        }
    }
}
