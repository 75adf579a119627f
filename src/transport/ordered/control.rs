//! The thread that drives one device's [`Order`]: it talks to other devices and feeds the worker.
//!
//! It never calls the vendor and never waits for the device, so it answers pings and fails steps on
//! time while the worker is stuck.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;

use super::executor::{Executor, Job, Report, Signal, Work};
use super::queue::{Command, Connector, DeviceQueue, Submission};
use super::task::{Load, Share};
use super::wires::{Frame, Payload, TICKS_PER_STALL, Wires};
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::PeerId;
use crate::link::Link;
use crate::order::{Action, Comm, GroupId, Launch, Order, RankId, StepId, Turns};
use crate::os::Poller;
use crate::os::thread::lock;

const INBOX: u64 = 0;
/// Attempts at a step of a transfer that the vendor's library fails, each on a new communicator.
const ATTEMPTS_MAX: u32 = 3;
/// A step that creates its communicator has this many stall timeouts, since that takes seconds.
const CREATION_STALLS: u32 = 6;
/// Of one reduction: one runs while the next is agreed.
const SLICES_AHEAD: usize = 2;

struct Running {
    step: StepId,
    /// `None` once it has been told to stop.
    signals: Option<mpsc::Sender<Signal>>,
    stopping_ticks: u32,
}

/// A step that this rank has launched as its coordinator.
struct Watch {
    serial: u64,
    step: StepId,
    /// It counts once the step has started everywhere.
    ticks_left: Option<u32>,
    creates: bool,
}

#[derive(Clone, Copy)]
enum Partner {
    Owner(RankId),
    Group(GroupId),
}

struct Dialling {
    rank_id: RankId,
    connector: Arc<dyn Connector>,
    submissions: Vec<Submission>,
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
    wires: Wires,
    order: Order<Payload>,
    turns: Turns<Share>,
    /// Those that the order has, by serial.
    shares: FxHashMap<u64, (Share, Partner)>,
    /// The shares that wait for earlier ones, and what keeps the group open.
    groups: FxHashMap<GroupId, (VecDeque<Share>, Arc<()>)>,
    dialling: FxHashMap<u64, Dialling>,
    running: Option<Running>,
    watches: Vec<Watch>,
    /// The step for which each rank, this one included, stands ready to create a communicator.
    arrivals: FxHashMap<RankId, (StepId, bool)>,
    last_serial: u64,
    start: Instant,
}

impl Control {
    pub fn new(queue: &Arc<DeviceQueue>, pairs_max: usize) -> Result<Self> {
        let (poller, me) = (Arc::new(Poller::new()?), queue.rank_id());
        poller.add(&*queue.inbox, INBOX, EventFlags::IN)?;
        let (shares, groups, dialling, watches, arrivals) = Default::default();
        let order = Order::new(me, pairs_max);
        #[cfg(debug_assertions)]
        let order = order.by_arrival(crate::os::env::number("DEBUG_ARRIVAL_ORDER", 0..=1)? == Some(1));
        Ok(Self {
            queue: Arc::clone(queue),
            executor: Arc::new(Mutex::new(Executor::new(queue))),
            wires: Wires::new(&poller),
            poller,
            order,
            turns: Turns::new(me),
            shares,
            groups,
            dialling,
            running: None,
            watches,
            arrivals,
            last_serial: 0,
            start: Instant::now(),
        })
    }

