//! Which offers of earlier leaders are still current, and so may be listed again.
//!
//! An owner that returns is vouched for in one of two ways. It is a witness: it knows that the last
//! leader ended before it could go on without it. Or the journal reaches back to what the owner last
//! heard, and this leader has that journal from a witness or from the election. All else is refused.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Directory, TURN_MAX, Timer, reschedule};
use crate::error::{Result, ensure, error};
use crate::id::PeerId;
use crate::wire::directory::{
    Continuity, JournalCopy, JournalPage, LeaderPosition, Listing, Reply, Request, ReturnState,
};

/// Each leader's stamps begin at the next multiple of this above all that it hears of.
const STAMP_BLOCK: u64 = 1 << 40;

/// What a new leader knows of the one before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Predecessor {
    /// There was none.
    #[default]
    None,
    /// None has left a trace on this machine, but one may have run before its boot.
    Traceless,
    Unknown,
    /// The election has named the leader of this incarnation.
    Incarnation(u64),
}

/// A member between its `Return` and its `Admitted`.
#[derive(Debug)]
struct Returner {
    state: ReturnState,
    is_witness: bool,
}

#[derive(Debug, Default)]
pub(super) struct Admission {
    predecessor: Predecessor,
    boot: u64,
    returners: FxHashMap<PeerId, Returner>,
    /// The members that have been admitted on their present connection.
    admitted: FxHashSet<PeerId>,
    /// The latest incarnation, stamp and journal of earlier leaders. They are final once the journal is chosen.
    incarnation: u64,
    stamp: u64,
    journal: JournalCopy,
    /// Journals of witnesses that have yet to arrive whole, with the number of pages to come.
    uploads: FxHashMap<PeerId, (JournalCopy, usize)>,
    has_chosen_journal: bool,
    /// Members are admitted from here on.
    is_open: bool,
    /// What returners have announced before that, and what must not overtake it.
    queue: VecDeque<(PeerId, Request)>,
    /// Returners for which this leader defers changes, and until when.
    promised: FxHashSet<PeerId>,
    promised_until: Option<Duration>,
}

impl Admission {
    pub fn new(predecessor: Predecessor, boot: u64, journal: JournalCopy) -> Self {
        let mut admission = Self { predecessor, boot, ..Self::default() };
        admission.consider(journal);
        admission
    }

    pub fn has_predecessor(&self) -> bool {
        self.predecessor != Predecessor::None
    }

    /// Whether offers of earlier leaders wait to be listed.
    pub fn is_behind(&self) -> bool {
        !self.is_open || !self.queue.is_empty()
    }

    pub fn has_promised(&self, now: Duration) -> bool {
        !self.promised.is_empty() && self.promised_until.is_some_and(|until| now < until)
    }

    fn hear_of(&mut self, incarnation: u64, stamp: u64) {
        self.incarnation = self.incarnation.max(incarnation);
        self.stamp = self.stamp.max(stamp);
    }

    fn consider(&mut self, journal: JournalCopy) {
        let Some(header) = journal.header().filter(|_| !self.has_chosen_journal) else { return };
        self.hear_of(header.incarnation, header.stamp);
        let best = self.journal.header();
        if best.is_none_or(|best| (best.incarnation, best.serial) < (header.incarnation, header.serial)) {
            self.journal = journal;
        }
    }

    /// Whether the journal in hand is that of the last leader that anyone knows of.
    fn has_journal(&self) -> bool {
        self.journal.header().is_some_and(|header| header.incarnation == self.incarnation)
    }

    fn believes(&self, ReturnState { position, continuity, .. }: &ReturnState) -> bool {
        match (continuity, self.predecessor) {
            (Continuity::None, _) | (_, Predecessor::None) => false,
            (Continuity::Unbroken, _) => true,
            (Continuity::KeptWatch, Predecessor::Traceless) => position.boot != self.boot,
            (Continuity::SawEnd | Continuity::KeptWatch, predecessor) => {
                predecessor == Predecessor::Incarnation(position.incarnation)
            }
        }
    }

    pub fn drop_member(&mut self, peer: PeerId) {
        self.admitted.remove(&peer);
        self.uploads.remove(&peer);
        if self.returners.remove(&peer).is_some() {
            self.queue.retain(|queued| queued.0 != peer);
        }
    }
}

