//! The directory on a simulated clock.

mod recovery;

use super::*;
use crate::error::ErrorKind;
use crate::id::NodeId;
use crate::layout::{DType, Footprint, Layout};
use crate::wire::directory::*;

const LEASE: Duration = Duration::from_secs(10);
const SECOND: Duration = Duration::from_secs(1);

struct Sim {
    directory: Directory,
    now: Duration,
}

fn shard(origin: &[u64], extent: &[u64], whole: &[u64]) -> Footprint {
    Layout::strided(64, DType::F32, extent, None).unwrap().shard(origin, whole).unwrap().footprint()
}

/// The rows `start..start + len` of a tensor of 8.
fn rows(offer: u64, version: u64, start: u64, len: u64) -> Listing {
    let footprint = shard(&[start], &[len], &[8]);
    let flags = OfferFlags { shard: len < 8, ..OfferFlags::default() };
    let reason = ListingReason::New;
    Listing { offer: OfferId(offer), key: "k".into(), version, footprint, flags, meta: Vec::new(), reason }
}

fn sent(listing: Listing) -> Listing {
    Listing { flags: OfferFlags { sent: true, ..listing.flags }, ..listing }
}

fn want(wait: Duration) -> Want {
    Want { key: "k".into(), wait, ..Want::default() }
}

fn keys() -> Keys {
    Keys { op: OpId(1), first: 0, keys: KeyList::from_iter(["k"]), version: None }
}

impl Sim {
    fn new(peers: u64) -> Self {
        let node = NodeInfo::new(NodeId(7), String::new(), String::new());
        let mut sim = Self { directory: Directory::new(node, LEASE), now: Duration::ZERO };
        for peer in 0..peers {
            sim.connect(peer);
            sim.renew(peer);
        }
        sim
    }

    fn connect(&mut self, peer: u64) {
        let (peer, transports) = (PeerId(peer), Default::default());
        let contact = Contact { peer, machine: 0, local: true, tcp: None, transports };
        self.directory.handle_connect(self.now, contact, 0);
    }

    fn replies(&mut self) -> Vec<(u64, Reply)> {
        std::iter::from_fn(|| self.directory.poll_reply()).map(|(peer, reply)| (peer.0, reply)).collect()
    }

    fn ask(&mut self, peer: u64, request: Request) -> Vec<(u64, Reply)> {
        self.directory.handle_request(self.now, PeerId(peer), request);
        self.replies()
    }

    fn renew(&mut self, peer: u64) -> Vec<(u64, Reply)> {
        self.ask(peer, Request::Renew { sent_at: self.now })
    }

    fn advance(&mut self, time: Duration) -> Vec<(u64, Reply)> {
        self.now += time;
        while self.directory.next_timeout().is_some_and(|due| due <= self.now) {
            self.directory.handle_timeout(self.now);
        }
        self.replies()
    }

    /// The other replies that the announcement caused.
    fn announce(&mut self, peer: u64, listing: Listing) -> Result<Vec<(u64, Reply)>> {
        let mut others = Vec::new();
        for reply in self.ask(peer, Request::Announce { listings: vec![listing] }) {
            match reply.1 {
                Reply::Announced { results, .. } => results[0].1.clone()?,
                _ => others.push(reply),
            }
        }
        Ok(others)
    }

    fn resolve(&mut self, peer: u64, want: Want) -> Option<Result<Found>> {
        let replies = self.ask(peer, Request::Resolve { op: OpId(1), wants: vec![want] });
        answers(replies).pop().map(|answer| answer.1)
    }

    fn version(&mut self, peer: u64) -> Option<u64> {
        self.resolve(peer, want(Duration::ZERO)).unwrap().ok().map(|found| found.version)
    }

    fn skip(&mut self, peer: u64, wait: Duration) -> Vec<(u64, Reply)> {
        let consumer = Consumer { reader: PeerId(peer), op: None, readers: 1 };
        self.ask(peer, Request::Skip { keys: keys(), consumer, read: Vec::new(), wait, patience: SECOND })
    }
}

/// The owner's answer to the only reply, which has to be a revocation that it is to confirm.
fn confirmation(owner: u64, replies: &[(u64, Reply)]) -> Request {
    match *replies {
        [(to, Reply::Revoke { confirm_id: Some(confirm_id), .. })] if to == owner => {
            Request::Confirm { confirm_id, refused: Vec::new() }
        }
        _ => panic!("{replies:?}"),
    }
}

fn answers(replies: Vec<(u64, Reply)>) -> Vec<(u64, Result<Found>)> {
    let of = |(peer, reply)| match reply {
        Reply::Resolved { answers, .. } => answers.into_iter().map(|answer| (peer, answer.1)).collect(),
        _ => Vec::new(),
    };
    replies.into_iter().flat_map(of).collect()
}

