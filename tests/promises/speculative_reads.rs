//! Speculative reads: over a network, the last key's owner is asked for a small key before the directory
//! has answered.

use super::recovery::spawn_node;
use crate::harness::*;

const TCP: &[Path] = &[Path::Tcp];

#[test]
fn the_likely_owner_is_asked_at_once_and_only_the_directory_lets_its_bytes_land() {
    on_paths(TCP, |site| {
        let (node, site) = spawn_node(site, &private_address(), PATIENCE);
        let [owner, reader] = site.peers();
        let _sources = ["first", "second"].map(|key| site.publish(&owner, key, 0, SMALL));
        site.read(&reader, "first", SMALL);
        node.stop();
        let target = site.target(SMALL);
        let op = reader.fetch_async([("second", target.view())], &waiting()).unwrap();
        eventually("the owner has sent it", || site.stats(&owner).sent_bytes == 2 * SMALL as u64);
        assert!(!op.wait(MOMENT));
        target.assert_untouched();
        node.resume();
        assert_eq!(ended(&op).unwrap().transports, [Transport::Tcp]);
        target.assert_holds(Payload::of("second", 0));
        assert_eq!(site.stats(&owner).sent_bytes, 2 * SMALL as u64, "it was asked twice");
        node.finish();
    });
}

#[test]
fn bytes_of_an_offer_that_the_directory_does_not_name_are_dropped() {
    on_paths(TCP, |site| {
        let [owner, other, reader] = site.peers();
        let _first = site.publish(&owner, "first", 0, SMALL);
        let make_it_the_last_owner = || site.read(&reader, "first", SMALL);

        // Its newest offer is half of a tensor that is twice as large, so the older version is read.
        let _old = site.publish(&owner, "k", 1, SMALL);
        let half = site.source("k", 2, SMALL).view().shard(&[0], &[2 * SMALL as u64]).unwrap();
        owner.publish([("k", half)], &version(2)).unwrap();
        make_it_the_last_owner();
        assert_eq!(site.read(&reader, "k", SMALL), 1);

        let _new = site.publish(&other, "k", 3, SMALL);
        make_it_the_last_owner();
        assert_eq!(site.read(&reader, "k", SMALL), 3);

        make_it_the_last_owner();
        let target = site.target(SMALL + 1);
        assert_fails(reader.fetch([("first", target.view())], &waiting()), ErrorKind::Mismatch, &["first"]);
        target.assert_untouched();
    });
}

#[test]
fn a_send_is_not_given_to_a_speculative_read_and_is_read_once() {
    on_paths(TCP, |site| {
        let [owner, reader] = site.peers();
        let (_first, send) = (site.publish(&owner, "first", 0, SMALL), site.send(&owner, "sent", SMALL));
        ["first", "sent"].iter().for_each(|key| _ = site.read(&reader, key, SMALL));
        ended(&send).unwrap();
        assert_eq!(site.stats(&owner).sent_bytes, 2 * SMALL as u64);
        site.assert_missing(&reader, "sent", SMALL);
    });
}

#[test]
fn a_frozen_likely_owner_fails_its_own_keys_and_holds_up_no_other() {
    on_paths(TCP, |site| {
        let (frozen, _) = site.spawn_owner(&[("first", SMALL), ("second", SMALL)]);
        let (other, reader) = (site.peer(), site.impatient_peer());
        let _source = site.publish(&other, "elsewhere", 0, SMALL);
        site.read(&reader, "first", SMALL);
        frozen.stop();
        promptly(|| site.read(&reader, "elsewhere", SMALL));
        frozen.resume();

        site.read(&reader, "first", SMALL);
        frozen.stop();
        assert_fails(site.fetch(&reader, "second", SMALL, &waiting()), ErrorKind::PeerLost, &["second"]);
        frozen.resume();
        frozen.finish();
    });
}

#[test]
fn a_fetch_that_is_cancelled_before_its_speculative_answer_stays_untouched() {
    on_paths(TCP, |site| {
        let (owner, _) = site.spawn_owner(&[("first", SMALL), ("second", SMALL)]);
        let (reader, target) = (site.peer(), site.target(SMALL));
        site.read(&reader, "first", SMALL);
        owner.stop();
        let op = reader.fetch_async([("second", target.view())], &waiting()).unwrap();
        assert!(!op.wait(MOMENT));
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &["second"]);
        owner.resume();
        ["first", "second"].iter().for_each(|key| _ = site.read(&reader, key, SMALL));
        target.assert_untouched();
        owner.finish();
    });
}
