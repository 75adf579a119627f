//! The reader's end: takes pulls from the engine, and ends each once no NIC can write its memory.
//!
//! `striping` divides the pulls among the rails, and `upkeep` opens rails and deals with their loss.

mod striping;
mod upkeep;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;
use tokio::sync::oneshot;

use super::buffer::{Lazy, SLOTS};
use super::control::{Description, Place, ToOwner, ToReader};
use super::nic::Counter;
use super::pull::Pull;
use super::queue::{QueuePair, Role};
use super::rail::{Chunk, Rail};
use super::registry::{Keys, Registry, Survey};
use super::task::{Context, End, OWN_TOKENS, Task};
use crate::error::{Error, Result, ensure, error};
use crate::id::ReadId;
use crate::link::Link;
use crate::os::Timer;
use crate::transport::lanes::Receiver;
use crate::transport::{Completion, DeviceDirect, ReaderEnd, Target, Workers};

const TIMER: u64 = OWN_TOKENS;
const FIRST_RAIL: u64 = OWN_TOKENS + 1;
/// Descriptions that may wait for their pulls. An owner grants far fewer reads at a time.
const DESCRIPTIONS_MAX: usize = 4096;
/// Names the exposed pieces of a read, which make a pull of their own.
const EXPOSED_BIT: u64 = 1 << 62;

enum Command {
    /// Try the rails, and say when the first is up.
    Open(oneshot::Sender<Result<()>>),
    Pull(ReadId, Box<Pull>),
    /// `None` while it goes on.
    Registered(ReadId, Option<Keys>),
    Abort(ReadId),
    /// A rail has been connected.
    Probe(usize, Result<Box<QueuePair>>, Place),
}

/// What the engine looks at.
struct Shared {
    progress: Counter,
    /// The last pull went over `tcp`, and the log has said so.
    is_falling_back: AtomicBool,
    /// If both peers allow it.
    tcp: Option<Receiver>,
}

pub(super) struct Reader {
    shared: Arc<Shared>,
    task: Task<Command>,
    registry: Arc<Registry>,
}

impl Reader {
    /// Waits until one of the rails works.
    pub async fn open(
        control: Link,
        tcp: Option<Receiver>,
        rails: Vec<Rail>,
        stall_timeout: Duration,
        registry: &Arc<Registry>,
        workers: &Arc<Workers>,
    ) -> Result<Self> {
        let (context, timer) = (Context::new(control, false, workers)?, Timer::new()?);
        context.poller.add(&timer, TIMER, EventFlags::IN)?;
        let shared = Arc::new(Shared { progress: Counter::default(), is_falling_back: false.into(), tcp });
        let end = Pulling {
            rails,
            pulls: FxHashMap::default(),
            turns: VecDeque::new(),
            descriptions: FxHashMap::default(),
            free_slots: (0..SLOTS as u8).collect(),
            packing: Vec::new(),
            packed: VecDeque::new(),
            probe: Lazy::probe(Role::Reader),
            slots: Lazy::slots(Role::Reader),
            opening: None,
            moved_at: Instant::now(),
            stumbled: false,
            stall_timeout,
            timer,
            context,
            shared: Arc::clone(&shared),
            registry: Arc::clone(registry),
        };
        let (task, (opened, opening)) = (Task::start(end, workers)?, oneshot::channel());
        task.inbox.post(Command::Open(opened)).map_err(|(_, reason)| reason)?;
        opening.await.unwrap_or_else(|_| Err(error!(PeerLost, "the link was closed")))?;
        Ok(Self { shared, task, registry: Arc::clone(registry) })
    }
}

impl ReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<Target>, completion: Arc<Completion>) {
        let (exposed, served): (Vec<_>, Vec<_>) =
            targets.into_iter().partition(|target| target.exposure.is_some());
        let exposed = (!exposed.is_empty())
            .then(|| (ReadId(read.0 | EXPOSED_BIT), Pull::of_exposed(exposed, Arc::clone(&completion))));
        let served = (!served.is_empty()).then(|| (read, Ok(Pull::new(served, Arc::clone(&completion)))));
        for (id, pull) in exposed.into_iter().chain(served) {
            let posted = pull.and_then(|pull| {
                self.task.inbox.post(Command::Pull(id, Box::new(pull))).map_err(|(_, reason)| reason)
            });
            posted.unwrap_or_else(|reason| completion.abort(&reason));
        }
    }

    fn reaches_unmapped(&self) -> bool {
        !self.shared.is_falling_back.load(Ordering::Relaxed)
    }

    fn abort(&mut self, read: ReadId) {
        let _ = self.task.inbox.post(Command::Abort(read));
    }

    fn progress(&self) -> u64 {
        self.shared.progress.get() + self.shared.tcp.as_ref().map_or(0, Receiver::progress)
    }

    fn device_direct(&self) -> Option<&dyn DeviceDirect> {
        Some(&*self.registry)
    }
}

struct Pulling {
    /// The nearest first. They drop, and so drain, before the pulls and the buffers.
    rails: Vec<Rail>,
    pulls: FxHashMap<ReadId, Box<Pull>>,
    /// The pulls, in the order in which they next get a chain.
    turns: VecDeque<ReadId>,
    /// Those that came before their pulls.
    descriptions: FxHashMap<ReadId, Description>,
    /// One number stands for a slot on each side.
    free_slots: Vec<u8>,
    packing: Vec<Chunk>,
    packed: VecDeque<(Chunk, Place)>,
    probe: Lazy,
    slots: Lazy,
    opening: Option<oneshot::Sender<Result<()>>>,
    /// When work last arrived at an idle end, or advanced.
    moved_at: Instant,
    /// A rail that was up has failed since then.
    stumbled: bool,
    stall_timeout: Duration,
    timer: Timer,
    context: Context<Command>,
    shared: Arc<Shared>,
    registry: Arc<Registry>,
}

