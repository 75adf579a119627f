//! Opens rails, and moves their work elsewhere when they fail.
//!
//! Rails are tried only while there is work, so an idle channel sets no timer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::{Command, FIRST_RAIL, Pulling};
use crate::error::{Error, Result, ensure, error};
use crate::transport::rdma::buffer::PROBE_BYTES;
use crate::transport::rdma::chain::Request;
use crate::transport::rdma::control::{Place, ToOwner};
use crate::transport::rdma::queue::{Endpoint, QueuePair, Role};
use crate::transport::rdma::rail::{Rail, Stage};

/// How often it looks again while work waits for a rail.
const RECHECK: Duration = Duration::from_millis(50);
/// Rails that an error lists.
const REASONS_MAX: usize = 8;

impl Pulling {
    fn dial(&mut self, index: usize) -> Result<()> {
        let pair = self.rails[index].pair;
        self.probe.get(&self.registry)?;
        let queue = QueuePair::new(&self.registry.nics[pair.ours], pair.our_address, Role::Reader)?;
        self.tell(&ToOwner::Connect {
            rail: index as u32,
            owner_nic: pair.theirs as u32,
            owner_address: pair.their_address,
            endpoint: queue.endpoint,
        });
        (self.rails[index].queue, self.rails[index].stage) = (Some(queue), Stage::Dialling);
        Ok(())
    }

    pub(super) fn handle_connected(&mut self, index: usize, answer: Result<(Endpoint, Place)>) -> Result<()> {
        let asked = self.rails.get(index).is_some_and(|rail| rail.stage == Stage::Dialling);
        ensure!(asked, Io, "the owner connected a rail unasked");
        let answer = answer.map_err(|reason| reason.context("at the owner"));
        if let Err(reason) = answer.and_then(|(endpoint, place)| self.connect(index, endpoint, place)) {
            self.lose_rail(index, Some(reason));
        }
        Ok(())
    }

    fn connect(&mut self, index: usize, theirs: Endpoint, place: Place) -> Result<()> {
        let rail = &mut self.rails[index];
        let mut queue = Box::new(rail.queue.take().expect("a rail that is dialling has one"));
        rail.stage = Stage::Connecting;
        // Hardware may take twice as long, and the other rails or `tcp` must then still have time.
        let (nics, nic, patience) = (Arc::clone(&self.registry.nics), rail.pair.ours, self.stall_timeout / 4);
        self.context.offload(move || {
            Command::Probe(index, queue.connect(&nics[nic], &theirs, patience).map(|()| queue), place)
        })
    }

    /// Takes a rail's queue pair back once it is connected.
    pub(super) fn admit(&mut self, index: usize, queue: QueuePair, place: Place) -> Result<()> {
        let rail = &mut self.rails[index];
        rail.probed = Some(place);
        let descriptor = rail.queue.insert(queue).descriptor();
        self.context.poller.add(descriptor, FIRST_RAIL + index as u64, EventFlags::IN)?;
        self.probe(index)
    }

    /// Connecting may exchange no packet, and an idle queue pair notices nothing. So only a READ shows
    /// that the two NICs reach each other.
    fn probe(&mut self, index: usize) -> Result<()> {
        let (rail, buffer) = (&mut self.rails[index], self.probe.get(&self.registry)?);
        let (queue, place) = rail.queue.as_mut().zip(rail.probed.as_ref()).expect("it is connected");
        let keys = place
            .table
            .find(place.address, rail.pair.theirs)
            .zip(buffer.table.find(buffer.address, rail.pair.ours));
        let ((source_key, _), (target_key, _)) =
            keys.ok_or_else(|| error!(Io, "the owner sent no key for it"))?;
        let request = Request {
            source: place.address,
            source_key,
            target: buffer.address,
            target_key,
            len: PROBE_BYTES,
        };
        rail.stage = Stage::Probing;
        // SAFETY: the buffer outlives every rail, and nothing looks at its bytes.
        unsafe { queue.read(&[request]) }.map_err(|cause| error!(PeerLost, "it takes no requests: {cause}"))
    }