#[test]
fn a_waiter_wakes_when_the_last_shard_arrives() {
    let mut sim = Sim::new(3);
    assert!(sim.resolve(2, want(SECOND)).is_none());
    assert!(sim.announce(0, rows(1, 0, 0, 5)).unwrap().is_empty());
    let woken = answers(sim.announce(1, rows(1, 0, 5, 3)).unwrap());
    assert!(matches!(&woken[..], [(2, Ok(found))] if found.sources.len() == 2));
    assert!(sim.advance(SECOND).is_empty());
}

#[test]
fn a_wait_runs_out_at_its_deadline() {
    let mut sim = Sim::new(1);
    assert!(sim.resolve(0, want(SECOND)).is_none());
    assert!(sim.advance(SECOND - Duration::from_nanos(1)).is_empty());
    let ended = answers(sim.advance(Duration::from_nanos(1)));
    assert!(matches!(&ended[..], [(0, Err(error))] if error.kind() == ErrorKind::NotFound));
}

#[test]
fn a_complete_version_outranks_a_newer_one_that_covers_only_the_view() {
    let mut sim = Sim::new(2);
    sim.announce(0, rows(1, 1, 0, 8)).unwrap();
    sim.announce(0, rows(2, 2, 0, 4)).unwrap();
    let half = Want { footprint: Some(rows(0, 0, 0, 4).footprint), ..want(Duration::ZERO) };
    assert_eq!(sim.resolve(1, half.clone()).unwrap().unwrap().version, 1);
    sim.ask(0, Request::Retract { offers: vec![OfferId(1)] });
    assert_eq!(sim.resolve(1, half).unwrap().unwrap().version, 2);
}

#[test]
fn overlapping_offers_need_the_promise_of_a_replica() {
    let mut sim = Sim::new(2);
    sim.announce(0, rows(1, 0, 0, 5)).unwrap();
    assert_eq!(sim.announce(1, rows(1, 0, 4, 4)).unwrap_err().kind(), ErrorKind::AlreadyExists);
    let mut replica = rows(2, 0, 4, 4);
    replica.flags.replica = true;
    sim.announce(1, replica).unwrap();
    assert_eq!(sim.version(1), Some(0));
}

#[test]
fn keys_hide_while_a_lease_has_lapsed() {
    let mut sim = Sim::new(2);
    sim.announce(0, rows(1, 0, 0, 8)).unwrap();
    sim.advance(LEASE);
    assert!(sim.resolve(1, want(SECOND)).is_none());
    assert!(matches!(&answers(sim.renew(0))[..], [(1, Ok(_))]));
}

#[test]
fn a_delete_waits_for_the_owner_or_the_end_of_its_lease() {
    let mut sim = Sim::new(2);
    for (offer, confirms) in [(1, true), (2, false)] {
        sim.announce(0, rows(offer, 0, 0, 8)).unwrap();
        let confirm = confirmation(0, &sim.ask(1, Request::Delete(keys())));
        assert_eq!(sim.version(1), None);
        let replies = if confirms { sim.ask(0, confirm) } else { sim.advance(LEASE) };
        assert!(matches!(replies[..], [(1, Reply::Finished { .. })]));
    }
}

#[test]
fn a_second_delete_of_a_key_waits_for_the_owner_that_has_not_confirmed_the_first() {
    let mut sim = Sim::new(3);
    sim.announce(0, rows(1, 0, 0, 8)).unwrap();
    let confirms = [1, 2].map(|asker| (asker, confirmation(0, &sim.ask(asker, Request::Delete(keys())))));
    for (asker, confirm) in confirms {
        let replies = sim.ask(0, confirm);
        assert!(matches!(replies[..], [(to, Reply::Finished { .. })] if to == asker));
    }
    assert!(matches!(sim.ask(1, Request::Delete(keys()))[..], [(1, Reply::Finished { .. })]));
}

#[test]
fn an_owner_that_returns_loses_only_what_was_deleted_or_replaced() {
    let mut sim = Sim::new(2);
    (1..=3).for_each(|version| drop(sim.announce(0, rows(version, version, 0, 8)).unwrap()));
    sim.directory.handle_disconnect(sim.now, PeerId(0));
    sim.ask(1, Request::Delete(Keys { version: Some(3), ..keys() }));
    sim.announce(1, rows(1, 1, 0, 8)).unwrap();
    assert_eq!(sim.version(1), Some(1));

    sim.connect(0);
    let kept = [1, 2, 3].map(OfferId).into();
    let replies = sim.ask(0, Request::Resume { kept, span: OfferId(0)..=OfferId(u64::MAX) });
    assert!(matches!(&replies[..], [(0, Reply::Revoke { offers, .. })] if offers == &[1, 3].map(OfferId)));
    sim.renew(0);
    assert_eq!(sim.version(1), Some(2));
}

#[test]
fn a_skip_reaches_each_late_shard_and_no_later_send() {
    let mut sim = Sim::new(3);
    assert!(matches!(sim.skip(2, SECOND)[..], [(2, Reply::Finished { .. })]));
    for (owner, start) in [(0, 0), (1, 4)] {
        let replies = sim.announce(owner, sent(rows(1, 0, start, 4))).unwrap();
        assert!(matches!(replies[..], [(told, Reply::Skipped { .. })] if told == owner));
        sim.ask(owner, Request::Retract { offers: vec![OfferId(1)] });
    }
    assert!(sim.announce(0, sent(rows(2, 0, 0, 4))).unwrap().is_empty());
}

