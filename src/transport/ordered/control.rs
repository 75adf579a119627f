//! The thread that drives one device's [`Order`]: it talks to other devices and feeds the worker.
//!
//! It never calls the vendor and never waits for the device, so it answers pings and fails steps on
//! time while the worker is stuck.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;

use super::executor::{Executor, Job, Report, Signal, Work};
use super::links::{Frame, Links, Payload};
use super::queue::{Command, DeviceQueue, Dialer, JoinedGroup};
use super::task::{Operation, Subtask};
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::PeerId;
use crate::link::Link;
use crate::order::{Action, Comm, GroupId, Launch, Order, RankId, Rotation, StepId};
use crate::os::Poller;
use crate::os::thread::lock;
use crate::progress::{TICKS_PER_STALL, guarded};

const INBOX: u64 = 0;
/// Attempts at a step of a transfer that the vendor's library fails, each on a new communicator.
const ATTEMPTS_MAX: u32 = 3;
/// A step that creates its communicator has this many stall timeouts, since that takes seconds.
const CREATION_STALLS: u32 = 6;
/// The slices of one reduction that the order has at a time: one runs while the next is agreed.
const SLICES_AHEAD: usize = 2;

struct Running {
    step: StepId,
    /// `None` once it has been told to stop.
    signals: Option<mpsc::Sender<Signal>>,
    stopping_ticks: u32,
}

/// The stall timer of a step that this rank has launched as its coordinator.
struct Watchdog {
    /// It counts once the step has started everywhere.
    ticks_left: Option<u32>,
    creates: bool,
}

#[derive(Default)]
struct Group {
    /// The subtasks of the running reduction that wait for earlier ones.
    waiting: VecDeque<Subtask>,
    _open: Arc<()>,
}

struct Dialling {
    rank_id: RankId,
    dialer: Arc<dyn Dialer>,
    submissions: Vec<Vec<Subtask>>,
}

/// Reports a dial that was dropped as one that failed.
struct Dialled(Arc<DeviceQueue>, u64, Result<Link>);

impl Drop for Dialled {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.2, Err(error!(Closed, "the dial has ended")));
        self.0.post(Command::Dialled(self.1, outcome));
    }
}

pub(super) struct Control {
    queue: Arc<DeviceQueue>,
    executor: Arc<Mutex<Executor>>,
    poller: Arc<Poller>,
    links: Links,
    order: Order<Payload>,
    rotation: Rotation<Subtask>,
    /// The subtasks that the order has, by serial.
    subtasks: FxHashMap<u64, Subtask>,
    groups: FxHashMap<GroupId, Group>,
    dialling: FxHashMap<u64, Dialling>,
    running: Option<Running>,
    watchdogs: FxHashMap<StepId, Watchdog>,
    /// The step for which each rank, this one included, stands ready to create a communicator, and
    /// whether it needs a plain one.
    arrivals: FxHashMap<RankId, (StepId, bool)>,
    last_serial: u64,
    start: Instant,
}

impl Control {
    pub fn new(queue: &Arc<DeviceQueue>, pairs_max: usize) -> Result<Self> {
        let (poller, me) = (Arc::new(Poller::new()?), queue.rank_id());
        poller.add(&*queue.inbox, INBOX, EventFlags::IN)?;
        let order = Order::new(me, pairs_max);
        #[cfg(debug_assertions)]
        let order = order.by_arrival(crate::os::env::number("DEBUG_ARRIVAL_ORDER", 0..=1)? == Some(1));
        Ok(Self {
            queue: Arc::clone(queue),
            executor: Arc::new(Mutex::new(Executor::new(queue))),
            links: Links::new(&poller),
            poller,
            order,
            rotation: Rotation::new(me),
            subtasks: FxHashMap::default(),
            groups: FxHashMap::default(),
            dialling: FxHashMap::default(),
            running: None,
            watchdogs: FxHashMap::default(),
            arrivals: FxHashMap::default(),
            last_serial: 0,
            start: Instant::now(),
        })
    }

    pub fn run(mut self) {
        let stopped = guarded("a device's queue", || self.serve());
        drop(self.queue.inbox.close());
        let accelerator = self.queue.accelerator;
        self.on_worker(move |executor| {
            executor.close();
            // Behind the freeing of the staging memory.
            accelerator.on_worker(move || drop(stopped));
        });
    }