impl Pulling {
    fn tell(&mut self, message: &ToOwner) {
        self.context.port.link.queue(message);
    }

    fn advance(&mut self, progress: u64) {
        self.shared.progress.add(progress);
        (self.moved_at, self.stumbled) = (Instant::now(), false);
    }

    fn begin(&mut self, read: ReadId, mut pull: Box<Pull>) {
        if self.pulls.is_empty() {
            self.advance(0);
        }
        match self.descriptions.remove(&read).map(|description| pull.describe(description)) {
            Some(Ok(())) => {}
            Some(Err(error)) => pull.completion.abort(&error),
            None if pull.exposed => {}
            None => self.tell(&ToOwner::Awaiting { read }),
        }
        let pieces = pull.views.iter().enumerate().map(|(piece, view)| (pull.targets.sg_list(piece), view));
        let (inbox, completion) = (Arc::clone(&self.context.inbox), Arc::downgrade(&pull.completion));
        let report =
            move |keys| inbox.post(Command::Registered(read, keys)).is_ok() && completion.strong_count() > 0;
        pull.ours = self.registry.resolve(Survey::new(pieces, Role::Reader), report);
        self.pulls.insert(read, pull);
        self.turns.push_back(read);
    }

    /// Lets go of the pulls that have ended, and hands to `tcp` those that are to go on there.
    fn retire(&mut self) {
        let ended = |pull: &Pull| pull.posted == 0 && (pull.unlanded_bytes == 0 || !pull.is_running());
        for (read, mut pull) in self.pulls.extract_if(|_, pull| ended(pull)) {
            self.turns.retain(|&other| other != read);
            pull.flush();
            let completion = Arc::clone(&pull.completion);
            let (landed, exposed) = (pull.unlanded_bytes == 0, pull.exposed);
            let Pull { targets, indices, .. } = *{ pull };
            match &self.shared.tcp {
                _ if completion.is_aborted() => {}
                Some(tcp) if !landed => {
                    completion.mark_fallback();
                    // SAFETY: the contract of `pull`, whose completion this is.
                    unsafe { tcp.pull(read, targets, indices, &completion) };
                }
                _ => {
                    self.shared.is_falling_back.fetch_and(exposed, Ordering::Relaxed);
                    completion.settle(targets.len());
                }
            }
        }
    }

    /// Sends a pull over `tcp` instead, if that is allowed. `taken` are bytes of it that `rdma` has given up.
    fn divert(&mut self, read: ReadId, taken: Range<u64>, reason: &Error) {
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
            std::mem::take(&mut pull.untaken)
                .into_iter()
                .chain([taken])
                .for_each(|range| pull.fail(range, &again, true));
        }
    }
}

impl End for Pulling {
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
            Command::Probe(rail, queue, place) => {
                if let Err(reason) = queue.and_then(|queue| self.admit(rail, *queue, place)) {
                    self.lose_rail(rail, Some(reason));
                }
            }
            Command::Abort(read) => self.shared.tcp.iter().for_each(|tcp| tcp.abort(read)),
        }
    }

    fn handle_message(&mut self, message: ToReader) -> Result<()> {
        match message {
            ToReader::Connected { rail, answer } => self.handle_connected(rail as usize, answer)?,
            ToReader::Described { read, description } => match self.pulls.get_mut(&read) {
                Some(pull) if pull.theirs.is_none() => pull.describe(description)?,
                Some(_) => {}
                None => {
                    ensure!(
                        self.descriptions.len() < DESCRIPTIONS_MAX,
                        Io,
                        "the owner described too many reads"
                    );
                    self.descriptions.insert(read, description);
                }
            },
            ToReader::Registering => self.advance(1),
            ToReader::Released { read } => {
                self.descriptions.remove(&read);
                // Its memory may go at any moment. What the owner packs instead fails the check.
                if let Some(pull) = self.pulls.get_mut(&read) {
                    pull.theirs = Some(Description::default());
                }
            }
            ToReader::Packed { slot, place } => self.handle_packed(slot, place)?,
        }
        Ok(())
    }

    fn handle_ready(&mut self, tokens: &[u64]) -> Result<()> {
        if tokens.contains(&TIMER) {
            self.timer.clear();
        }
        tokens
            .iter()
            .filter_map(|token| token.checked_sub(FIRST_RAIL))
            .for_each(|rail| self.harvest(rail as usize));
        self.feed();
        self.keep_rails()?;
        self.retire();
        Ok(())
    }

    fn fail(&mut self, reason: &Error, unseen: Vec<Command>) {
        self.rails.clear();
        self.opening.take().map(|opened| opened.send(Err(reason.clone())));
        for (_, mut pull) in self.pulls.drain() {
            pull.completion.abort(reason);
            pull.flush();
        }
        self.shared.tcp.iter().for_each(|tcp| tcp.fail(reason));
        for command in unseen {
            if let Command::Pull(_, pull) = command {
                pull.completion.abort(reason);
            }
        }
    }
}