impl Directory {
    pub(super) fn handle_return(&mut self, peer: PeerId, state: ReturnState) {
        let (admission, incarnation) = (&mut self.admission, self.recovery.incarnation);
        if incarnation == 0 || admission.returners.contains_key(&peer) || admission.admitted.contains(&peer) {
            return;
        }
        self.members.entry(peer).and_modify(|member| member.newcomer_until = Duration::ZERO);
        let is_witness = admission.believes(&state);
        if !admission.has_chosen_journal {
            admission.hear_of(state.position.incarnation, state.position.stamp);
            if is_witness && state.pages > 0 {
                admission.uploads.insert(peer, (JournalCopy::default(), state.pages));
            }
        }
        if let Some(digest) = &state.digest {
            self.recovery.await_digest(digest.clone());
        }
        admission.returners.insert(peer, Returner { state, is_witness });
    }

    pub(super) fn handle_page(&mut self, peer: PeerId, page: JournalPage) {
        let Some((journal, pages_left)) = self.admission.uploads.get_mut(&peer) else { return };
        journal.push(page);
        *pages_left -= 1;
        if *pages_left == 0
            && let Some((journal, _)) = self.admission.uploads.remove(&peer)
        {
            self.admission.consider(journal);
        }
    }

    /// Keeps what a returner announces again until it can be judged. Returns the rest of the request.
    pub(super) fn queue_return(&mut self, peer: PeerId, request: Request) -> Option<Request> {
        let admission = &mut self.admission;
        if !admission.is_behind() || !admission.returners.contains_key(&peer) {
            return Some(request);
        }
        let (queued, rest) = match request {
            Request::Announce { listings } => {
                let (old, new) = listings.into_iter().partition(|listing| listing.reason.is_old());
                (Request::announce(old), Request::announce(new))
            }
            Request::Retract { .. } => (Some(request.clone()), Some(request)),
            Request::Returned => (Some(request), None),
            _ => (None, Some(request)),
        };
        admission.queue.extend(queued.map(|request| (peer, request)));
        rest
    }

    /// The stamp that a returner has heard of, if all that it has missed since is known.
    fn vouch_for(&self, peer: PeerId) -> Option<u64> {
        let Returner { state, is_witness } = self.admission.returners.get(&peer)?;
        let (position, incarnation, journal) = (state.position, self.admission.incarnation, &self.journal);
        #[cfg(test)]
        if crate::testing::planted::Bug::TrustEveryOwner.is_planted() {
            return Some(journal.before_floor());
        }
        let by_journal = (position.lineage == journal.header.lineage && position.incarnation <= incarnation)
            .then_some(position.stamp);
        let as_witness = (*is_witness && position.incarnation == incarnation).then(|| journal.before_floor());
        by_journal.into_iter().chain(as_witness).find(|&heard| heard >= journal.header.horizon)
    }

    /// Refuses an offer of an earlier leader unless it is known to be current.
    pub(super) fn check_current(&self, owner: PeerId, listing: &Listing) -> Result<()> {
        if !listing.reason.is_old() || !self.is_recoverable() {
            return Ok(());
        }
        let heard = self.vouch_for(owner).ok_or_else(|| {
            error!(Withdrawn, "its owner was away, and nobody knows what was deleted or replaced meanwhile")
        })?;
        let has_ended = self.journal.tombstones.have_ended(owner, listing, heard);
        ensure!(!has_ended, Withdrawn, "it was deleted or replaced while its owner was away");
        Ok(())
    }

    /// Ends each turn of a new leader: chooses the journal when that is due, and lists what has waited for it.
    pub(super) fn review_admission(&mut self) {
        if !self.admission.has_chosen_journal && self.is_journal_choice_due() {
            self.choose_journal();
        }
        if self.admission.has_chosen_journal && !self.admission.is_open && self.journal.is_begun() {
            self.admission.is_open = true;
            let leased = self.members.iter().filter(|(_, member)| member.lease_end.is_some());
            for peer in Vec::from_iter(leased.map(|(&peer, _)| peer)) {
                self.admit_if_new(peer);
            }
        }
        let mut listed = 0;
        while self.admission.is_open
            && let Some((peer, request)) = self.admission.queue.pop_front()
        {
            listed += request.weight();
            self.carry_out(peer, request);
            if self.admission.queue.is_empty() {
                self.touch_all();
            } else if listed >= TURN_MAX {
                self.timers.insert((self.now, Timer::Review));
                break;
            }
        }
    }