    fn serve(&mut self) -> mpsc::Sender<()> {
        let mut last_tick = Instant::now();
        loop {
            let period = (self.queue.stall_timeout() / TICKS_PER_STALL).max(Duration::from_millis(1));
            let now = self.start.elapsed();
            let is_idle = self.running.is_none() && self.order.is_idle();
            let until_tick = if is_idle { Duration::MAX } else { period.saturating_sub(last_tick.elapsed()) };
            let until_turn = self.rotation.next_timeout(now).map_or(Duration::MAX, |due| due - now);
            let ready = self.poller.wait::<16>(until_tick.min(until_turn));
            for &token in &ready {
                if let Some(rank_id) = self.links.rank_id_of(token) {
                    self.read(rank_id);
                }
            }
            if ready.contains(&INBOX) {
                for command in self.queue.inbox.take() {
                    if let Some(stopped) = self.handle_command(command) {
                        return stopped;
                    }
                    self.act();
                }
            }
            if last_tick.elapsed() >= period {
                last_tick = Instant::now();
                self.tick();
            }
            self.act();
            self.groups.retain(|&group_id, _| self.order.has_group(group_id));
        }
    }

    fn handle_command(&mut self, command: Command) -> Option<mpsc::Sender<()>> {
        self.open_groups(None);
        match command {
            Command::Submit(Some((rank_id, dialer)), subtasks) if !self.links.reaches(rank_id) => {
                self.dial(rank_id, dialer, subtasks)
            }
            Command::Submit(_, subtasks) => self.submit(subtasks),
            Command::Close(group_id, cause) => self.order.close_group(group_id, &cause),
            Command::Accepted(rank_id, peer, link) => match self.add_link(rank_id, peer, link) {
                Ok(()) => self.read(rank_id),
                Err(error) => tracing::warn!(%peer, %error, "cannot take a device's link"),
            },
            Command::Dialled(serial, link) => self.handle_dialled(serial, link),
            Command::Report(report) => self.handle_report(report),
            Command::Stop(stopped) => return Some(stopped),
        }
        None
    }

    /// `reading` is a rank whose frames are about to be handled.
    fn open_groups(&mut self, reading: Option<RankId>) {
        let joined = std::mem::take(&mut *lock(&self.queue.joined));
        for JoinedGroup { id, ranks, open } in joined {
            // A rank may have given this one up long ago, which must not take the new group along.
            for &rank_id in ranks.iter().filter(|&&rank_id| Some(rank_id) != reading) {
                if self.links.has_hung_up(rank_id) {
                    self.read(rank_id);
                }
            }
            self.order.open_group(id, ranks);
            self.groups.insert(id, Group { waiting: VecDeque::new(), _open: open });
        }
    }

