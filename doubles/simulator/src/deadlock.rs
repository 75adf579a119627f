//! The wait-for graph over the devices of all processes.
//!
//! A blocked device keeps writing on its board whom it waits for. It counts only while that is
//! fresh, so a frozen or dead process is never part of a cycle; and only once it has been blocked
//! for a while, so a cycle that an abort is about to break is not reported.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use crate::device::{DEVICES_MAX, DeviceId};
use crate::engine::Turn;
use crate::report::{fatal, log, logged};
use crate::shared::{Address, Process, now_ms};
use crate::sim::Sim;
use crate::step::Step;

const INTERVAL: Duration = Duration::from_millis(50);
const FRESH_MS: u64 = 500;

/// One device of one process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node(pub u64);

impl Node {
    /// A rank that has not come to an init, and could be any device.
    pub const ANYONE: Self = Self(u64::MAX);
    pub const UNKNOWN_DEVICE: DeviceId = DeviceId(u8::MAX);

    pub fn new(process: Address, device: DeviceId) -> Self {
        Self(process.0 | u64::from(device.0))
    }

    pub fn process(self) -> Address {
        Address(self.0 & !0xff)
    }

    pub fn device(self) -> DeviceId {
        DeviceId(self.0 as u8)
    }

    pub fn has_device(self) -> bool {
        self.device() != Self::UNKNOWN_DEVICE
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::ANYONE {
            return write!(f, "a rank that has not come to an init");
        }
        write!(f, "{} of pid {}", self.device(), self.process().pid())
    }
}

/// The time for which a step has not moved.
#[derive(Default)]
pub struct Watch {
    since_ms: Option<u64>,
    next: Option<Instant>,
    stall_is_logged: bool,
}

type Graph = BTreeMap<Node, Vec<Node>>;

impl Sim {
    /// Called in every turn in which a device's first step did not move.
    pub fn watch(&mut self, device: DeviceId, step: &mut Step, turn: &mut Turn) {
        let since_ms = *step.watch.since_ms.get_or_insert_with(now_ms);
        if !turn.has_reached(*step.watch.next.get_or_insert(turn.now + INTERVAL)) {
            return;
        }
        turn.has_reached(*step.watch.next.insert(turn.now + INTERVAL));
        let (me, edges) = (Node::new(self.address, device), self.waits_for(step));
        let waiting = &self.board.waiting[device.index()];
        waiting.edges.iter().zip(&edges).for_each(|(word, edge)| word.set(edge.0));
        waiting.edge_count.set(edges.len().min(waiting.edges.len()) as u64);
        waiting.since_ms.set(since_ms);
        // The step was looked at after this turn began, however long ago that is by now.
        waiting.seen_ms.set(now_ms() - turn.now.elapsed().as_millis() as u64);
        if let Some(cycle) = self.cycle_from(me) {
            fatal("deadlock", join(cycle, " waits for "));
        }
        if now_ms() - since_ms >= self.settings.stall_ms && !step.watch.stall_is_logged {
            step.watch.stall_is_logged = true;
            log("stall", format_args!("{me} makes no progress, and waits for [{}]", join(edges, ", ")));
        }
    }

    fn cycle_from(&self, start: Node) -> Option<Vec<Node>> {
        let mut graph = self.blocked_from(start);
        // What waits for nothing that is blocked may yet move, and so may what waits for that.
        loop {
            let all_are_blocked = self.settings.ranks > 0 && graph.len() >= self.settings.ranks;
            let is_blocked =
                |node: &Node| graph.contains_key(node) || *node == Node::ANYONE && all_are_blocked;
            let Some((&free, _)) = graph.iter().find(|(_, edges)| !edges.iter().any(is_blocked)) else {
                break;
            };
            graph.remove(&free);
        }
        let (mut path, mut edges) = (vec![start], graph.get(&start)?);
        loop {
            let next = edges.iter().copied().find(|node| graph.contains_key(node)).unwrap_or(Node::ANYONE);
            let closes = next == Node::ANYONE || path.contains(&next);
            path.push(next);
            if closes {
                return Some(path);
            }
            edges = &graph[&next];
        }
    }

    /// The blocked devices that `start` waits for, directly or not.
    fn blocked_from(&self, start: Node) -> Graph {
        let (mut graph, mut unvisited) = (Graph::new(), vec![start]);
        let mut boards = BTreeMap::new();
        let mut has_everyone = false;
        // So every edge was seen after every device in the graph had stopped.
        let fresh_ms = FRESH_MS.min(self.settings.deadlock_ms / 2);
        while let Some(node) = unvisited.pop() {
            if node == Node::ANYONE {
                if self.settings.ranks > 0 && !std::mem::replace(&mut has_everyone, true) {
                    unvisited.extend(every_node());
                }
                continue;
            }
            let board = boards.entry(node.process()).or_insert_with(|| Process::open(node.process()));
            let Some(waiting) = board.as_ref().map(|board| &board.waiting[node.device().index()]) else {
                continue;
            };
            let seen_ms = waiting.seen_ms.get();
            let is_old = seen_ms >= waiting.since_ms.get() + self.settings.deadlock_ms;
            if is_old && seen_ms + fresh_ms >= now_ms() && !graph.contains_key(&node) {
                let edges =
                    waiting.edges[..waiting.edge_count.get() as usize].iter().map(|word| Node(word.get()));
                unvisited.extend(graph.entry(node).or_insert(edges.collect()).iter());
            }
        }
        graph
    }
}

/// Every device of every process that shares this one's log.
fn every_node() -> impl Iterator<Item = Node> {
    let processes = logged("started").into_iter().filter_map(|text| text.parse().ok().map(Address));
    processes
        .flat_map(|process| (0..2 * DEVICES_MAX as u8).map(move |index| Node::new(process, DeviceId(index))))
}

fn join(nodes: impl IntoIterator<Item = Node>, separator: &str) -> String {
    nodes.into_iter().map(|node| node.to_string()).collect::<Vec<_>>().join(separator)
}