    /// Drains a rail and gives its chunks back. Without a `reason` it has not failed, and is opened again at once.
    pub(super) fn lose_rail(&mut self, index: usize, reason: Option<Error>) {
        let rail = &mut self.rails[index];
        if let Some(queue) = rail.queue.take() {
            self.context.poller.remove(queue.descriptor());
        }
        let was_up = std::mem::replace(&mut rail.stage, Stage::Down) == Stage::Up;
        while let Some((chunk, _)) = rail.pop() {
            let pull = self.pulls.get_mut(&chunk.read).expect("a pull outlasts what it has posted");
            pull.posted -= 1;
            pull.give_back(chunk.range);
            self.free_slots.extend(chunk.slot);
        }
        if let Some(reason) = reason {
            self.registry.nics[rail.pair.ours].counters.failures.add(1);
            rail.mark_failed(reason);
            if was_up {
                self.stumbled = true;
                self.probe_idle_rails();
            }
        }
    }

    /// Rails often fail together. Work would find them dead one after another, at a timeout each.
    fn probe_idle_rails(&mut self) {
        for index in 0..self.rails.len() {
            if self.rails[index].stage == Stage::Up
                && self.rails[index].oldest().is_none()
                && let Err(reason) = self.probe(index)
            {
                self.lose_rail(index, Some(reason));
            }
        }
    }

    /// Gives up the rails that pass their probes and yet have delivered nothing.
    fn lose_barren_rails(&mut self) {
        for index in 0..self.rails.len() {
            if self.rails[index].stage == Stage::Up {
                self.lose_rail(index, Some(error!(PeerLost, "it answers its probe, and no larger request")));
            }
        }
    }

    fn all_rails(&self, holds: impl Fn(&Rail) -> bool) -> bool {
        self.rails.iter().all(holds)
    }

    fn is_stranded(&self) -> bool {
        self.all_rails(|rail| rail.stage != Stage::Up && (rail.pair.spare || rail.failure.is_some()))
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
        let reasons: Vec<_> =
            self.rails.iter().filter(|rail| !rail.pair.spare).take(REASONS_MAX).map(reason).collect();
        error!(
            PeerLost,
            "no rdma rail reaches it: {}; check the ports, routes and MTU between them",
            reasons.join(", ")
        )
    }

    /// Tries the rails that are due, and decides what becomes of work that has none.
    pub(super) fn keep_rails(&mut self) -> Result<()> {
        if self.opening.is_none() && self.pulls.is_empty() {
            return Ok(());
        }
        // Both limits end before the engine's own, so that the error names the rails.
        let (now, waited) = (Instant::now(), self.moved_at.elapsed());
        let overdue = waited >= self.stall_timeout / 4 * 3;
        if overdue && self.stumbled {
            self.lose_barren_rails();
        }
        let stranded = self.is_stranded();
        let hopeless = self.all_rails(|rail| rail.failure.is_some());
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if rail.stage == Stage::Down
                && rail.retry_at <= now
                && (stranded || !rail.pair.spare)
                && let Err(reason) = self.dial(index)
            {
                self.lose_rail(index, Some(reason));
            }
        }
        if !self.all_rails(|rail| rail.stage != Stage::Up) {
            self.opening.take().map(|opened| opened.send(Ok(())));
            if !self.stumbled {
                return Ok(());
            }
        } else if self.opening.is_some() {
            if hopeless || waited >= self.stall_timeout / 2 {
                return Err(self.no_rail());
            }
        } else if self.shared.tcp.is_some() && (overdue || self.is_stranded()) {
            let reason = self.no_rail();
            self.turns.clone().into_iter().for_each(|read| self.divert(read, 0..0, &reason));
        } else if overdue {
            return Err(self.no_rail());
        }
        self.timer.set(RECHECK);
        Ok(())
    }
}
