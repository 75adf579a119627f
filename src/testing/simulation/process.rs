//! One life of a node or a client, from its start to its end.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use super::channel::{Pull, Pulls};
use super::leader::LeaderTasks;
use super::oracle::StepNumber;
use super::random::{below, one_in};
use super::scenario::{JOINED, LEADER, SECOND, Service, Time};
use super::world::World;
use crate::directory::{Directory, Predecessor, Takeover};
use crate::engine::{Driver, Mail, Role, Settings, Shared, Stats, Wiring};
use crate::error::Result;
use crate::id::{NodeId, PeerId};
use crate::node::Member;
use crate::os::thread::lock;
use crate::peer::{Peer, Router};
use crate::progress::{Ended, Mailer};
use crate::session::{self, Home, Uplink};
use crate::store::{SpillFile, Storage};
use crate::testing::kernel::{self, Task, random};
use crate::wire::directory::{Contact, NodeInfo};
use crate::wire::handshake::Secret;
use crate::wire::message::Transport;
use crate::{transfer, transport};

/// A peer's set-up wants a runtime. Nothing ever runs on this one.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().expect("no I/O"));
static TRANSPORT: LazyLock<transport::Config> =
    LazyLock::new(|| transport::Config::new(Some(&[Transport::Tcp]), None).expect("tcp needs nothing"));

/// Dropping it closes the engine.
pub(super) enum Running {
    Client(Peer, Arc<Shared<Router>>),
    Node(Driver<Member>),
}

impl Running {
    /// Returns when the next is due.
    pub fn turn(&self, ready: &[u64]) -> Result<(Instant, Ended)> {
        fn turn<R: Role>(shared: &Shared<R>, ready: &[u64]) -> Result<(Instant, Ended)> {
            shared.with_engine(|engine| {
                engine.handle_ready(ready);
                engine.handle_time();
                // The end of a turn may set deadlines too, for which the real thread would be woken.
                let ended = engine.end_turn();
                (engine.handle_time(), ended)
            })
        }
        match self {
            Self::Client(_, shared) => turn(shared, ready),
            Self::Node(driver) => turn(&driver.shared, ready),
        }
    }

    pub fn stats(&self) -> Result<Stats> {
        match self {
            Self::Client(peer, _) => peer.stats(),
            Self::Node(driver) => driver.shared.with_engine(|engine| engine.stats()),
        }
    }
}

pub(super) enum Job {
    Task(Task),
    Pull(Pull),
}

pub(super) struct Process {
    pub service: usize,
    pub machine: usize,
    pub contact: Contact,
    /// What readers pass as their `source`. Only a client has it.
    pub contact_text: Option<String>,
    /// Only a node's means anything.
    pub node: NodeId,
    /// `None` once it has ended.
    pub running: Option<Running>,
    pub leader_tasks: Option<Arc<Mutex<LeaderTasks>>>,
    pub session: Mailer<session::Mail>,
    pub transfer: Mailer<transfer::Mail>,
    pub has_mail: Box<dyn Fn() -> bool>,
    pub pulls: Pulls,
    pub jobs: Vec<Job>,
    /// The next step of a job is on the timeline.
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
    /// When its engine is due, and when the world will next wake it.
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

    pub fn is_paused(&self) -> bool {
        self.is_alive() && self.pauses > 0
    }

    pub fn peer(&self) -> &Peer {
        let Some(Running::Client(peer, _)) = &self.running else { panic!("it is no live client") };
        peer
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
        let journal = self.scenario.is_elected.then_some(journal);
        let boot = u64::from(self.scenario.reboots && leader > 0);
        Takeover { incarnation: (leader as u64 + 1) << 20, boot, predecessor, journal }
    }

    /// Starts a process for a service that has none, now or once it would reach its home and the leader.
    pub fn start(&mut self, service: usize) {
        let Service { machine, home } = self.scenario.services[service];
        let reaches = |node: usize| self.services[node].is_some_and(|node| self.answers(node, machine));
        let may_start =
            if service == LEADER { !self.election.is_out() } else { reaches(home) && reaches(LEADER) };
        if !may_start {
            return self.timeline.after(SECOND / 4, move |world| world.start(service));
        }
        let process = self.processes.len();
        trace!(self.timeline, "process {process} starts for service {service}");
        let launch = if service < self.scenario.nodes { Self::launch_node } else { Self::launch_client };
        let running = launch(self, service);
        self.processes[process].running = Some(running.expect("nothing that it needs can run out"));
        self.services[service] = Some(process);
        self.serve(process, true);
        if service == JOINED && self.scenario.nodes > JOINED {
            self.call_home(process);
        }
    }

