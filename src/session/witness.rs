//! What a peer can tell the next leader: how far it has followed the last, and whether it has missed anything.
//!
//! It has missed nothing as long as a leader's promise stands. Each renewal renews that, and so does each
//! sign that no leader is at work. Times are those of [`boot::uptime`](crate::os::boot::uptime).

use std::time::Duration;

use crate::wire::directory::{
    Continuity, JournalCopy, JournalPage, LeaderPosition, MembershipDigest, ReturnState, recovery_period,
};

/// What a probe has found at the leader's address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sign {
    /// Nothing listens there.
    Refused,
    /// The machine takes the connection, and the process does not.
    Stopped,
    /// Another node or term answers.
    Replaced,
}

/// A sign, which was true at some moment between these two.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sighting {
    pub sign: Sign,
    pub from: Duration,
    pub to: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Witness {
    position: Option<LeaderPosition>,
    /// On the present connection.
    is_admitted: bool,
    /// When it sent the last renewal that was answered there.
    renewed: Duration,
    pub digest: Option<MembershipDigest>,
    journal: JournalCopy,
    /// Before this, the leader of the position does not go on without the peer. It is the maximum once that has ended.
    leader_until: Duration,
    /// Before this, no leader does.
    any_until: Duration,
    /// Before this, the peer has not been stopped for long enough to sleep through a leader.
    watch_until: Duration,
    /// When a leader last took back its promise.
    dismissed: Duration,
}

/// The end of a time that another clock began to count after `start`. A tenth is left for clocks that drift.
pub(super) fn end_of(start: Duration, time: Duration) -> Duration {
    start.saturating_add(time / 10 * 9)
}

impl Witness {
    pub fn is_carrier(&self) -> bool {
        !self.journal.pages().is_empty()
    }

    /// Whether the next leader has any use for its continuity.
    pub fn matters(&self) -> bool {
        self.digest.is_some() || self.is_carrier()
    }

    /// Whether a sign could add to its continuity. Those at the address of an elected leader say nothing of the next.
    pub fn wants_signs(&self, now: Duration, is_elected: bool) -> bool {
        let awaits_end = now < self.leader_until && self.leader_until < Duration::MAX;
        self.matters() && (awaits_end || (now < self.any_until && !is_elected))
    }

    /// The lease that it has is a promise from here on.
    pub fn handle_admitted(&mut self, position: LeaderPosition, carries: bool, lease: Duration) {
        (self.position, self.is_admitted) = (Some(position), true);
        self.leader_until = self.any_until;
        self.handle_promise(self.renewed, lease);
        self.handle_role(carries);
    }

    /// The leader has said every removal up to this stamp.
    pub fn hear_of(&mut self, stamp: u64) {
        if let Some(position) = self.position.as_mut().filter(|_| self.is_admitted) {
            position.stamp = position.stamp.max(stamp);
        }
    }

    pub fn handle_role(&mut self, carries: bool) {
        if self.is_admitted && !carries {
            self.journal = JournalCopy::default();
            self.digest.take_if(|digest| !digest.counts);
        }
    }

    /// The answer to a renewal that was sent at that time. A successor holds back changes for the recovery period.
    pub fn handle_promise(&mut self, sent_at: Duration, promise: Duration) {
        self.renewed = sent_at;
        if self.is_admitted && sent_at > self.dismissed {
            (self.leader_until, self.any_until) =
                (end_of(sent_at, promise), end_of(sent_at, recovery_period(promise)));
        } else if !self.is_admitted && sent_at < self.any_until {
            self.any_until = self.any_until.max(end_of(sent_at, promise));
        }
    }

    pub fn handle_page(&mut self, page: JournalPage) {
        self.journal.push(page);
    }

    pub fn handle_dismissal(&mut self, now: Duration) {
        (self.leader_until, self.any_until, self.dismissed) = (Duration::ZERO, Duration::ZERO, now);
    }

    /// A leader that starts, or that wakes up, waits for the recovery period.
    pub fn handle_sighting(&mut self, sighting: Sighting, lease: Duration, is_elected: bool) {
        let Sighting { sign, from, to } = sighting;
        let until = end_of(from, recovery_period(lease));
        if to < self.leader_until {
            self.leader_until =
                if sign == Sign::Stopped { self.leader_until.max(until) } else { Duration::MAX };
        }
        if to < self.any_until && sign != Sign::Replaced && !is_elected {
            self.any_until = self.any_until.max(until);
        }
    }

    /// The peer runs, and so would find a leader that it can reach.
    pub fn keep_watch(&mut self, now: Duration, lease: Duration) {
        if now < self.watch_until.max(self.any_until) {
            self.watch_until = end_of(now, recovery_period(lease));
        }
    }

    pub fn lose_connection(&mut self) {
        (self.is_admitted, self.renewed) = (false, Duration::ZERO);
    }

    /// What it says first on a new connection, and the pages that follow. `is_new` is another leader than the last.
    pub fn testify(&mut self, now: Duration, is_new: bool) -> Option<(ReturnState, &[JournalPage])> {
        if is_new && now < self.leader_until {
            self.leader_until = Duration::MAX;
        }
        let continuity = match (now < self.any_until, self.leader_until == Duration::MAX) {
            (true, _) => Continuity::Unbroken,
            (false, true) if now < self.watch_until => Continuity::KeptWatch,
            (false, true) => Continuity::SawEnd,
            (false, false) => Continuity::None,
        };
        let pages = if continuity == Continuity::None { &[] } else { self.journal.pages() };
        let (position, digest) = (self.position?, self.digest.clone());
        Some((ReturnState { position, continuity, digest, pages: pages.len() }, pages))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_was_stopped_since_its_leader_ended_has_not_kept_watch() {
        let (lease, second) = (Duration::from_secs(10), Duration::from_secs(1));
        for (stopped, continuity) in
            [(0..0, Continuity::KeptWatch), (2..5, Continuity::SawEnd), (20..23, Continuity::SawEnd)]
        {
            let mut witness = Witness::default();
            witness.handle_promise(second, lease);
            witness.handle_admitted(LeaderPosition::default(), true, lease);
            witness.handle_sighting(Sighting { sign: Sign::Refused, from: second, to: second }, lease, false);
            for tick in (1..60).filter(|tick| !stopped.contains(tick)) {
                witness.keep_watch(tick * second, lease);
            }
            assert_eq!(witness.testify(60 * second, true).unwrap().0.continuity, continuity, "{stopped:?}");
        }
    }
}
