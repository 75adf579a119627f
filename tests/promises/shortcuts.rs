//! Reads that need no message, since both ends are on one machine. They must never be out of date.

use rustix::process::{Signal, getpid, kill_process};
use tensorwire::PutOptions;

use super::recovery::spawn_node;
use crate::harness::*;

const SHM: &[Path] = &[Path::Mapped, Path::Readv];
const SHM_AND_TCP: &[Path] = &[Path::Mapped, Path::Readv, Path::Tcp];

#[test]
fn a_small_key_is_read_while_its_owner_and_the_node_are_stopped() {
    on_paths(SHM, |site| {
        let (node, site) = spawn_node(site, &private_address(), PATIENCE);
        let (owner, _) = site.spawn_owner(&[("first", SMALL), ("published", SMALL)]);
        let [writer, reader] = site.peers();
        for key in ["first stored", "stored"] {
            writer.put([(key, site.source(key, 0, SMALL).view())], &PutOptions::default()).unwrap();
        }
        // The first read of an owner opens the link to it.
        ["first", "first stored"].iter().for_each(|key| _ = site.read(&reader, key, SMALL));
        [&node, &owner].iter().for_each(|process| process.stop());
        ["published", "stored"].iter().for_each(|key| _ = promptly(|| site.read(&reader, key, SMALL)));
        let (target, other) = (site.target(SMALL), site.target(SMALL + 1));
        assert_eq!(reader.try_fetch("published", &target.view(), None), Ok(Some(0)));
        target.assert_holds(Payload::of("published", 0));
        for (key, view, version) in
            [("absent", &target, None), ("stored", &other, None), ("stored", &target, Some(1))]
        {
            assert_eq!(reader.try_fetch(key, &view.view(), version), Ok(None));
        }
        [&node, &owner].iter().for_each(|process| process.resume());
        owner.finish();
        node.finish();
    });
}

#[test]
fn any_size_view_or_batch_is_read_while_its_owner_and_the_node_are_stopped() {
    const SIZES: [(&str, usize); 4] = [("a", SMALL), ("b", 100 * KIB), ("c", 700 * KIB), ("d", LARGE)];
    on_paths(SHM, |site| {
        let (node, site) = spawn_node(site, &private_address(), PATIENCE);
        let ((owner, _), reader) = (site.spawn_owner(&SIZES), site.peer());
        // The first read opens the link, and maps the memory.
        SIZES.iter().for_each(|&(key, size)| _ = site.read(&reader, key, size));
        [&node, &owner].iter().for_each(|process| process.stop());
        SIZES.iter().for_each(|&(key, size)| _ = promptly(|| site.read(&reader, key, size)));
        for blocks in [true, false] {
            let targets = SIZES.map(|(_, size)| site.target(size));
            let batch = SIZES.iter().zip(&targets).map(|((key, _), target)| (key, target.view()));
            match blocks {
                true => promptly(|| reader.fetch(batch, &not_waiting())).unwrap(),
                false => ended(&reader.fetch_async(batch, &not_waiting()).unwrap()).unwrap(),
            };
            SIZES
                .iter()
                .zip(&targets)
                .for_each(|((key, _), target)| target.assert_holds(Payload::of(key, 0)));
        }
        let part = site.target(100 * KIB);
        let view = part.view().shard(&[300 * KIB as u64], &[700 * KIB as u64]).unwrap();
        promptly(|| reader.fetch([("c", view)], &not_waiting())).unwrap();
        assert_same(&part.bytes(), &Payload::of("c", 0).range(300 * KIB, 100 * KIB), "a shard");
        [&node, &owner].iter().for_each(|process| process.resume());
        owner.finish();
        node.finish();
    });
}

#[test]
fn what_an_owner_shows_is_not_read_after_its_lease_whatever_the_reader_has_been_told() {
    on_paths(SHM, |site| {
        let (node, site) = spawn_node(site, &private_address(), SHORT_TIMEOUT * 2);
        let (owner, _) = site.spawn_owner(&[("k", SMALL)]);
        let admin = site.peer();
        let reader = site.spawn(|site, parent| {
            let (peer, target) = (site.impatient_peer(), site.target(SMALL));
            site.read(&peer, "k", SMALL);
            parent.say("linked");
            parent.expect("fetch");
            // A relay never uses the index, so the node's answer can wait in the reader's socket.
            let op = peer.fetch_async([("k", target.view())], &not_waiting().relay(true)).unwrap();
            parent.say("asked");
            assert!(ended(&op).is_err(), "a deleted key was read");
            target.assert_untouched();
        });
        reader.expect("linked");
        node.stop();
        reader.say("fetch");
        reader.expect("asked");
        [&reader, &owner].iter().for_each(|process| process.stop());
        node.resume();
        std::thread::sleep(MOMENT);
        admin.delete(["k"], None).unwrap();
        reader.resume();
        reader.join();
        owner.resume();
        owner.finish();
        node.finish();
    });
}

