//! The cluster and the keys of one run. Each run has only a few kinds of work, so that they collide.

use super::random::{below, index, one_in, pick};
use crate::limits::SMALL_BYTES_MAX;

/// Microseconds, on the world's clock.
pub(super) type Time = u64;
pub(super) const MILLISECOND: Time = 1000;
pub(super) const SECOND: Time = 1000 * MILLISECOND;

/// A service is one process at a time: a restart gives it a new one. Those after the nodes' are the clients'.
pub(super) const LEADER: usize = 0;
pub(super) const JOINED: usize = 1;
pub(super) const MACHINES: usize = 4;

/// Too large to follow its verdict on most links, and so granted, copied and checked.
const GRANTED_BYTES: usize = 66_000;
/// Large enough for a writer to fill its slot on workers.
pub(super) const VALUE_BYTES_MAX: usize = 540_000;
/// The size of a simulated arena.
const STORE_BYTES_MAX: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyKind {
    Published,
    Sent,
    Stored,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct KeySpec {
    pub name: &'static str,
    pub family: KeyKind,
    /// It is offered in shards or replicas, and so under a new version each time.
    pub spread: bool,
    pub len: usize,
}

impl KeySpec {
    pub fn is_inline(&self) -> bool {
        self.len < GRANTED_BYTES
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Service {
    pub machine: usize,
    /// The service of the node that it connects to.
    pub home: usize,
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub lease: Time,
    pub stall_timeout: Time,
    /// The mean delay of a packet, and of a step of a copy.
    pub latency: Time,
    pub copy_step: Time,
    /// 1, or 2 with a joined node.
    pub nodes: usize,
    /// Each leader has a term, and an election carries its journal.
    pub is_elected: bool,
    /// The first leader's machine reboots when that ends.
    pub reboots: bool,
    pub services: Vec<Service>,
    pub store_bytes: u64,
    pub spills: bool,
    pub keys: Vec<KeySpec>,
    /// The readers of every `send`.
    pub readers: u32,
    pub skips: bool,
    /// How many of every 4 reads and skips name a source, and how many of every 4 offers are unlisted.
    pub direct: u64,
    pub unlisted: u64,
    /// The longest payload that follows its verdict on a link between machines.
    pub inline_bytes: u64,
    /// How many of every 32 actions are faults.
    pub faults: u64,
}

impl Scenario {
    pub fn draw() -> Self {
        let (nodes, families) = (pick(&[1, 2, 2]), [KeyKind::Published, KeyKind::Sent, KeyKind::Stored]);
        let mut services: Vec<_> = (0..nodes).map(|machine| Service { machine, home: LEADER }).collect();
        for _ in 0..pick(&[2, 3, 3]) {
            let machine = index(MACHINES);
            services.push(Service { machine, home: if machine < nodes { machine } else { index(nodes) } });
        }
        let usual = pick(&families);
        let key = |&name| {
            let (family, spread) = (if one_in(4) { pick(&families) } else { usual }, one_in(3));
            let len = match below(64) {
                0 if family == KeyKind::Stored => VALUE_BYTES_MAX,
                0..32 => GRANTED_BYTES * if spread { 2 } else { 1 },
                _ => 16 + 4 * index(400),
            };
            KeySpec { name, family, spread, len }
        };
        let keys: Vec<_> = ["a", "b", "c"][..pick(&[1, 1, 2, 3])].iter().map(key).collect();
        let largest = keys.iter().map(|key| key.len).max().expect("there is a key");
        let (lease, stall_timeout) = pick(&[(1, 2), (1, 2), (1, 1), (2, 1), (2, 2)]);
        let is_elected = one_in(3);
        let is_direct = usual != KeyKind::Stored && one_in(2);
        let (direct, unlisted) = if is_direct { pick(&[(2, 0), (2, 2), (3, 2), (4, 4)]) } else { (0, 0) };
        Self {
            is_elected,
            reboots: !is_elected && one_in(4),
            lease: lease * SECOND,
            stall_timeout: stall_timeout * SECOND,
            latency: pick(&[100, MILLISECOND, 8 * MILLISECOND]),
            copy_step: pick(&[200, 5 * MILLISECOND, 40 * MILLISECOND]),
            nodes,
            services,
            store_bytes: (pick(&[2, 3, 6]) * largest.next_multiple_of(64)).min(STORE_BYTES_MAX) as u64,
            spills: usual == KeyKind::Stored && one_in(4),
            keys,
            readers: pick(&[1, 1, 2]),
            skips: one_in(if is_direct { 2 } else { 3 }),
            direct,
            unlisted,
            inline_bytes: SMALL_BYTES_MAX * if one_in(6) { 4 } else { 1 },
            faults: pick(&[0, 2, 3, 5, 7]),
        }
    }

    pub fn clients(&self) -> std::ops::Range<usize> {
        self.nodes..self.services.len()
    }
}
