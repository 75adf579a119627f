//! One life of a node or a client, from its start to its end.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use super::channel::{Pull, Pulls};
use super::leader::LeaderTasks;
use super::oracle::StepNumber;
use super::random::{below, one_in};
use super::scenario::{JOINED, LEADER, SECOND, Time};
use super::timeline::Event;
use super::world::World;
use crate::directory::{Directory, Predecessor, Takeover};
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
    pub service: usize,
    pub machine: usize,
    pub contact: Contact,
    /// Only a node's means anything.
    pub node: NodeId,
    /// `None` once it has ended.
    pub running: Option<(Peer, Arc<Shared>)>,
    pub leader_tasks: Option<Arc<Mutex<LeaderTasks>>>,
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
    pub oldest_answer: Option<StepNumber>,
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
    /// Every process that has led, oldest first.
    pub fn leaders(&self) -> impl Iterator<Item = usize> {
        (0..self.processes.len()).filter(|&process| self.processes[process].service == LEADER)
    }

    pub fn term_of(&self, leader: usize) -> u64 {
        if self.scenario.is_elected { leader as u64 + 1 } else { 0 }
    }

    fn takeover(&mut self, leader: usize) -> Takeover {
        let has_rebooted = self.scenario.reboots && self.leaders().nth(1) == Some(leader);
        let predecessor = match leader {
            0 => Predecessor::None,
            // Connections linger for a while only.
            _ if has_rebooted || (!self.scenario.is_elected && one_in(4)) => Predecessor::Traceless,
            _ => Predecessor::Unknown,
        };
        let journal = self.election.begin_term();
        let (boot, journal) =
            (u64::from(self.scenario.reboots && leader > 0), self.scenario.is_elected.then_some(journal));
        Takeover { incarnation: (leader as u64 + 1) << 20, boot, predecessor, journal }
    }

    /// Starts a process for a service that has none, now or once it would reach its home and the leader.
    pub fn start(&mut self, service: usize) {
        let (machine, home) = (self.scenario.services[service].machine, self.scenario.services[service].home);
        let reaches = |node: usize| self.services[node].is_some_and(|node| self.answers(node, machine));
        let may_start =
            if service == LEADER { !self.election.is_out() } else { reaches(home) && reaches(LEADER) };
        if !may_start {
            return self.timeline.after(SECOND / 4, Event::Start(service));
        }
        let process = self.processes.len();
        trace!(self.timeline, "process {process} starts for service {service}");
        self.launch(service).expect("nothing that it needs can run out");
        self.services[service] = Some(process);
        self.serve(process, true);
        if service == JOINED && self.scenario.nodes > JOINED {
            self.call_home(process);
        }
    }

    fn launch(&mut self, service: usize) -> Result<()> {
        let (process, is_node) = (self.processes.len(), service < self.scenario.nodes);
        // Two clocks differ by less than the tenth of a lease that an owner gives up.
        let (id, node, clock_rate) = (PeerId(random()), NodeId(random()), 960 + below(80));
        kernel::enter(process, Duration::from_nanos(self.timeline.now() * clock_rate));
        kernel::set_suspended(Duration::ZERO);
        let (stall_timeout, joins) =
            (Duration::from_micros(self.scenario.stall_timeout), is_node && service != LEADER);
        let settings = Settings { stall_timeout, joins, ..SETTINGS.clone() };
        let (workers, mailbox, _runtime) = (Workers::new(2)?, Mailbox::new()?, RUNTIME.enter());
        let setup = Setup::open_doors(id, settings, None, Arc::clone(&workers), Arc::clone(&mailbox))?;
        self.processes.push(Process {
            service,
            machine: self.scenario.services[service].machine,
            contact: setup.contact.clone(),
            node,
            running: None,
            leader_tasks: None,
            mailbox: Arc::clone(&mailbox),
            pulls: Pulls::default(),
            jobs: Vec::new(),
            working: false,
            pauses: 0,
            is_suspended: false,
            slept: 0,
            started: self.timeline.now(),
            last_turn: self.timeline.now(),
            ended: None,
            clock_rate,
            due: 0,
            wake: Time::MAX,
            rejoining: None,
            oldest_answer: None,
        });

        let store_bytes = self.scenario.store_bytes;
        let spill = (is_node && self.scenario.spills).then(|| SpillFile::create(&std::env::temp_dir()));
        let spill = spill.transpose()?.map(|file| (file, 2 * store_bytes));
        let info = || NodeInfo {
            store_bytes,
            labels: format!("service={service}").parse().expect("it is a label"),
            ..NodeInfo::new(node, format!("service-{service}"), String::new())
        };
        let keeper = is_node.then(|| Keeper::new(store_bytes, spill).map(Box::new)).transpose()?;
        let uplink = if service == LEADER {
            let mut directory = Directory::new(info(), Duration::from_micros(self.scenario.lease));
            if self.scenario.is_elected {
                directory.lead_end = Duration::MAX / 2;
            }
            directory.take_over(Duration::ZERO, self.takeover(process));
            let tasks = Arc::new(Mutex::new(LeaderTasks::new(directory, &setup.contact, &mailbox)));
            self.processes[process].leader_tasks = Some(Arc::clone(&tasks));
            Uplink::Direct(Box::new(move |request| lock(&tasks).handle_store_request(request)))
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
        for service in self.scenario.clients() {
            if let Some(client) =
                self.services[service].filter(|_| self.scenario.services[service].home == JOINED)
            {
                let home = Some(self.processes[node].as_home());
                let call = engine::Event::Call(Box::new(move |engine| engine.move_home(home)));
                self.timeline.after(below(SECOND), Event::Mail(client, call));
            }
        }
    }

    /// Closes a process's peer. If it is `killed`, nobody hears more of it than that its sockets close.
    pub fn end(&mut self, process: usize, killed: bool) {
        trace!(self.timeline, "process {process} {}", if killed { "is killed" } else { "closes" });
        self.enter(process);
        kernel::with(|kernel| kernel.exiting = true);
        let ending = &mut self.processes[process];
        self.services[ending.service] = None;
        ending.jobs.clear();
        (ending.running, ending.leader_tasks, ending.ended) = (None, None, Some(self.timeline.now()));
        kernel::with(|kernel| kernel.exiting = false);
        if killed {
            let sent = kernel::with(|kernel| std::mem::take(&mut kernel.sent));
            for close in sent.into_iter().filter(|packet| packet.bytes.is_empty()) {
                self.network.transmit(&mut self.timeline, self.oracle.step, close);
            }
        } else {
            self.observe(process);
        }
        self.forget(process, killed);
        self.collect(process);
    }
}