    fn add_link(&mut self, rank_id: RankId, peer: PeerId, link: Link) -> Result<()> {
        // A rank that has given this one up has closed its old links, which must not take the new one along.
        self.read(rank_id);
        self.links.add(rank_id, peer, link)
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Each dialer dials for itself, since the peers at its ends may close while their devices live on.
    fn dial(&mut self, rank_id: RankId, dialer: Arc<dyn Dialer>, subtasks: Vec<Subtask>) {
        let mut to_rank = self.dialling.values_mut().filter(|dialling| dialling.rank_id == rank_id);
        if let Some(dialling) = to_rank.find(|dialling| Arc::ptr_eq(&dialling.dialer, &dialer)) {
            return dialling.submissions.push(subtasks);
        }
        let serial = self.next_serial();
        let dialled = Dialled(Arc::clone(&self.queue), serial, Err(error!(Closed, "the peer is closed")));
        let then = move |link| {
            let mut dialled = dialled;
            drop(std::mem::replace(&mut dialled.2, link));
        };
        dialer.dial(self.queue.rank_id(), rank_id, Box::new(then));
        self.dialling.insert(serial, Dialling { rank_id, dialer, submissions: vec![subtasks] });
    }

    fn handle_dialled(&mut self, serial: u64, link: Result<Link>) {
        let Some(Dialling { rank_id, dialer, submissions }) = self.dialling.remove(&serial) else {
            return;
        };
        match link.and_then(|link| self.add_link(rank_id, dialer.peer(), link)) {
            Ok(()) => submissions.into_iter().for_each(|subtasks| self.submit(subtasks)),
            Err(cause) => {
                let error = cause.context(format_args!("cannot reach the device of peer {}", dialer.peer()));
                submissions.into_iter().flatten().for_each(|subtask| subtask.end(Err(error.clone())));
            }
        }
        self.read(rank_id);
    }

    fn submit(&mut self, subtasks: Vec<Subtask>) {
        for (index, subtask) in subtasks.into_iter().enumerate() {
            match subtask.operation {
                Operation::Receive(owner, _) => self.rotation.push(owner, subtask),
                Operation::Reduce(group_id, _) if index < SLICES_AHEAD => self.collect(group_id, subtask),
                Operation::Reduce(id, _) => self.groups.entry(id).or_default().waiting.push_back(subtask),
            }
        }
    }

    fn collect(&mut self, group_id: GroupId, subtask: Subtask) {
        let serial = self.next_serial();
        self.subtasks.insert(serial, subtask);
        self.order.collect(group_id, Payload { serial, transfer: None });
    }

    fn read(&mut self, rank_id: RankId) {
        let (frames, standing) = self.links.read(rank_id);
        if standing.is_ok() {
            self.open_groups(Some(rank_id));
        }
        let handled = frames.into_iter().try_for_each(|frame| self.handle_frame(rank_id, frame));
        if let Err(cause) = handled.and(standing) {
            self.lose(rank_id, &cause);
        }
    }

    fn handle_frame(&mut self, rank_id: RankId, frame: Frame) -> Result<()> {
        self.rotation.hear(rank_id);
        match frame {
            Frame::Order(message) => self.order.handle(rank_id, message)?,
            Frame::Arrived { step, plain } => self.arrive(rank_id, step, plain),
            Frame::Id(step, id) if step.coordinator == rank_id => self.signal(step, Signal::Id(id)),
            Frame::Ping => self.links.send(rank_id, &Frame::Pong),
            Frame::Id(..) | Frame::Pong => {}
        }
        self.perform_all();
        Ok(())
    }

    fn lose(&mut self, rank_id: RankId, cause: &Error) {
        let error = self.links.close(rank_id, cause);
        if self.order.awaited().contains(&rank_id) {
            tracing::warn!(device = ?self.queue.accelerator, %error, "lost another device");
        }
        self.arrivals.remove(&rank_id);
        self.rotation.take(rank_id).into_iter().for_each(|subtask| subtask.end(Err(error.clone())));
        self.order.lose(rank_id, &error);
        self.perform_all();
    }

    fn tick(&mut self) {
        let limit = self.queue.stall_timeout();
        for rank_id in self.links.tick(&self.order.awaited()) {
            self.lose(rank_id, &error!(PeerLost, "it has been silent for {limit:?}"));
        }
        self.watchdogs.retain(|&step, _| self.order.has_step(step));
        for (&step, Watchdog { ticks_left, creates }) in &mut self.watchdogs {
            let Some(ticks) = ticks_left else { continue };
            *ticks = ticks.saturating_sub(1);
            if *ticks == 0 {
                let (what, limit) = match creates {
                    true => ("the creation of a communicator", limit.saturating_mul(CREATION_STALLS)),
                    false => ("a step", limit),
                };
                let transport = self.queue.transport;
                let stalled = error!(PeerLost, "{what} of {transport} has made no progress for {limit:?}");
                self.order.drop_step(step, &stalled);
            }
        }
        if let Some(Running { signals: None, stopping_ticks, .. }) = &mut self.running {
            *stopping_ticks += 1;
            if *stopping_ticks == TICKS_PER_STALL {
                let device = self.queue.accelerator;
                tracing::warn!(?device, "the device is stalled in a call that cannot be interrupted");
            }
        }
    }

    /// Requests the steps whose turn has come, and does what the order says.
    fn act(&mut self) {
        loop {
            self.perform_all();
            let Some((owner, subtask)) = self.rotation.pop(self.start.elapsed()) else { return };
            match (&subtask.operation, subtask.task.memory().is_some()) {
                (Operation::Receive(_, transfer), true) => {
                    let payload =
                        Payload { serial: self.next_serial(), transfer: Some(Arc::clone(transfer)) };
                    self.subtasks.insert(payload.serial, subtask);
                    self.order.read(owner, payload);
                }
                _ => self.rotation.end(owner),
            }
        }
    }

    fn perform_all(&mut self) {
        while let Some(action) = self.order.poll_action() {
            match action {
                Action::Send(rank_id, message) => self.links.send(rank_id, &Frame::Order(message)),
                Action::Launch(launch) => self.launch(launch),
                Action::Underway(step) => {
                    if let Some(watchdog) = self.watchdogs.get_mut(&step) {
                        let stalls = if watchdog.creates { CREATION_STALLS } else { 1 };
                        // A little longer, so that a rank that has frozen is noticed, and named, first.
                        watchdog.ticks_left = Some(TICKS_PER_STALL * stalls + 3);
                    }
                }
                Action::Release(comm) => {
                    if let Some(running) = self.running.as_mut().filter(|running| running.step.comm == comm) {
                        running.signals = None;
                    }
                    self.on_worker(move |executor| executor.release(comm));
                }
                Action::Ended(payload, result) => self.end(payload.serial, result),
            }
        }
    }

    fn end(&mut self, serial: u64, result: Result<()>) {
        let Some(mut subtask) = self.subtasks.remove(&serial) else { return };
        match subtask.operation {
            Operation::Receive(owner, _) => {
                self.rotation.end(owner);
                subtask.attempts += 1;
                if let Err(error) = &result
                    && error.kind() == ErrorKind::Device
                    && subtask.attempts < ATTEMPTS_MAX
                {
                    tracing::warn!(%error, "trying a step again on a new communicator");
                    return self.rotation.push(owner, subtask);
                }
            }
            Operation::Reduce(group_id, _) => {
                let group = self.groups.get_mut(&group_id).filter(|_| result.is_ok());
                if let Some(next) = group.and_then(|group| group.waiting.pop_front()) {
                    self.collect(group_id, next);
                }
            }
        }
        subtask.end(result);
    }

    fn launch(&mut self, Launch { step, payload, creates, rank, size }: Launch<Payload>) {
        let (is_coordinator, comm) = (step.coordinator == self.queue.rank_id(), step.comm);
        let work = if is_coordinator || matches!(comm, Comm::Group(_)) {
            let subtask = self.subtasks.get(&payload.serial);
            subtask.map(|subtask| Work::Own(subtask.operation.clone(), Arc::clone(&subtask.task)))
        } else {
            payload.transfer.map(Work::Send)
        };
        let Some(work) = work else {
            return self.order.fail(&error!(Io, "a step was requested without its payload"));
        };
        if is_coordinator {
            self.watchdogs.retain(|&step, _| self.order.has_step(step));
            self.watchdogs.insert(step, Watchdog { ticks_left: None, creates });
        }
        let ((signal, signals), queue) = (mpsc::channel(), Arc::clone(&self.queue));
        self.running = Some(Running { step, signals: Some(signal), stopping_ticks: 0 });
        let job = Job { comm, rank, size, creates, work, signals };
        self.on_worker(move |executor| {
            let result = guarded("a device's step", || executor.run(job)).flatten();
            queue.post(Command::Report(Report::Ended(result)));
        });
    }

    fn on_worker(&self, job: impl FnOnce(&mut Executor) + Send + 'static) {
        let executor = Arc::clone(&self.executor);
        self.queue.accelerator.on_worker(move || job(&mut lock(&executor)));
    }

    fn handle_report(&mut self, report: Report) {
        let Some(Running { step, ref signals, .. }) = self.running else { return };
        match report {
            Report::Ended(result) => {
                self.running = None;
                match result {
                    Ok(()) => self.order.finish(),
                    Err(cause) => self.order.fail(&cause),
                }
            }
            _ if signals.is_none() => {}
            Report::Started => self.order.start(),
            Report::Arrived { plain } if step.coordinator == self.queue.rank_id() => {
                self.arrive(step.coordinator, step, plain)
            }
            Report::Arrived { plain } => self.links.send(step.coordinator, &Frame::Arrived { step, plain }),
            Report::Id(id) => {
                for rank_id in self.order.correspondents(step.comm) {
                    self.links.send(rank_id, &Frame::Id(step, id.clone()));
                }
                self.signal(step, Signal::Id(id));
            }
        }
    }

    /// An id opens a listener that gives up after a while, so it is made only when every rank is waiting for it.
    fn arrive(&mut self, rank_id: RankId, step: StepId, plain: bool) {
        self.arrivals.insert(rank_id, (step, plain));
        let mut ranks = self.order.correspondents(step.comm);
        ranks.push(self.queue.rank_id());
        if ranks.iter().all(|rank_id| self.arrivals.get(rank_id).is_some_and(|arrival| arrival.0 == step)) {
            let plain = ranks.iter().any(|rank_id| self.arrivals[rank_id].1);
            self.arrivals.retain(|rank_id, _| !ranks.contains(rank_id));
            self.signal(step, Signal::MakeId { plain });
        }
    }

    fn signal(&self, step: StepId, signal: Signal) {
        let running = self.running.as_ref().filter(|running| running.step == step);
        if let Some(Running { signals: Some(signals), .. }) = running {
            let _ = signals.send(signal);
        }
    }
}
