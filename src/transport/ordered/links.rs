//! The sockets between this device's queue and others, and noticing that one is dead or frozen.
//!
//! Two ranks that dial at once have two. Each writes only to its first, which keeps its messages in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::task::Transfer;
use crate::error::{Error, Result};
use crate::id::PeerId;
use crate::link::{Link, Port};
use crate::order::{Message, RankId, StepId};
use crate::os::Poller;
use crate::progress::TICKS_PER_STALL;

/// What the order carries with a step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Payload {
    /// Names the subtask at the rank that submitted it.
    pub serial: u64,
    pub transfer: Option<Arc<Transfer>>,
}

/// Variants are only appended. `Arrived` tells the coordinator that this rank stands ready to create the
/// step's communicator.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Frame {
    Order(Message<Payload>),
    Arrived { step: StepId, plain: bool },
    Id(StepId, #[serde(with = "serde_bytes")] Vec<u8>),
    Ping,
    Pong,
}

#[derive(Default)]
struct Remote {
    ports: Vec<Port>,
    /// One of the peers that use its device, to name in errors.
    peer: Option<PeerId>,
    silent_ticks: u32,
}

pub(super) struct Links {
    poller: Arc<Poller>,
    remotes: FxHashMap<RankId, Remote>,
    ranks: FxHashMap<u64, RankId>,
    last_token: u64,
}

impl Links {
    /// The links' tokens in the poller start at 1.
    pub fn new(poller: &Arc<Poller>) -> Self {
        let (remotes, ranks) = Default::default();
        Self { poller: Arc::clone(poller), remotes, ranks, last_token: 0 }
    }

    pub fn reaches(&self, rank_id: RankId) -> bool {
        self.remotes.get(&rank_id).is_some_and(|remote| !remote.ports.is_empty())
    }

    /// Whether [`Self::read`] would find that its links have ended.
    pub fn has_hung_up(&self, rank_id: RankId) -> bool {
        let ports = self.remotes.get(&rank_id).into_iter().flat_map(|remote| &remote.ports);
        let mut sockets: Vec<_> =
            ports.map(|port| PollFd::new(port.link.socket(), PollFlags::RDHUP)).collect();
        !sockets.is_empty() && poll(&mut sockets, Some(&Timespec::default())).is_ok_and(|count| count > 0)
    }

    pub fn rank_id_of(&self, token: u64) -> Option<RankId> {
        self.ranks.get(&token).copied()
    }

    pub fn add(&mut self, rank_id: RankId, peer: PeerId, link: Link) -> Result<()> {
        self.last_token += 1;
        let port = Port::new(link, &self.poller, self.last_token, false)?;
        self.ranks.insert(port.token, rank_id);
        let remote = self.remotes.entry(rank_id).or_default();
        (remote.peer, remote.silent_ticks) = (Some(peer), 0);
        remote.ports.push(port);
        Ok(())
    }

    /// A link that has broken shows when it is read, after its last words.
    pub fn send(&mut self, rank_id: RankId, frame: &Frame) {
        if let Some(port) = self.remotes.get_mut(&rank_id).and_then(|remote| remote.ports.first_mut()) {
            port.link.queue(frame);
            let _ = port.flush();
        }
    }

    /// All that a rank has sent, and whether its links still stand.
    pub fn read(&mut self, rank_id: RankId) -> (Vec<Frame>, Result<()>) {
        let (mut frames, mut standing) = (Vec::new(), Ok(()));
        let Some(remote) = self.remotes.get_mut(&rank_id) else { return (frames, standing) };
        for port in &mut remote.ports {
            let _ = port.flush();
            let mut drain = || loop {
                while let Some(frame) = port.link.take()? {
                    frames.push(frame);
                }
                if !port.fill()? {
                    return Ok(());
                }
            };
            standing = standing.and(drain());
        }
        if !frames.is_empty() {
            remote.silent_ticks = 0;
        }
        (frames, standing)
    }

    /// Pings the ranks that are awaited. Returns those that have been silent for the stall timeout.
    pub fn tick(&mut self, awaited: &BTreeSet<RankId>) -> Vec<RankId> {
        self.remotes.retain(|rank_id, remote| {
            remote.silent_ticks *= u32::from(awaited.contains(rank_id));
            remote.silent_ticks > 0 || !remote.ports.is_empty()
        });
        let is_frozen = |&rank_id: &RankId| {
            self.send(rank_id, &Frame::Ping);
            let remote = self.remotes.entry(rank_id).or_default();
            remote.silent_ticks += 1;
            remote.silent_ticks > TICKS_PER_STALL
        };
        awaited.iter().copied().filter(is_frozen).collect()
    }

    /// Closes a rank's links. Returns the error for its steps.
    pub fn close(&mut self, rank_id: RankId, cause: &Error) -> Error {
        self.ranks.retain(|_, other| *other != rank_id);
        match self.remotes.remove(&rank_id).and_then(|remote| remote.peer) {
            Some(peer) => cause.context(format_args!("the device of peer {peer} is lost")),
            None => cause.context("the device of a rank cannot be reached"),
        }
    }
}
