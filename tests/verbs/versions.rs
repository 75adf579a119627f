//! Versions of one key.

use crate::harness::*;

#[test]
fn a_fetch_takes_the_version_it_names_or_else_the_newest() {
    on_every_path(|site| {
        let [first, second, reader] = site.peers();
        for (owner, number) in [(&first, 5), (&second, 9), (&first, 0)] {
            site.publish(owner, "weights", number, LARGE);
        }
        assert_eq!(site.read(&reader, "weights", LARGE), 9);
        for number in [0, 5, 9] {
            let options = not_waiting().version(number);
            assert_eq!(site.fetch(&reader, "weights", LARGE, &options), Ok(number));
        }
        let absent = site.fetch(&reader, "weights", LARGE, &not_waiting().version(7));
        assert_fails(absent, ErrorKind::NotFound, &["weights", "7"]);
        assert_eq!(stat(&reader, "weights").versions, [0, 5, 9]);
    });
}

#[test]
fn a_reader_sees_each_new_version_as_soon_as_publish_has_returned() {
    on_every_path(|site| {
        let (owners, reader) = (site.peers::<2>(), site.peer());
        for number in 0..70 {
            site.publish(&owners[number as usize % 2], "step", number, SMALL);
            assert_eq!(site.fetch(&reader, "step", SMALL, &not_waiting()), Ok(number));
        }
        assert_eq!(stat(&reader, "step").versions, Vec::from_iter(6..70));
    });
}

#[test]
fn a_fetch_that_names_a_version_waits_for_that_one() {
    scenario(|site| {
        let ([owner, reader], target) = (site.peers(), site.target(SMALL));
        let op = reader.fetch_async([("step", target.view())], &waiting().version(2)).unwrap();
        site.publish(&owner, "step", 1, SMALL);
        site.publish(&owner, "step", 3, SMALL);
        assert_running(&op);
        site.publish(&owner, "step", 2, SMALL);
        assert_eq!(ended(&op).unwrap().keys[0].version, Some(2));
        target.assert_holds(Payload::of("step", 2));
    });
}

#[test]
fn each_key_of_a_batch_gets_its_own_newest_version() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        for (key, number) in [("a", 1), ("b", 1), ("b", limits::VERSION_MAX)] {
            site.publish(&owner, key, number, SMALL);
        }
        let (a, b) = (site.target(SMALL), site.target(SMALL));
        let receipt = reader.fetch([("a", a.view()), ("b", b.view())], &waiting()).unwrap();
        let versions = receipt.keys.iter().map(|key| key.version.unwrap());
        assert_eq!(Vec::from_iter(versions), [1, limits::VERSION_MAX]);
        a.assert_holds(Payload::of("a", 1));
        b.assert_holds(Payload::of("b", limits::VERSION_MAX));
    });
}

#[test]
fn versions_may_differ_in_shape_and_a_mismatch_never_falls_back_on_an_older_one() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        site.publish(&owner, "grown", 1, SMALL);
        site.read(&reader, "grown", SMALL);
        site.publish(&owner, "grown", 2, 2 * SMALL);
        let outdated = site.fetch(&reader, "grown", SMALL, &waiting());
        assert_fails(outdated, ErrorKind::Mismatch, &["grown"]);
        assert_eq!(site.read(&reader, "grown", 2 * SMALL), 2);
        assert_eq!(site.fetch(&reader, "grown", SMALL, &waiting().version(1)), Ok(1));
    });
}

#[test]
fn a_version_is_the_newest_only_once_its_shards_cover_the_tensor() {
    const HALF: usize = 100 * KIB;
    on_every_path(|site| {
        let [left, right, reader] = site.peers();
        let publish_half = |owner: &Peer, number, origin: usize| {
            let buffer = site.buffer(HALF);
            buffer.write(0, &Payload::of("weights", number).range(origin, HALF));
            let shard = buffer.view().shard(&[origin as u64], &[2 * HALF as u64]).unwrap();
            owner.publish([("weights", shard)], &version(number)).unwrap();
        };
        publish_half(&left, 1, 0);
        publish_half(&right, 2, HALF);
        site.assert_missing(&reader, "weights", 2 * HALF);
        let partial = stat(&reader, "weights");
        assert_eq!((partial.version, partial.complete), (2, false));
        assert!(partial.versions.is_empty() && !exists(&reader, "weights"));

        publish_half(&right, 1, HALF);
        assert_eq!(site.read(&reader, "weights", 2 * HALF), 1);
        let complete = stat(&reader, "weights");
        assert_eq!((complete.version, complete.complete), (1, true));
        assert_eq!(reader.exists(["weights"], Some(2), std::time::Duration::ZERO).unwrap(), [false]);

        // Version 2 covers this box, but it is not complete.
        let half = site.target(HALF);
        let shard = half.view().shard(&[HALF as u64], &[2 * HALF as u64]).unwrap();
        let receipt = reader.fetch([("weights", shard)], &waiting()).unwrap();
        assert_eq!(receipt.keys[0].version, Some(1));
        assert_same(&half.bytes(), &Payload::of("weights", 1).range(HALF, HALF), "the half");

        publish_half(&left, 2, 0);
        assert_eq!(site.read(&reader, "weights", 2 * HALF), 2);
        left.withdraw(["weights"], Some(2), std::time::Duration::ZERO).unwrap();
        assert_eq!(site.read(&reader, "weights", 2 * HALF), 1);
    });
}

#[test]
fn an_older_version_does_not_stand_in_for_one_that_cannot_be_reached() {
    on_paths(&[Path::Mapped], |site| {
        let [older, reader] = site.peers();
        let newer = Peer::connect(&site.options().transports([Transport::Tcp])).unwrap();
        site.publish(&older, "weights", 1, SMALL);
        site.publish(&newer, "weights", 2, SMALL);
        let outcome = site.fetch(&reader, "weights", SMALL, &waiting());
        assert_fails(outcome, ErrorKind::Unsupported, &["shm", "tcp"]);
    });
}
