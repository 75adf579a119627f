//! Replicas, and readers that relay what they have fetched.

use super::shards::Part;
use crate::harness::*;

#[test]
fn a_key_stays_readable_until_its_last_replica_goes() {
    on_every_path(|site| {
        let (owners, reader) = (site.peers::<3>(), site.peer());
        site.publish(&owners[0], "weights", 0, LARGE);
        for owner in &owners[1..] {
            let batch = [("weights", site.source("weights", 0, LARGE).view())];
            owner.publish(batch, &version(0).replica(true)).unwrap();
        }
        assert_eq!(stat(&reader, "weights").sources, 3);
        for owner in &owners {
            assert_eq!(site.fetch(&reader, "weights", LARGE, &not_waiting()), Ok(0));
            owner.withdraw(["weights"], None, Duration::ZERO).unwrap();
        }
        site.assert_missing(&reader, "weights", LARGE);
    });
}

#[test]
fn a_replica_past_the_limit_is_refused_and_the_key_stays() {
    scenario(|site| {
        let (peer, rows) = (site.peer(), limits::SOURCES_MAX as u64);
        let source = site.source("weights", 0, limits::SOURCES_MAX);
        let row = |row| {
            ("weights", source.strided(row as usize, DType::U8, &[1], &[1]).shard(&[row], &[rows]).unwrap())
        };
        peer.publish((0..rows).map(row), &version(0)).unwrap();
        let outcome = site.peer().publish([("weights", source.view())], &version(0).replica(true));
        assert_fails(outcome, ErrorKind::LimitExceeded, &["weights", &rows.to_string()]);
        site.read(&site.peer(), "weights", limits::SOURCES_MAX);
    });
}

#[test]
fn a_replica_of_another_shape_is_refused() {
    scenario(|site| {
        let [first, second] = site.peers();
        site.publish(&first, "weights", 0, 1000);
        let batch = [("weights", site.target(1001).view())];
        let outcome = second.publish(batch, &version(0).replica(true));
        assert_fails(outcome, ErrorKind::Mismatch, &["[1000]", "[1001]"]);
        assert_eq!(stat(&second, "weights").sources, 1);
    });
}

#[test]
fn replica_shards_that_overlap_in_part_cover_a_tensor_once() {
    on_every_path(|site| {
        let (owners, reader) = (site.peers::<3>(), site.peer());
        let shards = [Part::rows(0..200), Part(100..300, 0..600), Part(150..300, 400..1001)];
        for (owner, shard) in owners.iter().zip(&shards) {
            // The first two are as many bytes as the whole, yet leave a hole.
            assert!(!exists(&reader, "matrix"));
            owner.publish(shard.source(site), &version(0).replica(true)).unwrap();
        }
        Part::WHOLE.start_fetch(site, &reader, &not_waiting()).assert_lands();
        assert_eq!(site.stats(&reader).received_bytes, Part::WHOLE.bytes().len() as u64);
    });
}

#[test]
fn a_relaying_reader_serves_the_key_after_its_publisher_has_gone() {
    on_every_path(|site| {
        let [publisher, relay, reader] = site.peers();
        site.publish(&publisher, "weights", 3, LARGE);
        let copy = site.target(LARGE);
        relay.fetch([("weights", copy.view())], &waiting().relay(true)).unwrap();
        eventually("the relay is listed", || stat(&reader, "weights").sources == 2);
        publisher.close();
        assert_eq!(site.read(&reader, "weights", LARGE), 3);

        assert!(copy.is_in_use());
        relay.withdraw(["weights"], None, PATIENCE).unwrap();
        assert!(!copy.is_in_use());
        eventually("the key goes", || !exists(&reader, "weights"));
    });
}

#[test]
fn a_relay_that_fetches_into_the_same_memory_stops_offering_the_old_version() {
    on_every_path(|site| {
        let [publisher, relay, reader] = site.peers();
        let copy = site.target(LARGE);
        for number in 1..=3 {
            site.publish(&publisher, "weights", number, LARGE);
            relay.fetch([("weights", copy.view())], &waiting().relay(true)).unwrap();
            copy.assert_holds(Payload::of("weights", number));
            eventually("the relay is listed", || stat(&reader, "weights").sources == 2);
            publisher.withdraw(["weights"], None, Duration::ZERO).unwrap();

            assert_eq!(site.read(&reader, "weights", LARGE), number);
            let old = site.fetch(&reader, "weights", LARGE, &not_waiting().version(number - 1));
            assert_fails(old, ErrorKind::NotFound, &["weights"]);
            assert_eq!(relay.stats().unwrap().offers, 1);
        }
    });
}

#[test]
fn readers_that_relay_their_boxes_cover_the_tensor_between_them() {
    scenario(|site| {
        let [publisher, top, bottom, reader] = site.peers();
        publisher.publish(Part::WHOLE.source(site), &version(0)).unwrap();
        let options = waiting().relay(true);
        Part::rows(0..170).start_fetch(site, &top, &options).assert_lands();
        Part::rows(170..300).start_fetch(site, &bottom, &options).assert_lands();
        publisher.withdraw(["matrix"], None, Duration::ZERO).unwrap();
        Part::WHOLE.start_fetch(site, &reader, &waiting()).assert_lands();
    });
}

#[test]
fn a_key_that_failed_is_not_relayed() {
    scenario(|site| {
        let [publisher, relay] = site.peers();
        site.publish(&publisher, "weights", 0, SMALL);
        let copy = site.target(SMALL + 1);
        let outcome = relay.fetch([("weights", copy.view())], &waiting().relay(true));
        assert_fails(outcome, ErrorKind::Mismatch, &["weights"]);
        assert_eq!(stat(&relay, "weights").sources, 1);
        assert!(!copy.is_in_use());
    });
}

/// Eight processes fetch a model of `keys` tensors together, with `relay`.
fn assert_relay_spares_the_publisher(site: &Site, keys: usize, size: usize) {
    let names: Vec<_> = (0..keys).map(|index| format!("layer/{index}")).collect();
    let readers = [(); 8].map(|()| {
        site.spawn_with((names.clone(), size), |site, parent, (names, size)| {
            let peer = site.peer();
            let targets: Vec<_> = names.iter().map(|name| (name, site.target(size))).collect();
            parent.say("ready");
            parent.expect("go");
            let batch = targets.iter().map(|(name, target)| (name, target.view()));
            peer.fetch(batch, &waiting().relay(true)).unwrap();
            for (name, target) in &targets {
                target.assert_holds(Payload::of(name, 0));
            }
            parent.say("fetched");
            parent.expect("finish");
        })
    });
    let publisher = site.peer();
    for name in &names {
        site.publish(&publisher, name, 0, size);
    }
    readers.iter().for_each(|reader| reader.expect("ready"));
    readers.iter().for_each(|reader| reader.say("go"));
    readers.iter().for_each(|reader| reader.expect("fetched"));
    let load = site.stats(&publisher).sent_bytes as f64 / (keys * size) as f64;
    assert!((1.0..2.5).contains(&load), "the model was sent {load} times");
    readers.into_iter().for_each(Process::finish);
}

#[test]
fn eight_relaying_readers_of_many_keys_load_the_publisher_under_2_5_times() {
    on_paths(&[Path::Tcp], |site| assert_relay_spares_the_publisher(site, 16, MIB));
}

#[test]
fn eight_relaying_readers_of_one_key_load_the_publisher_under_2_5_times() {
    on_paths(&[Path::Tcp], |site| assert_relay_spares_the_publisher(site, 1, 16 * MIB));
}