    pub fn run(mut self) {
        let stopped = catch_unwind(AssertUnwindSafe(|| self.serve()));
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
            let until_turn = self.turns.next_timeout(now).map_or(Duration::MAX, |due| due - now);
            let ready = self.poller.wait::<16>(until_tick.min(until_turn));
            for &token in &ready {
                self.wires.rank_id_of(token).into_iter().for_each(|rank_id| self.read(rank_id));
            }
            if ready.contains(&INBOX) {
                for command in self.queue.inbox.take() {
                    if let Some(stopped) = self.obey(command) {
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

    fn obey(&mut self, command: Command) -> Option<mpsc::Sender<()>> {
        self.open_groups(None);
        match command {
            Command::Run(Some((rank_id, connector)), submission) if !self.wires.reaches(rank_id) => {
                self.dial(rank_id, connector, submission)
            }
            Command::Run(rank_id, submission) => self.submit(rank_id.map(|rank_id| rank_id.0), submission),
            Command::Close(group_id, cause) => self.order.close_group(group_id, &cause),
            Command::Accepted(rank_id, peer, link) => match self.add_wire(rank_id, peer, link) {
                Ok(()) => self.read(rank_id),
                Err(error) => tracing::warn!(%peer, %error, "cannot take a device's wire"),
            },
            Command::Dialled(serial, link) => self.handle_dialled(serial, link),
            Command::Report(report) => self.handle_report(report),
            Command::Stop(stopped) => return Some(stopped),
        }
        None
    }

    /// `reading` is a rank whose frames are about to be handled.
    fn open_groups(&mut self, reading: Option<RankId>) {
        let openings = std::mem::take(&mut *lock(&self.queue.openings));
        for (group_id, ranks, token) in openings {
            // A rank may have given this one up long ago, which must not take the new group along.
            for &rank_id in ranks.iter().filter(|&&rank_id| Some(rank_id) != reading) {
                if self.wires.has_hung_up(rank_id) {
                    self.read(rank_id);
                }
            }
            self.order.open_group(group_id, ranks);
            self.groups.insert(group_id, (VecDeque::new(), token));
        }
    }

    fn add_wire(&mut self, rank_id: RankId, peer: PeerId, link: Link) -> Result<()> {
        // A rank that has given this one up has closed its old wires, which must not take the new one along.
        self.read(rank_id);
        self.wires.add(rank_id, peer, link)
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Each connector dials for itself, since the peers at its ends may close while their devices live on.
    fn dial(&mut self, rank_id: RankId, connector: Arc<dyn Connector>, submission: Submission) {
        let mut open = self.dialling.values_mut();
        if let Some(dialling) =
            open.find(|dialling| dialling.rank_id == rank_id && Arc::ptr_eq(&dialling.connector, &connector))
        {
            return dialling.submissions.push(submission);
        }
        let serial = self.next_serial();
        let dialled = Dialled(Arc::clone(&self.queue), serial, Err(error!(Closed, "the peer is closed")));
        let then = move |link| {
            let mut dialled = dialled;
            drop(std::mem::replace(&mut dialled.2, link));
        };
        connector.dial(self.queue.rank_id(), rank_id, Box::new(then));
        self.dialling.insert(serial, Dialling { rank_id, connector, submissions: vec![submission] });
    }

    fn handle_dialled(&mut self, serial: u64, link: Result<Link>) {
        let Some(Dialling { rank_id, connector, submissions }) = self.dialling.remove(&serial) else {
            return;
        };
        let added = link.and_then(|link| self.add_wire(rank_id, connector.peer(), link));
        for submission in submissions {
            match (&added, submission) {
                (Err(cause), Submission::Pull(shares) | Submission::Reduce(_, shares)) => {
                    let error =
                        cause.context(format_args!("cannot reach the device of peer {}", connector.peer()));
                    shares.into_iter().for_each(|share| share.end(Err(error.clone())));
                }
                (_, submission) => self.submit(Some(rank_id), submission),
            }
        }
        self.read(rank_id);
    }

    fn submit(&mut self, rank_id: Option<RankId>, submission: Submission) {
        match (submission, rank_id) {
            (Submission::Pull(shares), Some(owner)) => {
                shares.into_iter().for_each(|share| self.turns.push(owner, share))
            }
            (Submission::Reduce(group_id, shares), _) => {
                let mut shares = VecDeque::from(shares);
                shares
                    .drain(..shares.len().min(SLICES_AHEAD))
                    .for_each(|share| self.collect(group_id, share));
                self.groups.entry(group_id).or_default().0 = shares;
            }
            _ => {}
        }
    }

    fn collect(&mut self, group_id: GroupId, share: Share) {
        let serial = self.next_serial();
        self.shares.insert(serial, (share, Partner::Group(group_id)));
        self.order.collect(group_id, Payload { serial, parcel: None });
    }

    fn read(&mut self, rank_id: RankId) {
        let (frames, standing) = self.wires.read(rank_id);
        if standing.is_ok() {
            self.open_groups(Some(rank_id));
        }
        let handled = frames.into_iter().try_for_each(|frame| self.handle_frame(rank_id, frame));
        if let Err(cause) = handled.and(standing) {
            self.lose(rank_id, &cause);
        }
    }

    fn handle_frame(&mut self, rank_id: RankId, frame: Frame) -> Result<()> {
        self.turns.hear(rank_id);
        match frame {
            Frame::Order(message) => self.order.handle(rank_id, message)?,
            Frame::Arrived { step, plain } => self.arrive(rank_id, step, plain),
            Frame::Id(step, id) if step.coordinator == rank_id => self.signal(step, Signal::Id(id)),
            Frame::Ping => self.wires.send(rank_id, &Frame::Pong),
            Frame::Id(..) | Frame::Pong => {}
        }
        self.perform_all();
        Ok(())
    }

    fn lose(&mut self, rank_id: RankId, cause: &Error) {
        let error = self.wires.close(rank_id, cause);
        if self.order.awaited().contains(&rank_id) {
            tracing::warn!(device = ?self.queue.accelerator, %error, "lost another device");
        }
        self.arrivals.remove(&rank_id);
        self.turns.take(rank_id).into_iter().for_each(|share| share.end(Err(error.clone())));
        self.order.lose(rank_id, &error);
        self.perform_all();
    }

    fn tick(&mut self) {
        let limit = self.queue.stall_timeout();
        for rank_id in self.wires.tick(&self.order.awaited()) {
            self.lose(rank_id, &error!(PeerLost, "it has been silent for {limit:?}"));
        }
        self.watches.retain(|watch| self.order.has_step(watch.step));
        for Watch { step, ticks_left, creates, .. } in &mut self.watches {
            let Some(ticks) = ticks_left else { continue };
            *ticks = ticks.saturating_sub(1);
            if *ticks == 0 {
                let (what, limit) = match creates {
                    true => ("the creation of a communicator", limit.saturating_mul(CREATION_STALLS)),
                    false => ("a step", limit),
                };
                let transport = self.queue.transport;
                self.order.drop_step(
                    *step,
                    &error!(PeerLost, "{what} of {transport} has made no progress for {limit:?}"),
                );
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
            let Some((owner, share)) = self.turns.pop(self.start.elapsed()) else { return };
            match (&share.load, share.task.memory().is_some()) {
                (Load::Parcel(parcel), true) => {
                    let payload = Payload { serial: self.next_serial(), parcel: Some(Arc::clone(parcel)) };
                    self.shares.insert(payload.serial, (share, Partner::Owner(owner)));
                    self.order.read(owner, payload);
                }
                _ => self.turns.end(owner),
            }
        }
    }

    fn perform_all(&mut self) {
        while let Some(action) = self.order.poll_action() {
            match action {
                Action::Send(rank_id, message) => self.wires.send(rank_id, &Frame::Order(message)),
                Action::Launch(launch) => self.launch(launch),
                Action::Underway(step) => {
                    for watch in self.watches.iter_mut().filter(|watch| watch.step == step) {
                        // A little longer, so that a rank that has frozen is noticed, and named, first.
                        watch.ticks_left =
                            Some(TICKS_PER_STALL * if watch.creates { CREATION_STALLS } else { 1 } + 3);
                    }
                }
                Action::Release(comm) => {
                    self.running
                        .iter_mut()
                        .filter(|running| running.step.comm == comm)
                        .for_each(|running| running.signals = None);
                    self.on_worker(move |executor| executor.release(comm));
                }
                Action::Ended(payload, result) => self.end(payload.serial, result),
            }
        }
    }

    fn end(&mut self, serial: u64, result: Result<()>) {
        self.watches.retain(|watch| watch.serial != serial);
        let Some((mut share, partner)) = self.shares.remove(&serial) else { return };
        match partner {
            Partner::Owner(owner) => {
                self.turns.end(owner);
                share.attempts += 1;
                if let Err(error) = &result
                    && error.kind() == ErrorKind::Device
                    && share.attempts < ATTEMPTS_MAX
                {
                    tracing::warn!(%error, "trying a step again on a new communicator");
                    return self.turns.push(owner, share);
                }
            }
            Partner::Group(group_id) => {
                let waiting = self.groups.get_mut(&group_id).filter(|_| result.is_ok());
                waiting
                    .and_then(|group| group.0.pop_front())
                    .into_iter()
                    .for_each(|next| self.collect(group_id, next));
            }
        }
        share.end(result);
    }

    fn launch(&mut self, Launch { step, payload, creates, rank, size }: Launch<Payload>) {
        let (is_coordinator, comm) = (step.coordinator == self.queue.rank_id(), step.comm);
        let work = if is_coordinator || matches!(comm, Comm::Group(_)) {
            self.shares
                .get(&payload.serial)
                .map(|(share, _)| Work::Own(share.load.clone(), Arc::clone(&share.task)))
        } else {
            payload.parcel.map(Work::Send)
        };
        let Some(work) = work else {
            return self.order.fail(&error!(Io, "a step was requested without its payload"));
        };
        self.watches.extend(is_coordinator.then_some(Watch {
            serial: payload.serial,
            step,
            ticks_left: None,
            creates,
        }));
        let ((signal, signals), queue) = (mpsc::channel(), Arc::clone(&self.queue));
        self.running = Some(Running { step, signals: Some(signal), stopping_ticks: 0 });
        let job = Job { comm, rank, size, creates, work, signals };
        self.on_worker(move |executor| {
            let result = catch_unwind(AssertUnwindSafe(|| executor.run(job)));
            let result = result.unwrap_or_else(|panic| Err(Error::of_panic("a device's step", &*panic)));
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
            Report::Arrived { plain } => self.wires.send(step.coordinator, &Frame::Arrived { step, plain }),
            Report::Id(id) => {
                let frame = Frame::Id(step, id.clone());
                self.order
                    .correspondents(step.comm)
                    .into_iter()
                    .for_each(|rank_id| self.wires.send(rank_id, &frame));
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
            let plain = ranks
                .iter()
                .filter_map(|rank_id| self.arrivals.remove(rank_id))
                .filter(|arrival| arrival.1)
                .count()
                > 0;
            self.signal(step, Signal::MakeId { plain });
        }
    }

    fn signal(&self, step: StepId, signal: Signal) {
        if let Some(Running { signals: Some(signals), .. }) =
            self.running.as_ref().filter(|running| running.step == step)
        {
            let _ = signals.send(signal);
        }
    }
}
