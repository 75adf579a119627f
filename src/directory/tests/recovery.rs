//! Changes of leader, and the limits that the simulation's short runs never reach.

use super::*;

/// What a member brings to the next leader.
#[derive(Default)]
struct Memory {
    position: Option<LeaderPosition>,
    digest: Option<MembershipDigest>,
    journal: JournalCopy,
}

/// Leaders in turn, with three members that remember what they are told and confirm the journal.
struct Leaders {
    sim: Sim,
    incarnation: u64,
    members: [Memory; 3],
}

impl Leaders {
    /// Member 1 has version 1 of the key, and member 2 version 2.
    fn new() -> Self {
        let mut leaders = Self { sim: Sim::new(0), incarnation: 1, members: Default::default() };
        leaders.sim.directory.take_over(Duration::ZERO, Takeover { incarnation: 1, ..Takeover::default() });
        for peer in 0..3 {
            leaders.sim.connect(peer);
            leaders.renew(peer);
        }
        for peer in 1..3 {
            leaders.ask(peer, Request::Announce { listings: vec![rows(1, peer, 0, 8)] });
        }
        leaders.advance(SECOND, &[0, 1, 2]);
        leaders
    }

    fn hear(&mut self, mut replies: Vec<(u64, Reply)>) -> Vec<(u64, Reply)> {
        let mut next = 0;
        while let Some((peer, reply)) = replies.get(next).cloned() {
            let memory = &mut self.members[peer as usize];
            match reply {
                Reply::Admitted { position, .. } => {
                    memory.position = Some(position);
                    replies.extend(self.sim.ask(peer, Request::Admitted));
                }
                Reply::Renewed { stamp, promise: LEASE, .. } => {
                    if let Some(position) = &mut memory.position {
                        position.stamp = stamp;
                    }
                }
                Reply::Digest(digest) => memory.digest = Some(*digest),
                Reply::Journal(page) => {
                    let serial = page.ends_write.then_some(page.header.serial);
                    memory.journal.push(*page);
                    if let Some(serial) = serial {
                        replies.extend(self.sim.ask(peer, Request::Carried { serial }));
                    }
                }
                _ => {}
            }
            next += 1;
        }
        replies
    }

    fn ask(&mut self, peer: u64, request: Request) -> Vec<(u64, Reply)> {
        let replies = self.sim.ask(peer, request);
        self.hear(replies)
    }

    fn renew(&mut self, peer: u64) -> Vec<(u64, Reply)> {
        self.ask(peer, Request::Renew { sent_at: self.sim.now })
    }

    /// These members keep their leases meanwhile.
    fn advance(&mut self, time: Duration, members: &[u64]) -> Vec<(u64, Reply)> {
        let (step, mut replies) = (SECOND / 4, Vec::new());
        for _ in 0..time.div_duration_f64(step) as u32 {
            let due = self.sim.advance(step);
            replies.extend(self.hear(due));
            members.iter().for_each(|&peer| replies.extend(self.renew(peer)));
        }
        replies
    }

    fn restart(&mut self, predecessor: Predecessor, boot: u64) {
        (self.sim, self.incarnation) = (Sim::new(0), self.incarnation + 1);
        let takeover = Takeover { incarnation: self.incarnation, boot, predecessor, journal: None };
        self.sim.directory.take_over(Duration::ZERO, takeover);
    }

    fn come_back(&mut self, peer: u64, continuity: Continuity) {
        self.come_back_with(peer, continuity, (peer > 0).then(|| rows(1, peer, 0, 8)).into_iter().collect());
    }

    fn come_back_with(&mut self, peer: u64, continuity: Continuity, listings: Vec<Listing>) {
        let Memory { position, digest, journal } = &self.members[peer as usize];
        let (position, pages) = (position.unwrap(), journal.pages().to_vec());
        let state = ReturnState { position, continuity, digest: digest.clone(), pages: pages.len() };
        self.sim.connect(peer);
        self.ask(peer, Request::Return(Box::new(state)));
        self.renew(peer);
        pages.into_iter().for_each(|page| drop(self.ask(peer, Request::Journal(Box::new(page)))));
        let listings =
            listings.into_iter().map(|listing| Listing { reason: ListingReason::Again, ..listing });
        self.ask(peer, Request::Announce { listings: listings.collect() });
        self.ask(peer, Request::Returned);
    }

    /// Members 0 and 1 see the leader restart, and member 2 stays away.
    fn restart_without_the_last(&mut self) {
        self.restart(Predecessor::Unknown, 0);
        (0..2).for_each(|peer| self.come_back(peer, Continuity::Unbroken));
        self.advance(LEASE, &[0, 1]);
    }
}

fn is_finished(replies: &[(u64, Reply)]) -> bool {
    replies.iter().any(|reply| matches!(reply.1, Reply::Finished { .. }))
}

