//! One life of a node or a client, from its start to its end.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use super::channel::{Pull, Pulls};
use super::dice::below;
use super::hub::Hub;
use super::ledger::Step;
use super::plan::{JOINED, LEADER, SECOND, Time};
use super::world::{Event, World};
use crate::directory::Directory;
use crate::error::Result;
use crate::id::{NodeId, PeerId};
use crate::os::thread::lock;
use crate::peer::Peer;
use crate::peer::driver::{Driver, Shared};
use crate::peer::engine::{self, Keeper, Mailbox, Uplink};
use crate::peer::home::Home;
use crate::peer::options::Settings;
use crate::peer::setup::Setup;
use crate::store::spill::SpillFile;
use crate::testing::kernel::{self, Task, random};
use crate::transport::Workers;
use crate::wire::directory::{Contact, NodeInfo};
use crate::wire::handshake::Secret;
use crate::wire::message::Transport;

/// A peer's set-up wants a runtime. Nothing ever runs on this one.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().expect("no I/O"));
static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    Settings::with(Some(vec![Transport::Tcp]), None, Secret::new("simulated")).expect("tcp needs nothing")
});

pub(super) enum Job {
    Task(Task),
    Pull(Pull),
}

pub(super) struct Process {
    pub seat: usize,
    pub machine: usize,
    pub contact: Contact,
    /// Only a node's means anything.
    pub node: NodeId,
    /// `None` once it has ended.
    pub running: Option<(Peer, Arc<Shared>)>,
    pub hub: Option<Arc<Mutex<Hub>>>,
    pub mailbox: Arc<Mailbox>,
    pub pulls: Pulls,
    pub jobs: Vec<Job>,
    /// An [`Event::Work`] is on its way.
    pub working: bool,
    pub pauses: u32,
    /// One of its pauses also stops its monotonic clock, and earlier ones have done so for this long.
    pub is_suspended: bool,
    pub slept: Time,
    pub started: Time,
    pub last_turn: Time,
    pub ended: Option<Time>,
    /// Nanoseconds on its clock for each microsecond of the world's.
    pub clock_rate: u64,
    /// When its engine is due, and when the next [`Event::Wake`] comes.
    pub due: Time,
    pub wake: Time,
    /// Set while it waits to try the leader again, with when it will.
    pub rejoining: Option<(Arc<Notify>, Time)>,
    /// When the oldest answer of an owner that it has yet to handle was sent.
    pub oldest_answer: Option<Step>,
}

impl Process {
    pub fn is_alive(&self) -> bool {
        self.running.is_some()
    }

    pub fn runs(&self) -> bool {
        self.is_alive() && self.pauses == 0
    }

    pub fn peer(&self) -> &Peer {
        &self.running.as_ref().expect("it is alive").0
    }

    pub fn as_home(&self) -> Home {
        Home { node: self.node, store: Some(self.contact.clone()) }
    }
}

impl World {
    /// Starts a process in an empty seat, now or once it would reach its home and the leader.
    pub fn start(&mut self, seat: usize) {
        let (machine, home) = (self.plan.seats[seat].machine, self.plan.seats[seat].home);
        let reaches = |node: usize| self.seats[node].is_some_and(|node| self.answers(node, machine));
        let may_start =
            if seat == LEADER { self.election.outages == 0 } else { reaches(home) && reaches(LEADER) };
        if !may_start {
            return self.after(SECOND / 4, Event::Start(seat));
        }
        let process = self.processes.len();
        trace!(self, "process {process} starts in seat {seat}");
        self.launch(seat).expect("nothing that it needs can run out");
        self.seats[seat] = Some(process);
        self.serve(process, true);
        if seat == JOINED && self.plan.nodes > JOINED {
            self.call_home(process);
        }
    }