#[test]
fn every_change_shows_in_the_very_next_read() {
    on_paths(SHM_AND_TCP, |site| {
        let [first, second, reader] = site.peers();
        let reads = |version| (0..2).for_each(|_| assert_eq!(site.read(&reader, "k", SMALL), version));
        let old = site.publish(&first, "k", 1, SMALL);
        reads(1);
        let new = site.publish(&second, "k", 2, SMALL);
        reads(2);
        assert_eq!(site.fetch(&reader, "k", SMALL, &waiting().version(1)), Ok(1));
        second.withdraw(["k"], None, Duration::ZERO).unwrap();
        new.mark();
        reads(1);
        first.close();
        old.mark();
        site.assert_missing(&reader, "k", SMALL);

        for edition in 0..3 {
            second.put([("v", site.source("v", edition, SMALL).view())], &PutOptions::default()).unwrap();
            let target = site.target(SMALL);
            reader.fetch([("v", target.view())], &not_waiting()).unwrap();
            target.assert_holds(Payload::of("v", edition));
        }
        let deletion = reader.delete_async(["v"], None).unwrap();
        site.assert_missing(&reader, "v", SMALL);
        ended(&deletion).unwrap();
    });
}

/// An owner offers one buffer over and over, and spoils it after each withdrawal.
fn race_with_reuse(site: &Site, len: usize, grace: Duration) {
    const SPOILED: u8 = 0xDD;
    let [owner, reader] = site.peers();
    let payloads = [0, 1].map(|parity| Payload::of("k", parity).bytes(len));
    std::thread::scope(|scope| {
        let reusing = scope.spawn(|| {
            let (buffer, spoiled) = (site.buffer(len), vec![SPOILED; len]);
            for number in 0..300 {
                buffer.write(0, &payloads[number % 2]);
                owner.publish([("k", buffer.view())], &version(number as u64)).unwrap();
                owner.withdraw(["k"], None, grace).unwrap();
                buffer.write(0, &spoiled);
            }
        });
        let (target, old) = (site.buffer(len), vec![1; len]);
        while !reusing.is_finished() {
            target.write(0, &old);
            match reader.fetch([("k", target.view())], &FetchOptions::default().wait(MOMENT)) {
                Ok(receipt) => assert_same(
                    &target.bytes(),
                    &payloads[receipt.keys[0].version.unwrap() as usize % 2],
                    "k",
                ),
                Err(error) if error.kind() == ErrorKind::Withdrawn && grace.is_zero() => {
                    let is_sound =
                        |(at, byte): (usize, u8)| [0, 1, payloads[0][at], payloads[1][at]].contains(&byte);
                    assert!(target.bytes().into_iter().enumerate().all(is_sound));
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
                    assert_same(&target.bytes(), &old, "the untouched view");
                }
            }
        }
    });
}

#[test]
fn a_read_that_races_with_reuse_of_the_memory_gives_one_version_or_an_error() {
    on_paths(SHM_AND_TCP, |site| {
        [60 * KIB, 600 * KIB].into_iter().for_each(|len| race_with_reuse(site, len, Duration::ZERO))
    });
}

#[test]
fn a_read_that_has_begun_to_write_ends_well_within_the_grace() {
    on_paths(SHM_AND_TCP, |site| {
        [60 * KIB, 600 * KIB].into_iter().for_each(|len| race_with_reuse(site, len, PATIENCE))
    });
}

/// Freezes a blocking fetch in its copy, has its owner's table grow past a quarter of 4,096 slots, and withdraws the key with this grace.
fn withdraw_after_growth(site: &Site, grace: Duration) {
    const LEN: usize = 24 * MIB;
    until_caught(|key| {
        let (owner, filler) = (site.peer(), site.buffer(8));
        site.publish(&owner, key, 0, LEN);
        let reader = site.spawn_with(key.to_owned(), |site, parent, key| {
            let (peer, target) = (site.peer(), Buffer::ordinary(LEN));
            site.read(&peer, &key, LEN);
            let fetched = std::thread::scope(|scope| {
                let fetching = scope.spawn(|| peer.fetch([(&key, target.view())], &not_waiting()));
                while !target.has_begun_to_fill() && !fetching.is_finished() {}
                kill_process(getpid(), Signal::STOP).unwrap();
                fetching.join().unwrap()
            });
            match &fetched {
                Ok(_) => target.assert_holds(Payload::of(&key, 0)),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Withdrawn, "{error}");
                    assert!(target.bytes().iter().all(|&byte| byte == 0), "it was not cleared");
                }
            }
            parent.say(fetched.is_ok());
        });
        reader.wait_until_stopped();
        let more = (0..1100).map(|number| (format!("{key}/{number}"), filler.view()));
        owner.publish(more, &version(0)).unwrap();
        let withdrawal = owner.withdraw_async([key], None, grace).unwrap();
        let is_held = !withdrawal.wait(MOMENT);
        reader.resume();
        let has_passed: bool = reader.hear();
        reader.join();
        ended(&withdrawal).unwrap();
        assert!(has_passed || grace.is_zero(), "a read in flight has lost its grace");
        if grace.is_zero() { !has_passed } else { is_held }
    });
}

#[test]
fn a_blocking_fetch_whose_entry_has_moved_keeps_its_grace_and_without_one_is_cleared() {
    on_paths(SHM, |site| {
        [PATIENCE, Duration::ZERO].into_iter().for_each(|grace| withdraw_after_growth(site, grace))
    });
}