#[test]
fn a_new_leader_gives_no_old_version_while_a_healthy_owner_may_be_on_its_way() {
    let mut leaders = Leaders::new();
    leaders.restart(Predecessor::Traceless, 0);
    leaders.come_back(1, Continuity::Unbroken);
    leaders.sim.connect(0);
    assert!(leaders.sim.resolve(0, want(Duration::ZERO)).is_none());
    assert!(leaders.ask(0, Request::Exists(keys())).is_empty());
    assert!(answers(leaders.advance(SECOND, &[1])).is_empty());
    let mut changes = std::iter::from_fn(|| leaders.sim.directory.poll_change());
    assert!(!changes.any(|change| matches!(change, IndexChange::Answer(_))));

    leaders.come_back(2, Continuity::Unbroken);
    let replies = leaders.advance(2 * SECOND, &[1, 2]);
    let is_newest = |reply: &Reply| matches!(reply, Reply::Exists { versions, .. } if versions == &[Some(2)]);
    assert!(replies.iter().any(|reply| is_newest(&reply.1)));
    assert_eq!(answers(replies)[0].1.as_ref().unwrap().version, 2);
    assert_eq!(leaders.members[2].digest.as_ref().unwrap().incarnation, 2);
}

#[test]
fn nothing_is_journaled_while_nobody_is_away() {
    let mut leaders = Leaders::new();
    let replacing = Listing { reason: ListingReason::Replacing, ..rows(2, 1, 0, 8) };
    let replies = leaders.ask(1, Request::Announce { listings: vec![replacing] });
    let [(1, replaced), (1, revoke), (1, announced)] = &replies[..] else { panic!("{replies:?}") };
    assert!(matches!(replaced, Reply::Replaced { .. }) && matches!(announced, Reply::Announced { .. }));
    assert!(matches!(revoke, Reply::Revoke { confirm_id: None, .. }));
    let confirm = confirmation(2, &leaders.ask(0, Request::Delete(Keys { version: Some(2), ..keys() })));
    let replies = leaders.ask(2, confirm);
    assert!(matches!(replies[..], [(0, Reply::Finished { .. })]));
}

#[test]
fn a_delete_waits_for_an_owner_that_has_closed_until_its_lease_ends_or_it_proves_dead() {
    for is_dead in [false, true] {
        let mut leaders = Leaders::new();
        leaders.sim.directory.handle_disconnect(leaders.sim.now, PeerId(2));
        assert!(!is_finished(&leaders.ask(0, Request::Delete(Keys { version: Some(2), ..keys() }))));
        assert!(!is_finished(&leaders.advance(LEASE - SECOND, &[0, 1])));
        let dismissal = leaders.sim.directory.poll_dismissal().unwrap();
        if is_dead {
            leaders.sim.directory.handle_delivery(leaders.sim.now, &dismissal, Delivery::Dead);
        }
        assert!(is_finished(&leaders.advance(if is_dead { SECOND / 4 } else { SECOND }, &[0, 1])));
    }
}

#[test]
fn an_owner_is_vouched_for_until_it_has_been_away_from_one_leader_for_too_long() {
    for (away, version) in [(RETURN_WITHIN - 2 * LEASE, 2), (RETURN_WITHIN + LEASE, 1)] {
        for is_met in [false, true] {
            let mut leaders = Leaders::new();
            match is_met {
                true => leaders.sim.directory.handle_disconnect(leaders.sim.now, PeerId(2)),
                false => leaders.restart_without_the_last(),
            }
            leaders.advance(away, &[0, 1]);
            leaders.restart_without_the_last();
            leaders.come_back(2, Continuity::None);
            assert_eq!(leaders.sim.version(0), Some(version), "after {away:?}, {is_met}");
        }
    }
}

#[test]
fn a_journal_that_overflows_vouches_for_no_owner_that_is_away() {
    for (deleted, version) in [(TOMBSTONES_MAX - MESSAGE_ITEMS_MAX, 2), (TOMBSTONES_MAX + 1, 1)] {
        let mut leaders = Leaders::new();
        leaders.restart_without_the_last();
        for first in (0..deleted).step_by(MESSAGE_ITEMS_MAX) {
            let names = (first..first + MESSAGE_ITEMS_MAX).map(|number| number.to_string());
            assert!(is_finished(&leaders.ask(0, Request::Delete(Keys { keys: names.collect(), ..keys() }))));
        }
        leaders.advance(SECOND, &[0, 1]);
        leaders.restart_without_the_last();
        leaders.come_back(2, Continuity::None);
        assert_eq!(leaders.sim.version(0), Some(version));
    }
}

#[test]
fn a_new_shard_ends_only_those_of_an_absent_owner_that_it_overlaps() {
    let mut leaders = Leaders::new();
    let shards = vec![rows(2, 5, 0, 2), rows(3, 5, 2, 2)];
    leaders.ask(2, Request::Announce { listings: shards.clone() });
    leaders.restart_without_the_last();
    leaders.ask(1, Request::Announce { listings: vec![rows(2, 5, 3, 5)] });
    leaders.restart_without_the_last();
    leaders.come_back_with(2, Continuity::None, shards);
    assert!(leaders.sim.directory.catalog.offers_of(PeerId(2)).eq([OfferId(2)]));
}

