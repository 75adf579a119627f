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

use super::station::{Command, Errand, Route, Station};
use super::task::{Load, Share};
use super::wires::{Cargo, Frame, TICKS_PER_STALL, Wires};
use super::workshop::{Cue, Job, Report, Work, Workshop};
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::PeerId;
use crate::link::Link;
use crate::order::{Action, Circle, Comm, Launch, Order, Party, StepId, Turns};
use crate::os::Poller;
use crate::os::thread::lock;

const WAKER: u64 = 0;
/// Attempts at a step of a transfer that the vendor's library fails, each on a new communicator.
const ATTEMPTS_MAX: u32 = 3;
/// A step that creates its communicator has this many stall timeouts, since that takes seconds.
const CREATION_STALLS: u32 = 6;
/// Of one reduction: one runs while the next is agreed.
const SLICES_AHEAD: usize = 2;

struct Running {
    step: StepId,
    /// `None` once it has been told to stop.
    cues: Option<mpsc::Sender<Cue>>,
    stopping_ticks: u32,
}

/// A step that this party has launched as its hub.
struct Watch {
    serial: u64,
    step: StepId,
    /// It counts once the step has started everywhere.
    ticks_left: Option<u32>,
    creates: bool,
}

#[derive(Clone, Copy)]
enum Partner {
    Owner(Party),
    Group(Circle),
}

struct Dialling {
    party: Party,
    route: Arc<dyn Route>,
    errands: Vec<Errand>,
}

/// Reports a dial that was dropped as one that failed.
struct Dialled(Arc<Station>, u64, Result<Link>);

impl Drop for Dialled {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.2, Err(error!(Closed, "the dial has ended")));
        self.0.post(Command::Dialled(self.1, outcome));
    }
}

pub(super) struct Control {
    station: Arc<Station>,
    workshop: Arc<Mutex<Workshop>>,
    poller: Arc<Poller>,
    wires: Wires,
    order: Order<Cargo>,
    turns: Turns<Share>,
    /// Those that the order has, by serial.
    shares: FxHashMap<u64, (Share, Partner)>,
    /// The shares that wait for earlier ones, and what keeps the group open.
    groups: FxHashMap<Circle, (VecDeque<Share>, Arc<()>)>,
    dialling: FxHashMap<u64, Dialling>,
    running: Option<Running>,
    watches: Vec<Watch>,
    /// The step for which each party, this one included, stands ready to create a communicator.
    arrivals: FxHashMap<Party, (StepId, bool)>,
    last_serial: u64,
    start: Instant,
}