    /// Any healthy member that knows of a later leader than the others has said so within the recovery period.
    fn is_journal_choice_due(&self) -> bool {
        let (admission, age) = (&self.admission, self.age());
        let is_hopeless =
            age >= self.extended_recovery_period() && (admission.uploads.is_empty() || age >= self.lease);
        !admission.has_predecessor()
            || (age >= self.recovery_period() && (admission.has_journal() || is_hopeless))
    }

    fn choose_journal(&mut self) {
        let admission = &mut self.admission;
        let has_journal = admission.has_journal();
        #[cfg(test)]
        let has_journal = has_journal && !crate::testing::planted::Bug::NoInheritance.is_planted();
        let journal = std::mem::take(&mut admission.journal);
        let inherited = if has_journal { journal } else { JournalCopy::default() };
        let floor = (admission.stamp / STAMP_BLOCK + 1).saturating_mul(STAMP_BLOCK);
        admission.has_chosen_journal = true;
        let lineage = self.cluster.leader.0 ^ self.recovery.incarnation;
        self.begin_journal(inherited, lineage, floor);
        self.recovery.expects_unseen = has_journal;
        let own = self.recovery.predecessors_own().filter(|own| !self.members.contains_key(&own.peer));
        if let Some(own) = own.cloned() {
            self.inquire_after(own);
        }
    }

    /// A member has renewed its lease. Returns for how long this leader will not go on without it.
    pub(super) fn promise(&mut self, peer: PeerId) -> Duration {
        self.admit_if_new(peer);
        let may_defer = self.recovery.is_deferring && self.age() < self.lease;
        let (period, admission) = (self.recovery_period(), &mut self.admission);
        if admission.admitted.contains(&peer) {
            return self.lease;
        }
        if !may_defer || !admission.returners.contains_key(&peer) {
            return Duration::ZERO;
        }
        // The returner stays a witness if this leader ends before it has been admitted.
        admission.promised.insert(peer);
        let until = self.now.saturating_add(period);
        reschedule(&mut self.timers, &mut admission.promised_until, Some(until), Timer::AdmissionPromise);
        period
    }

    /// Admits a member that has nothing to announce again.
    fn admit_if_new(&mut self, peer: PeerId) {
        if !self.admission.returners.contains_key(&peer) {
            self.admit(peer);
        }
    }

    /// Every offer that the member has announced again has its answer.
    pub(super) fn admit(&mut self, peer: PeerId) {
        if !self.admission.is_open || !self.admission.admitted.insert(peer) {
            return;
        }
        let is_dropped = self.admission.returners.get(&peer).is_some_and(|returner| {
            returner.state.position.incarnation != self.recovery.incarnation
                && returner.state.digest.as_ref().is_some_and(|digest| digest.counts)
        }) && self.vouch_for(peer).is_none();
        if is_dropped {
            tracing::warn!(%peer, "an owner returns empty, since nobody knows what it has missed");
        }
        self.consider_as_carrier(peer);
        let (lineage, incarnation) = (self.journal.header.lineage, self.recovery.incarnation);
        let (boot, stamp) = (self.admission.boot, self.catalog.last_stamp);
        let position = LeaderPosition { lineage, incarnation, boot, stamp };
        self.reply(peer, Reply::Admitted { position, carries: self.is_carrying(peer) });
    }

    pub(super) fn consider_as_carrier(&mut self, peer: PeerId) {
        if self.admission.admitted.contains(&peer) && !self.catalog.away.contains(&peer) {
            self.add_candidate(peer);
        }
    }

    /// A returner has read all that was said before its admission.
    pub(super) fn handle_admitted(&mut self, peer: PeerId) {
        let admission = &mut self.admission;
        if admission.admitted.contains(&peer)
            && let Some(Returner { state, .. }) = admission.returners.remove(&peer)
        {
            admission.uploads.remove(&peer);
            admission.promised.remove(&peer);
            if let Some(digest) = &state.digest {
                self.recovery.count_return(peer, digest);
            }
            if !self.catalog.away.contains(&peer) {
                self.end_promise(peer);
            }
        }
    }
}