#[test]
fn a_member_that_has_only_seen_its_leader_end_is_believed_by_the_next_term_or_if_it_watched_a_reboot() {
    use Continuity::{KeptWatch, SawEnd};
    use Predecessor::*;
    for (continuity, predecessor, boot, is_believed) in [
        (KeptWatch, Traceless, 1, true),
        (KeptWatch, Incarnation(1), 0, true),
        (SawEnd, Incarnation(1), 0, true),
        (SawEnd, Traceless, 1, false),
        (KeptWatch, Traceless, 0, false),
        (KeptWatch, Unknown, 1, false),
        (KeptWatch, Incarnation(7), 0, false),
    ] {
        let mut leaders = Leaders::new();
        leaders.restart(predecessor, boot);
        (0..3).for_each(|peer| leaders.come_back(peer, continuity));
        leaders.advance(LEASE, &[0, 1, 2]);
        let version = leaders.sim.version(0);
        assert_eq!(version, is_believed.then_some(2), "{continuity:?} to {predecessor:?} on boot {boot}");
    }
}

fn commit(count: usize, obsolete_prefixes: Vec<String>) -> Request {
    let (op, obsolete_meta) = (OpId(1), b"file".to_vec());
    let commit = Commit { op, version: 2, count, replace: true, obsolete_prefixes, obsolete_meta };
    Request::Commit(Box::new(commit))
}

#[test]
fn a_commit_ends_the_obsolete_keys_of_an_owner_that_its_leader_has_never_seen() {
    for restarts_again in [false, true] {
        let mut leaders = Leaders::new();
        let named = |(offer, key, meta, version): (u64, &str, &str, u64)| Listing {
            key: key.into(),
            meta: meta.into(),
            ..rows(offer, version, 0, 8)
        };
        let listings =
            [(2, "m/b", "file 1", 2), (3, "m/c", "", 2), (4, "n/b", "file 1", 2), (5, "m/d", "file", 1)];
        let listings = listings.map(named).to_vec();
        leaders.ask(2, Request::Announce { listings: listings.clone() });
        leaders.restart_without_the_last();
        assert!(is_finished(&leaders.ask(0, commit(0, vec!["m/".into()]))));
        if restarts_again {
            leaders.restart_without_the_last();
        }
        leaders.come_back_with(2, Continuity::None, listings);
        assert!(leaders.sim.directory.catalog.offers_of(PeerId(2)).eq([3, 4, 5].map(OfferId)));
    }
}

#[test]
fn a_commit_fails_if_no_store_of_a_new_value_confirms_it() {
    for confirms in [false, true] {
        let mut leaders = Leaders::new();
        let key = format!("{}new", pending_prefix(PeerId(0))).as_str().into();
        let flags = OfferFlags { stored: true, ..OfferFlags::default() };
        leaders.ask(1, Request::Announce { listings: vec![Listing { key, flags, ..rows(2, 2, 0, 8) }] });
        let replies = leaders.ask(0, commit(1, Vec::new()));
        let confirm = confirmation(1, &replies[replies.len() - 1..]);
        let replies =
            if confirms { leaders.ask(1, confirm) } else { leaders.advance(LEASE + SECOND, &[0, 2]) };
        let has_succeeded = replies.iter().find_map(|reply| match &reply.1 {
            Reply::Finished { failures, .. } => Some(failures.is_empty()),
            _ => None,
        });
        assert_eq!(has_succeeded, Some(confirms));
    }
}

#[test]
fn a_delete_of_a_dead_owners_key_waits_for_no_carrier() {
    for (delivery, waits) in [(Delivery::Dead, false), (Delivery::Acknowledged, true)] {
        let mut leaders = Leaders::new();
        leaders.sim.directory.handle_disconnect(leaders.sim.now, PeerId(2));
        let dismissal = leaders.sim.directory.poll_dismissal().unwrap();
        leaders.sim.directory.handle_delivery(leaders.sim.now, &dismissal, delivery);
        let unheard = leaders.sim.ask(0, Request::Delete(Keys { version: Some(2), ..keys() }));
        assert_eq!(is_finished(&unheard), !waits);
    }
}

#[test]
fn a_long_journal_goes_to_a_newcomer_only_after_a_lease() {
    let mut leaders = Leaders::new();
    leaders.restart_without_the_last();
    for first in [0, MESSAGE_ITEMS_MAX] {
        let names = (first..first + MESSAGE_ITEMS_MAX).map(|number| number.to_string());
        leaders.ask(0, Request::Delete(Keys { keys: names.collect(), ..keys() }));
    }
    leaders.ask(1, Request::Goodbye);
    leaders.advance(SECOND, &[0]);
    leaders.members[1] = Memory::default();
    leaders.sim.connect(1);
    leaders.advance(LEASE - SECOND, &[0, 1]);
    assert!(leaders.members[1].journal.pages().is_empty());
    leaders.advance(2 * SECOND, &[0, 1]);
    assert!(leaders.members[1].journal.pages().len() > 1);
}