impl Control {
    pub fn new(station: &Arc<Station>, pairs_max: usize) -> Result<Self> {
        let (poller, me) = (Arc::new(Poller::new()?), station.party());
        poller.add(&station.waker, WAKER, EventFlags::IN)?;
        let (shares, groups, dialling, watches, arrivals) = Default::default();
        let order = Order::new(me, pairs_max);
        #[cfg(debug_assertions)]
        let order = order.by_arrival(crate::os::env::number("DEBUG_ARRIVAL_ORDER", 0..=1)? == Some(1));
        Ok(Self {
            station: Arc::clone(station),
            workshop: Arc::new(Mutex::new(Workshop::new(station))),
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
        let unread = lock(&self.station.inbox).take();
        drop(unread);
        let accelerator = self.station.accelerator;
        self.on_worker(move |workshop| {
            workshop.close();
            // Behind the freeing of the staging memory.
            accelerator.on_worker(move || drop(stopped));
        });
    }

    fn serve(&mut self) -> mpsc::Sender<()> {
        let mut last_tick = Instant::now();
        loop {
            let period = (self.station.stall_timeout() / TICKS_PER_STALL).max(Duration::from_millis(1));
            let now = self.start.elapsed();
            let is_idle = self.running.is_none() && self.order.is_idle();
            let until_tick = if is_idle { Duration::MAX } else { period.saturating_sub(last_tick.elapsed()) };
            let until_turn = self.turns.next_timeout(now).map_or(Duration::MAX, |due| due - now);
            let ready = self.poller.wait::<16>(until_tick.min(until_turn));
            for &token in &ready {
                self.wires.party_of(token).into_iter().for_each(|party| self.read(party));
            }
            if ready.contains(&WAKER) {
                self.station.waker.clear();
                let commands = lock(&self.station.inbox).replace(Vec::new());
                for command in commands.into_iter().flatten() {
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
            self.groups.retain(|&circle, _| self.order.has_group(circle));
        }
    }

    fn obey(&mut self, command: Command) -> Option<mpsc::Sender<()>> {
        self.open_groups(None);
        match command {
            Command::Run(Some((party, route)), errand) if !self.wires.reaches(party) => {
                self.dial(party, route, errand)
            }
            Command::Run(party, errand) => self.submit(party.map(|party| party.0), errand),
            Command::Close(circle, cause) => self.order.close_group(circle, &cause),
            Command::Accepted(party, peer, link) => match self.add_wire(party, peer, link) {
                Ok(()) => self.read(party),
                Err(error) => tracing::warn!(%peer, %error, "cannot take a device's wire"),
            },
            Command::Dialled(serial, link) => self.handle_dialled(serial, link),
            Command::Report(report) => self.handle_report(report),
            Command::Stop(stopped) => return Some(stopped),
        }
        None
    }

    /// `reading` is a party whose frames are about to be handled.
    fn open_groups(&mut self, reading: Option<Party>) {
        let openings = std::mem::take(&mut *lock(&self.station.openings));
        for (circle, parties, token) in openings {
            // A party may have given this one up long ago, which must not take the new group along.
            for &party in parties.iter().filter(|&&party| Some(party) != reading) {
                if self.wires.has_hung_up(party) {
                    self.read(party);
                }
            }
            self.order.open_group(circle, parties);
            self.groups.insert(circle, (VecDeque::new(), token));
        }
    }

    fn add_wire(&mut self, party: Party, peer: PeerId, link: Link) -> Result<()> {
        // A party that has given this one up has closed its old wires, which must not take the new one along.
        self.read(party);
        self.wires.add(party, peer, link)
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Each route dials for itself, since the peers at its ends may close while their devices live on.
    fn dial(&mut self, party: Party, route: Arc<dyn Route>, errand: Errand) {
        let mut open = self.dialling.values_mut();
        if let Some(dialling) =
            open.find(|dialling| dialling.party == party && Arc::ptr_eq(&dialling.route, &route))
        {
            return dialling.errands.push(errand);
        }
        let serial = self.next_serial();
        let dialled = Dialled(Arc::clone(&self.station), serial, Err(error!(Closed, "the peer is closed")));
        let then = move |link| {
            let mut dialled = dialled;
            drop(std::mem::replace(&mut dialled.2, link));
        };
        route.dial(self.station.party(), party, Box::new(then));
        self.dialling.insert(serial, Dialling { party, route, errands: vec![errand] });
    }

    fn handle_dialled(&mut self, serial: u64, link: Result<Link>) {
        let Some(Dialling { party, route, errands }) = self.dialling.remove(&serial) else { return };
        let added = link.and_then(|link| self.add_wire(party, route.peer(), link));
        for errand in errands {
            match (&added, errand) {
                (Err(cause), Errand::Pull(shares) | Errand::Reduce(_, shares)) => {
                    let error =
                        cause.context(format_args!("cannot reach the device of peer {}", route.peer()));
                    shares.into_iter().for_each(|share| share.end(Err(error.clone())));
                }
                (_, errand) => self.submit(Some(party), errand),
            }
        }
        self.read(party);
    }

    fn submit(&mut self, party: Option<Party>, errand: Errand) {
        match (errand, party) {
            (Errand::Pull(shares), Some(owner)) => {
                shares.into_iter().for_each(|share| self.turns.push(owner, share))
            }
            (Errand::Reduce(circle, shares), _) => {
                let mut shares = VecDeque::from(shares);
                shares.drain(..shares.len().min(SLICES_AHEAD)).for_each(|share| self.collect(circle, share));
                self.groups.entry(circle).or_default().0 = shares;
            }
            _ => {}
        }
    }

    fn collect(&mut self, circle: Circle, share: Share) {
        let serial = self.next_serial();
        self.shares.insert(serial, (share, Partner::Group(circle)));
        self.order.collect(circle, Cargo { serial, parcel: None });
    }

    fn read(&mut self, party: Party) {
        let (frames, standing) = self.wires.read(party);
        if standing.is_ok() {
            self.open_groups(Some(party));
        }
        let handled = frames.into_iter().try_for_each(|frame| self.handle_frame(party, frame));
        if let Err(cause) = handled.and(standing) {
            self.lose(party, &cause);
        }
    }

    fn handle_frame(&mut self, party: Party, frame: Frame) -> Result<()> {
        self.turns.hear(party);
        match frame {
            Frame::Order(message) => self.order.handle(party, message)?,
            Frame::Arrived { step, plain } => self.arrive(party, step, plain),
            Frame::Id(step, id) if step.hub == party => self.cue(step, Cue::Id(id)),
            Frame::Ping => self.wires.send(party, &Frame::Pong),
            Frame::Id(..) | Frame::Pong => {}
        }
        self.perform_all();
        Ok(())
    }

    fn lose(&mut self, party: Party, cause: &Error) {
        let error = self.wires.close(party, cause);
        if self.order.awaited().contains(&party) {
            tracing::warn!(device = ?self.station.accelerator, %error, "lost another device");
        }
        self.arrivals.remove(&party);
        self.turns.take(party).into_iter().for_each(|share| share.end(Err(error.clone())));
        self.order.lose(party, &error);
        self.perform_all();
    }

    fn tick(&mut self) {
        let limit = self.station.stall_timeout();
        for party in self.wires.tick(&self.order.awaited()) {
            self.lose(party, &error!(PeerLost, "it has been silent for {limit:?}"));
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
                let transport = self.station.transport;
                self.order.drop_step(
                    *step,
                    &error!(PeerLost, "{what} of {transport} has made no progress for {limit:?}"),
                );
            }
        }
        if let Some(Running { cues: None, stopping_ticks, .. }) = &mut self.running {
            *stopping_ticks += 1;
            if *stopping_ticks == TICKS_PER_STALL {
                let device = self.station.accelerator;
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
                    let cargo = Cargo { serial: self.next_serial(), parcel: Some(Arc::clone(parcel)) };
                    self.shares.insert(cargo.serial, (share, Partner::Owner(owner)));
                    self.order.read(owner, cargo);
                }
                _ => self.turns.end(owner),
            }
        }
    }

    fn perform_all(&mut self) {
        while let Some(action) = self.order.poll_action() {
            match action {
                Action::Send(party, message) => self.wires.send(party, &Frame::Order(message)),
                Action::Launch(launch) => self.launch(launch),
                Action::Underway(step) => {
                    for watch in self.watches.iter_mut().filter(|watch| watch.step == step) {
                        // A little longer, so that a party that has frozen is noticed, and named, first.
                        watch.ticks_left =
                            Some(TICKS_PER_STALL * if watch.creates { CREATION_STALLS } else { 1 } + 3);
                    }
                }
                Action::Release(comm) => {
                    self.running
                        .iter_mut()
                        .filter(|running| running.step.comm == comm)
                        .for_each(|running| running.cues = None);
                    self.on_worker(move |workshop| workshop.release(comm));
                }
                Action::Ended(cargo, result) => self.end(cargo.serial, result),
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
            Partner::Group(circle) => {
                let waiting = self.groups.get_mut(&circle).filter(|_| result.is_ok());
                waiting
                    .and_then(|group| group.0.pop_front())
                    .into_iter()
                    .for_each(|next| self.collect(circle, next));
            }
        }
        share.end(result);
    }

    fn launch(&mut self, Launch { step, cargo, creates, rank, size }: Launch<Cargo>) {
        let (is_hub, comm) = (step.hub == self.station.party(), step.comm);
        let work = if is_hub || matches!(comm, Comm::Group(_)) {
            self.shares
                .get(&cargo.serial)
                .map(|(share, _)| Work::Own(share.load.clone(), Arc::clone(&share.task)))
        } else {
            cargo.parcel.map(Work::Send)
        };
        let Some(work) = work else {
            return self.order.fail(&error!(Io, "a step was requested without its cargo"));
        };
        self.watches.extend(is_hub.then_some(Watch {
            serial: cargo.serial,
            step,
            ticks_left: None,
            creates,
        }));
        let ((cue, cues), station) = (mpsc::channel(), Arc::clone(&self.station));
        self.running = Some(Running { step, cues: Some(cue), stopping_ticks: 0 });
        let job = Job { comm, rank, size, creates, work, cues };
        self.on_worker(move |workshop| {
            let result = catch_unwind(AssertUnwindSafe(|| workshop.run(job)));
            let result = result.unwrap_or_else(|panic| Err(Error::of_panic("a device's step", &*panic)));
            station.post(Command::Report(Report::Ended(result)));
        });
    }

    fn on_worker(&self, job: impl FnOnce(&mut Workshop) + Send + 'static) {
        let workshop = Arc::clone(&self.workshop);
        self.station.accelerator.on_worker(move || job(&mut lock(&workshop)));
    }

    fn handle_report(&mut self, report: Report) {
        let Some(Running { step, ref cues, .. }) = self.running else { return };
        match report {
            Report::Ended(result) => {
                self.running = None;
                match result {
                    Ok(()) => self.order.finish(),
                    Err(cause) => self.order.fail(&cause),
                }
            }
            _ if cues.is_none() => {}
            Report::Started => self.order.start(),
            Report::Arrived { plain } if step.hub == self.station.party() => {
                self.arrive(step.hub, step, plain)
            }
            Report::Arrived { plain } => self.wires.send(step.hub, &Frame::Arrived { step, plain }),
            Report::Id(id) => {
                let frame = Frame::Id(step, id.clone());
                self.order
                    .correspondents(step.comm)
                    .into_iter()
                    .for_each(|party| self.wires.send(party, &frame));
                self.cue(step, Cue::Id(id));
            }
        }
    }

    /// An id opens a listener that gives up after a while, so it is made only when every party is waiting for it.
    fn arrive(&mut self, party: Party, step: StepId, plain: bool) {
        self.arrivals.insert(party, (step, plain));
        let mut parties = self.order.correspondents(step.comm);
        parties.push(self.station.party());
        if parties.iter().all(|party| self.arrivals.get(party).is_some_and(|arrival| arrival.0 == step)) {
            let plain = parties
                .iter()
                .filter_map(|party| self.arrivals.remove(party))
                .filter(|arrival| arrival.1)
                .count()
                > 0;
            self.cue(step, Cue::MakeId { plain });
        }
    }

    fn cue(&self, step: StepId, cue: Cue) {
        if let Some(Running { cues: Some(cues), .. }) =
            self.running.as_ref().filter(|running| running.step == step)
        {
            let _ = cues.send(cue);
        }
    }
}
