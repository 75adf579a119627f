//! The state of one process, and its counters. One lock guards all of it; see `call`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::comm::{Comm, OpenId};
use crate::device::{DEVICES_MAX, Device, DeviceId};
use crate::faults::{Faults, is_function};
use crate::memory::{Kind, Memory};
use crate::report::log;
use crate::settings::{self, Settings};
use crate::shared::{Address, Process};
use crate::step::Group;
use crate::stream::{Event, Stream};

const TOTALS: [&str; 10] = [
    "sent_bytes",
    "received_bytes",
    "reduced_bytes",
    "h2d_bytes",
    "d2h_bytes",
    "d2d_bytes",
    "ipc_bytes",
    "ipc_opens",
    "comms_made",
    "aborts",
];

#[derive(Default)]
pub struct Thread {
    /// For each vendor, a stack with the current context on top.
    pub contexts: [Vec<DeviceId>; 2],
    pub group_depth: u32,
    pub group: Group,
}

pub struct Sim {
    pub settings: Settings,
    pub faults: Faults,
    /// Apart from the delays' generator, so that timing does not change which calls fail.
    pub fault_random: fastrand::Rng,
    delay_random: fastrand::Rng,
    pub address: Address,
    pub board: Arc<Process>,
    /// For each vendor, whether its init function has been called.
    pub initialised: [bool; 2],
    pub devices: Vec<Device>,
    pub memory: Memory,
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    pub comms: BTreeMap<usize, Comm>,
    pub ids: Vec<OpenId>,
    /// Device ranges that an aborted receive will still write, and when.
    pub late_writes: Vec<(Instant, usize, usize)>,
    pub totals: BTreeMap<&'static str, u64>,
    threads: BTreeMap<u64, Thread>,
    last_id: u64,
}

impl Sim {
    pub fn new() -> Self {
        let settings = Settings::from_env();
        let mut faults = Faults::default();
        settings::list("DOUBLES_FAULTS").iter().for_each(|fault| faults.add(fault));
        let memory = Memory::new(settings.memory_bytes);
        let address = Address::of(&memory.file);
        log("started", address.0);
        Self {
            faults,
            fault_random: fastrand::Rng::with_seed(settings.seed),
            delay_random: fastrand::Rng::with_seed(settings.seed),
            settings,
            address,
            board: Arc::new(Process::of(&memory.file)),
            initialised: [false; 2],
            devices: (0..2 * DEVICES_MAX).map(|_| Device::default()).collect(),
            memory,
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            comms: BTreeMap::new(),
            ids: Vec::new(),
            late_writes: Vec::new(),
            totals: TOTALS.map(|name| (name, 0)).into(),
            threads: BTreeMap::new(),
            last_id: 0,
        }
    }

    /// Grows with time and is never reused.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Never reused, so that any use after destruction is seen.
    pub fn new_handle(&mut self) -> usize {
        0x7d00_0000_0000 + 16 * self.new_id() as usize
    }

    pub fn thread_id(&mut self) -> u64 {
        // Only a number is thread-local, so that calls from a thread's destructors still work.
        thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
        if ID.get() == 0 {
            ID.set(self.new_id());
        }
        ID.get()
    }

    pub fn thread(&mut self) -> &mut Thread {
        let id = self.thread_id();
        self.threads.entry(id).or_default()
    }

    pub fn delay(&mut self) -> Duration {
        Duration::from_micros(self.delay_random.u64(..=self.settings.delay_us))
    }

    pub fn count(&mut self, name: &'static str, amount: usize) {
        *self.totals.entry(name).or_default() += amount as u64;
    }

    /// What the program under test holds now.
    fn alive(&self) -> [(&'static str, usize); 9] {
        let blocks = || self.memory.blocks.values().filter(|block| !block.of_test);
        let allocations = || blocks().filter(|block| matches!(block.kind, Kind::Allocated { .. }));
        [
            ("comms", self.comms.len()),
            ("groups", self.threads.values().filter(|thread| thread.group_depth > 0).count()),
            ("allocations", allocations().count()),
            ("allocated_bytes", allocations().map(|block| block.len_bytes).sum()),
            ("pinned", blocks().filter(|block| block.is_host()).count()),
            ("ipc_mappings", blocks().filter(|block| matches!(block.kind, Kind::Imported { .. })).count()),
            ("streams", self.streams.values().filter(|stream| stream.must_be_destroyed).count()),
            ("events", self.events.len()),
            ("contexts", self.devices.iter().filter(|device| device.references > 0).count()),
        ]
    }

    fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let totals = self.totals.iter().map(|(&name, &value)| (name, value));
        totals.chain(self.alive().map(|(name, value)| (name, value as u64)))
    }

    pub fn counter(&self, name: &str) -> u64 {
        let found = self.counters().find(|counter| counter.0 == name).map(|counter| counter.1);
        found
            .or_else(|| is_function(name).then_some(0))
            .unwrap_or_else(|| violation!("setting", "no counter is {name}"))
    }

    pub fn handle_exit(&self) {
        log("counters", self.counters().map(|(name, n)| format!("{name}={n}")).collect::<Vec<_>>().join(" "));
        if self.devices.iter().any(|device| device.lost) {
            return;
        }
        let checked = |name: &str| self.settings.leaks.iter().any(|leak| leak == name || leak == "all");
        for (name, count) in self.alive() {
            require!(count == 0 || !checked(name), "leak", "{name} is {count}");
        }
    }
}