#[test]
fn a_skip_does_not_reach_a_later_send_of_another_rank() {
    let mut sim = Sim::new(2);
    sim.skip(1, SECOND);
    let matrix = Listing { footprint: shard(&[0, 0], &[4, 2], &[8, 2]), ..sent(rows(1, 0, 0, 4)) };
    assert_eq!(sim.announce(0, matrix).unwrap().len(), 1);
    sim.ask(0, Request::Retract { offers: vec![OfferId(1)] });
    assert!(sim.announce(0, sent(rows(2, 0, 0, 4))).unwrap().is_empty());
}

#[test]
fn a_skip_lapses_after_its_wait() {
    let mut sim = Sim::new(2);
    sim.skip(1, SECOND);
    sim.advance(SECOND);
    assert!(sim.announce(0, sent(rows(1, 0, 0, 8))).unwrap().is_empty());
}

#[test]
fn relays_form_a_tree_under_one_read_of_the_publisher() {
    let mut sim = Sim::new(9);
    sim.announce(0, rows(1, 0, 0, 8)).unwrap();
    let relay = Want { relay: true, ..want(Duration::ZERO) };
    let mut reading: VecDeque<_> =
        (1..9).filter_map(|peer| Some((peer, sim.resolve(peer, relay.clone())?))).collect();
    let mut source_peers = Vec::new();
    while let Some((peer, found)) = reading.pop_front() {
        let found = found.unwrap();
        source_peers.push(found.sources[0].owner.0);
        let flags = OfferFlags { replica: true, relay: true, ..OfferFlags::default() };
        let copy = Listing { flags, reason: ListingReason::Relayed(found.epoch), ..rows(1, 0, 0, 8) };
        reading.extend(answers(sim.announce(peer, copy).unwrap()));
        reading.extend(answers(sim.ask(peer, Request::Settle { op: OpId(1), indices: Some(vec![0]) })));
    }
    assert_eq!(source_peers.len(), 8);
    assert_eq!(source_peers.iter().filter(|&&source_peer| source_peer == 0).count(), 1);
}

#[test]
fn a_frozen_relay_holds_up_the_next_reader_only_for_its_lease() {
    let mut sim = Sim::new(3);
    sim.announce(0, rows(1, 0, 0, 8)).unwrap();
    let relay = Want { relay: true, ..want(Duration::ZERO) };
    assert!(sim.resolve(1, relay.clone()).is_some() && sim.resolve(2, relay).is_none());
    assert!(sim.advance(LEASE / 2).is_empty());
    [0, 2].into_iter().for_each(|peer| drop(sim.renew(peer)));
    let woken = answers(sim.advance(LEASE / 2));
    assert!(matches!(&woken[..], [(2, Ok(found))] if found.sources[0].owner == PeerId(0)));
}

#[test]
fn a_relay_does_not_bring_back_a_deleted_key() {
    let mut sim = Sim::new(2);
    sim.announce(0, rows(1, 0, 0, 8)).unwrap();
    let epoch = sim.resolve(1, want(SECOND)).unwrap().unwrap().epoch;
    sim.ask(1, Request::Delete(keys()));
    assert!(sim.announce(1, Listing { reason: ListingReason::Relayed(epoch), ..rows(1, 0, 0, 8) }).is_err());
}

#[test]
fn nothing_is_left_of_peers_that_have_gone() {
    let mut sim = Sim::new(3);
    let listing = |offer| Listing { key: format!("k{offer}").into(), ..rows(offer, 0, 0, 8) };
    sim.ask(0, Request::Announce { listings: (0..10_000).map(listing).collect() });
    sim.announce(1, rows(1, 0, 0, 4)).unwrap();
    sim.resolve(2, want(Duration::MAX));
    sim.skip(2, SECOND);
    sim.ask(0, Request::Goodbye);
    (0..3).for_each(|peer| sim.directory.handle_disconnect(sim.now, PeerId(peer)));
    sim.advance(RETURN_WITHIN);
    let Directory { members, timers, catalog, .. } = &sim.directory;
    assert!(members.is_empty() && timers.is_empty() && catalog.away.is_empty());
    assert_eq!(catalog.visible_keys(), 0);
}

#[test]
fn a_replica_leaves_the_value_of_a_store_that_is_away() {
    let mut sim = Sim::new(2);
    let with = |flags| Listing { flags, ..rows(1, 0, 0, 8) };
    sim.announce(0, with(OfferFlags { stored: true, ..OfferFlags::default() })).unwrap();
    sim.advance(LEASE);
    sim.renew(1);
    let replies = sim.announce(1, with(OfferFlags { replica: true, ..OfferFlags::default() })).unwrap();
    assert!(replies.is_empty(), "{replies:?}");
    sim.ask(1, Request::Retract { offers: vec![OfferId(1)] });
    sim.renew(0);
    assert_eq!(sim.version(1), Some(0));
}
