//! Opens rails, and moves their work elsewhere when they fail.
//!
//! Rails are tried only while there is work, so an idle channel sets no timer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::{Command, FIRST_RAIL, ReaderTask};
use crate::error::{Error, Result, ensure, error};
use crate::os::thread::lock;
use crate::transport::rdma::buffer::{Buffer, PROBE_BYTES};
use crate::transport::rdma::chain::ReadRequest;
use crate::transport::rdma::control::ToOwner;
use crate::transport::rdma::queue_pair::{QueuePair, QueuePairInfo, Side};
use crate::transport::rdma::rail::{Rail, RailState};

/// How often it looks again while work waits for a rail.
const RECHECK: Duration = Duration::from_millis(50);
/// Rails that an error lists.
const REASONS_MAX: usize = 8;

impl ReaderTask {
    fn dial(&mut self, index: usize) -> Result<()> {
        let pair = self.rails[index].pair;
        self.probe.get(&self.registrar)?;
        let queue = QueuePair::new(&self.registrar.nics[pair.ours], pair.our_address, Side::Reader)?;
        self.context.tell(&ToOwner::Connect {
            rail: index as u32,
            owner_nic: pair.theirs as u32,
            owner_address: pair.their_address,
            endpoint: queue.endpoint,
        });
        (self.rails[index].queue, self.rails[index].state) = (Some(queue), RailState::Dialling);
        Ok(())
    }

    pub(super) fn handle_connected(
        &mut self,
        index: usize,
        answer: Result<(QueuePairInfo, Buffer)>,
    ) -> Result<()> {
        let asked = self.rails.get(index).is_some_and(|rail| rail.state == RailState::Dialling);
        ensure!(asked, Io, "the owner connected a rail unasked");
        let answer = answer.map_err(|reason| reason.context("at the owner"));
        if let Err(reason) = answer.and_then(|(endpoint, remote)| self.connect(index, endpoint, remote)) {
            self.lose_rail(index, Some(reason));
        }
        Ok(())
    }

    fn connect(&mut self, index: usize, theirs: QueuePairInfo, remote: Buffer) -> Result<()> {
        let rail = &mut self.rails[index];
        let mut queue = Box::new(rail.queue.take().expect("a rail that is dialling has one"));
        rail.state = RailState::Connecting;
        // Hardware may take twice as long, and the other rails or `tcp` must then still have time.
        let (nics, nic, budget) = (Arc::clone(&self.registrar.nics), rail.pair.ours, self.stall_timeout / 4);
        self.context.offload(move || {
            Command::Probe(index, queue.connect(&nics[nic], &theirs, budget).map(|()| queue), remote)
        })
    }

    /// Takes a rail's queue pair back once it is connected.
    pub(super) fn admit(&mut self, index: usize, queue: QueuePair, remote: Buffer) -> Result<()> {
        let rail = &mut self.rails[index];
        rail.probed = Some(remote);
        let descriptor = rail.queue.insert(queue).descriptor();
        self.context.poller.add(descriptor, FIRST_RAIL + index as u64, EventFlags::IN)?;
        self.probe(index)
    }

    /// Connecting may exchange no packet, and an idle queue pair notices nothing. So only a READ shows
    /// that the two NICs reach each other.
    fn probe(&mut self, index: usize) -> Result<()> {
        let (rail, buffer) = (&mut self.rails[index], self.probe.get(&self.registrar)?);
        let (queue, remote) = rail.queue.as_mut().zip(rail.probed.as_ref()).expect("it is connected");
        let key = |buffer: &Buffer, nic| {
            let found = buffer.table.find(buffer.address, nic);
            found.map(|(key, _)| key).ok_or_else(|| error!(Io, "the owner sent no key for it"))
        };
        let (source, source_key) = (remote.address, key(remote, rail.pair.theirs)?);
        let (target, target_key) = (buffer.address, key(buffer, rail.pair.ours)?);
        let request = ReadRequest { source, source_key, target, target_key, len: PROBE_BYTES };
        rail.state = RailState::Probing;
        // SAFETY: the buffer outlives every rail, and nothing looks at its bytes.
        unsafe { queue.read(&[request]) }.map_err(|cause| error!(PeerLost, "it takes no requests: {cause}"))
    }