    /// Adds a process whose engine has yet to be made.
    fn add_process<R: Role>(&mut self, service: usize) -> Result<Wiring<R>> {
        let process = self.processes.len();
        // Two clocks differ by less than the tenth of a lease that an owner gives up.
        let (id, node, clock_rate) = (PeerId(random()), NodeId(random()), 960 + below(80));
        kernel::enter(process, Duration::from_nanos(self.timeline.now() * clock_rate));
        kernel::set_suspended(Duration::ZERO);
        let session = session::Config {
            addresses: Vec::new(),
            is_node: service < self.scenario.nodes,
            opens_index: false,
            secret: Secret::new("simulated"),
            stall_timeout: Duration::from_micros(self.scenario.stall_timeout),
        };
        let (transport, _runtime) = (TRANSPORT.clone(), RUNTIME.enter());
        let wiring = Wiring::new(id, Settings { session, transport, listen: None, advertise: None }, None)?;
        let inbox = Arc::clone(&wiring.inbox);
        self.processes.push(Process {
            service,
            machine: self.scenario.services[service].machine,
            contact: wiring.connector.contact.clone(),
            contact_text: None,
            node,
            running: None,
            leader_tasks: None,
            session: inbox.mailer(Mail::Session),
            transfer: inbox.mailer(Mail::Transfer),
            has_mail: Box::new(move || !inbox.is_empty()),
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
        Ok(wiring)
    }

    fn launch_client(&mut self, service: usize) -> Result<Running> {
        let (process, wiring) = (self.processes.len(), self.add_process(service)?);
        let driver =
            Driver::without_threads(wiring, Uplink::Socket(Box::new(self.join(process))), Router::new)?;
        let shared = Arc::clone(&driver.shared);
        let peer = Peer::new(driver);
        self.processes[process].contact_text = Some(peer.contact().to_owned());
        Ok(Running::Client(peer, shared))
    }

    fn launch_node(&mut self, service: usize) -> Result<Running> {
        let (process, wiring) = (self.processes.len(), self.add_process(service)?);
        let (node, store_bytes) = (self.processes[process].node, self.scenario.store_bytes);
        let spill = self.scenario.spills.then(|| SpillFile::create(&std::env::temp_dir()));
        let spill = spill.transpose()?.map(|file| (file, 2 * store_bytes));
        let info = || NodeInfo {
            store_bytes,
            labels: format!("service={service}").parse().expect("it is a label"),
            ..NodeInfo::new(node, format!("service-{service}"), String::new())
        };
        let uplink = if service == LEADER {
            let mut directory = Directory::new(info(), Duration::from_micros(self.scenario.lease));
            if self.scenario.is_elected {
                directory.lead_end = Duration::MAX / 2;
            }
            directory.take_over(Duration::ZERO, self.takeover(process));
            let replies = self.processes[process].session.clone();
            let tasks = Arc::new(Mutex::new(LeaderTasks::new(directory, &wiring.connector.contact, replies)));
            self.processes[process].leader_tasks = Some(Arc::clone(&tasks));
            Uplink::Direct(Box::new(move |request| lock(&tasks).handle_store_request(request)))
        } else {
            Uplink::Socket(Box::new(self.join(process)))
        };
        let (storage, node) = (Storage::new(store_bytes, spill)?, (service != LEADER).then(info));
        let driver = Driver::without_threads(wiring, uplink, |connector, mailer| {
            Member::new(storage, node, connector, mailer)
        })?;
        driver.shared.with_role(|member, cx| member.restate(cx, true))?;
        Ok(Running::Node(driver))
    }

    /// The clients of a joined node that has restarted find it again.
    fn call_home(&mut self, node: usize) {
        let is_at_home = |&service: &usize| self.scenario.services[service].home == JOINED;
        for service in self.scenario.clients().filter(is_at_home) {
            let Some(client) = self.services[service] else { continue };
            let mail = session::Mail::Home(Some(self.processes[node].as_home()));
            self.timeline.after(below(SECOND), move |world| world.post_session(client, mail));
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