    fn launch(&mut self, seat: usize) -> Result<()> {
        let (process, is_node) = (self.processes.len(), seat < self.plan.nodes);
        // Two clocks differ by less than the tenth of a lease that an owner gives up.
        let (id, node, clock_rate) = (PeerId(random()), NodeId(random()), 960 + below(80));
        kernel::enter(process, Duration::from_nanos(self.now * clock_rate));
        kernel::set_suspended(Duration::ZERO);
        let (stall_timeout, joins) =
            (Duration::from_micros(self.plan.stall_timeout), is_node && seat != LEADER);
        let settings = Settings { stall_timeout, joins, threads: 2, ..SETTINGS.clone() };
        let (workers, mailbox, _runtime) =
            (Workers::new(settings.threads)?, Mailbox::new()?, RUNTIME.enter());
        let setup = Setup::open_doors(id, settings, None, Arc::clone(&workers), Arc::clone(&mailbox))?;
        self.processes.push(Process {
            seat,
            machine: self.plan.seats[seat].machine,
            contact: setup.contact.clone(),
            node,
            running: None,
            hub: None,
            mailbox: Arc::clone(&mailbox),
            pulls: Pulls::default(),
            jobs: Vec::new(),
            working: false,
            pauses: 0,
            is_suspended: false,
            slept: 0,
            started: self.now,
            last_turn: self.now,
            ended: None,
            clock_rate,
            due: 0,
            wake: Time::MAX,
            rejoining: None,
            oldest_answer: None,
        });

        let store_bytes = self.plan.store_bytes;
        let spill = (is_node && self.plan.spills).then(|| SpillFile::create(&std::env::temp_dir()));
        let spill = spill.transpose()?.map(|file| (file, 2 * store_bytes));
        let info = || NodeInfo {
            store_bytes,
            labels: format!("seat={seat}").parse().expect("it is a label"),
            ..NodeInfo::new(node, format!("seat-{seat}"), String::new())
        };
        let keeper = is_node.then(|| Keeper::new(store_bytes, spill).map(Box::new)).transpose()?;
        let uplink = if seat == LEADER {
            let mut directory = Directory::new(info(), Duration::from_micros(self.plan.lease));
            if self.plan.is_elected {
                directory.lead_end = Duration::MAX / 2;
            }
            directory.take_over(Duration::ZERO, self.takeover(process));
            let hub = Arc::new(Mutex::new(Hub::new(directory, &setup.contact, &mailbox)));
            self.processes[process].hub = Some(Arc::clone(&hub));
            Uplink::Direct(Box::new(move |request| lock(&hub).handle_store_request(request)))
        } else {
            Uplink::Socket(Box::new(self.join(process)))
        };
        let shared = Shared::new(&setup, uplink, keeper, workers, mailbox)?;
        if joins {
            shared.with_engine(|engine| engine.enlist(info()))?;
        }
        let peer = Peer::new(id, Driver::simulated(Arc::clone(&shared), setup));
        self.processes[process].running = Some((peer, shared));
        Ok(())
    }

    /// The clients of a joined node that has restarted find it again.
    fn call_home(&mut self, node: usize) {
        for seat in self.plan.clients() {
            if let Some(client) = self.seats[seat].filter(|_| self.plan.seats[seat].home == JOINED) {
                let home = Some(self.processes[node].as_home());
                let call = engine::Event::Call(Box::new(move |engine| engine.move_home(home)));
                self.after(below(SECOND), Event::Mail(client, call));
            }
        }
    }

    /// Closes a process's peer. If it is `killed`, nobody hears more of it than that its sockets close.
    pub fn end(&mut self, process: usize, killed: bool) {
        trace!(self, "process {process} {}", if killed { "is killed" } else { "closes" });
        self.enter(process);
        kernel::with(|kernel| kernel.exiting = true);
        let ending = &mut self.processes[process];
        self.seats[ending.seat] = None;
        ending.jobs.clear();
        (ending.running, ending.hub, ending.ended) = (None, None, Some(self.now));
        kernel::with(|kernel| kernel.exiting = false);
        if killed {
            kernel::with(|kernel| std::mem::take(&mut kernel.sent))
                .into_iter()
                .filter(|packet| packet.bytes.is_empty())
                .for_each(|close| self.transmit(close));
        } else {
            self.observe(process);
        }
        self.forget(process, killed);
        self.collect(process);
    }
}