    /// Drains a rail and gives its stripes back. Without a `reason` it has not failed, and is opened again at once.
    pub(super) fn lose_rail(&mut self, index: usize, reason: Option<Error>) {
        let rail = &mut self.rails[index];
        if let Some(queue) = rail.queue.take() {
            self.context.poller.remove(queue.descriptor());
        }
        let was_up = std::mem::replace(&mut rail.state, RailState::Down) == RailState::Up;
        while let Some(stripe) = rail.pop() {
            let pull = self.pulls.get_mut(&stripe.read).expect("a pull outlasts what it has posted");
            pull.posted -= 1;
            pull.give_back(stripe.range);
            self.free_slots.extend(stripe.slot);
        }
        if let Some(reason) = reason {
            lock(&self.registrar.nics[rail.pair.ours].stats).failures += 1;
            rail.mark_failed(reason);
            if was_up {
                self.has_lost_rail = true;
                self.probe_idle_rails();
            }
        }
    }

    /// Rails often fail together. Work would find them dead one after another, at a timeout each.
    fn probe_idle_rails(&mut self) {
        for index in 0..self.rails.len() {
            if self.rails[index].state == RailState::Up
                && self.rails[index].oldest().is_none()
                && let Err(reason) = self.probe(index)
            {
                self.lose_rail(index, Some(reason));
            }
        }
    }

    /// Gives up the rails that pass their probes and yet have delivered nothing.
    fn lose_stalled_rails(&mut self) {
        for index in 0..self.rails.len() {
            if self.rails[index].state == RailState::Up {
                self.lose_rail(index, Some(error!(PeerLost, "it answers its probe, and no larger request")));
            }
        }
    }

    fn is_stranded(&self) -> bool {
        let is_out = |rail: &Rail| rail.state != RailState::Up && (rail.pair.spare || rail.failure.is_some());
        self.rails.iter().all(is_out)
    }

    fn no_rail(&self) -> Error {
        // A limit is the user's to raise, and explains more than its effect on each rail.
        let mut failures = self.rails.iter().filter_map(|rail| rail.failure.as_ref());
        if let Some(limit) = failures.find(|failure| failure.kind() == crate::ErrorKind::LimitExceeded) {
            return limit.clone();
        }
        let reason = |rail: &Rail| {
            format!("{} ({})", rail.name, rail.failure.as_ref().map_or("no answer yet", Error::message))
        };
        let listed = self.rails.iter().filter(|rail| !rail.pair.spare).take(REASONS_MAX);
        let reasons = listed.map(reason).collect::<Vec<_>>().join(", ");
        error!(PeerLost, "no rdma rail reaches it: {reasons}; check the ports, routes and MTU between them")
    }

    /// Tries the rails that are due, and decides what becomes of work that has none.
    pub(super) fn maintain_rails(&mut self) -> Result<()> {
        if self.opening.is_none() && self.pulls.is_empty() {
            return Ok(());
        }
        // Both limits end before the engine's own, so that the error names the rails.
        let (now, waited) = (Instant::now(), self.moved_at.elapsed());
        let overdue = waited >= self.stall_timeout / 4 * 3;
        if overdue && self.has_lost_rail {
            self.lose_stalled_rails();
        }
        let stranded = self.is_stranded();
        let hopeless = self.rails.iter().all(|rail| rail.failure.is_some());
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if rail.state == RailState::Down
                && rail.retry_at <= now
                && (stranded || !rail.pair.spare)
                && let Err(reason) = self.dial(index)
            {
                self.lose_rail(index, Some(reason));
            }
        }
        if self.rails.iter().any(|rail| rail.state == RailState::Up) {
            if let Some(opened) = self.opening.take() {
                let _ = opened.send(Ok(()));
            }
            if !self.has_lost_rail {
                return Ok(());
            }
        } else if self.opening.is_some() {
            if hopeless || waited >= self.stall_timeout / 2 {
                return Err(self.no_rail());
            }
        } else if self.shared.tcp.is_some() && (overdue || self.is_stranded()) {
            let reason = self.no_rail();
            self.turns.clone().into_iter().for_each(|read| self.fall_back(read, 0..0, &reason));
        } else if overdue {
            return Err(self.no_rail());
        }
        self.timer.set(RECHECK);
        Ok(())
    }
}
