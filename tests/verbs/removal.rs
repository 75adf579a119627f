//! `withdraw`, which ends one's own offers, and `delete`, which ends everybody's.

use crate::harness::*;

#[test]
fn withdraw_ends_one_version_or_all_and_releases_their_memory() {
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        let buffers = [1, 2, 3].map(|number| site.publish(&owner, "weights", number, LARGE));
        let in_use = || buffers.each_ref().map(Buffer::is_in_use);
        assert_eq!(site.read(&reader, "weights", LARGE), 3);

        promptly(|| owner.withdraw(["weights"], Some(3), PATIENCE).unwrap());
        assert_eq!(in_use(), [true, true, false]);
        assert_eq!(site.fetch(&reader, "weights", LARGE, &not_waiting()), Ok(2));

        promptly(|| owner.withdraw(["weights", "weights"], None, FOREVER).unwrap());
        assert_eq!(in_use(), [false; 3]);
        site.assert_missing(&reader, "weights", LARGE);
    });
}

#[test]
fn withdraw_touches_neither_missing_keys_nor_another_peers() {
    scenario(|site| {
        let [owner, other] = site.peers();
        site.publish(&owner, "weights", 1, SMALL);
        other.withdraw(["weights", "absent"], None, PATIENCE).unwrap();
        owner.withdraw(["weights"], Some(0), PATIENCE).unwrap();
        assert_eq!(site.fetch(&other, "weights", SMALL, &not_waiting()), Ok(1));
    });
}

#[test]
fn a_withdraw_straight_after_an_unfinished_publish_wins() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        for _ in 0..50 {
            let buffer = site.source("weights", 0, SMALL);
            let publish = owner.publish_async([("weights", buffer.view())], &version(0)).unwrap();
            owner.withdraw(["weights"], None, Duration::ZERO).unwrap();
            buffer.mark();
            if let Err(error) = ended(&publish) {
                assert_eq!(error.kind(), ErrorKind::Withdrawn, "{error}");
            }
            site.assert_missing(&reader, "weights", SMALL);
        }
        assert!(!exists(&owner, "weights"));
    });
}

#[test]
fn grace_lets_a_reader_in_flight_finish_and_admits_no_new_one() {
    on_every_path(|site| {
        let [owner, latecomer] = site.peers();
        until_caught(|key| {
            let buffer = site.publish(&owner, key, 0, LONG_READ);
            let read = FrozenRead::start(site, key);
            let withdrawal = owner.withdraw_async([key], None, PATIENCE).unwrap();
            let caught = !withdrawal.wait(MOMENT);
            assert_fails(latecomer.get([key], &not_waiting()), ErrorKind::NotFound, &[key]);
            assert_eq!(read.resume().unwrap(), 0);
            ended(&withdrawal).unwrap();
            assert!(!buffer.is_in_use());
            caught
        });
    });
}

#[test]
fn cancelling_a_withdraw_cuts_its_grace_short() {
    on_paths(&[Path::Mapped, Path::Tcp], |site| {
        let owner = site.peer();
        until_caught(|key| {
            let buffer = site.publish(&owner, key, 0, LONG_READ);
            let read = FrozenRead::start(site, key);
            let withdrawal = owner.withdraw_async([key], None, FOREVER).unwrap();
            withdrawal.cancel();
            assert!(withdrawal.wait(PROMPTLY));
            assert!(!buffer.is_in_use());
            buffer.mark();
            read.resume().is_err()
        });
    });
}

#[test]
fn a_second_withdraw_does_not_return_while_the_first_still_lets_a_reader_in() {
    on_paths(&[Path::Mapped, Path::Tcp], |site| {
        let owner = site.peer();
        until_caught(|key| {
            let buffer = site.publish(&owner, key, 0, LONG_READ);
            let read = FrozenRead::start(site, key);
            let gentle = owner.withdraw_async([key], None, PATIENCE).unwrap();
            promptly(|| owner.withdraw([key], None, Duration::ZERO).unwrap());
            buffer.mark();
            let outcome = read.resume();
            ended(&gentle).unwrap();
            outcome.is_err()
        });
    });
}

#[test]
fn a_send_that_is_withdrawn_or_deleted_fails_as_withdrawn() {
    scenario(|site| {
        let [sender, other] = site.peers();
        let ops = ["withdrawn", "deleted"].map(|key| (key, site.send(&sender, key, LARGE)));
        eventually("the sends are listed", || other.list("").unwrap().len() == 2);
        sender.withdraw(["withdrawn"], None, PATIENCE).unwrap();
        other.delete(["deleted"], None).unwrap();
        for (key, op) in &ops {
            assert_fails(ended(op), ErrorKind::Withdrawn, &[key]);
            site.assert_missing(&other, key, LARGE);
        }
    });
}

#[test]
fn delete_removes_one_version_or_all_from_every_source() {
    on_every_path(|site| {
        let [first, second, reader, admin] = site.peers();
        let old = site.publish(&first, "weights", 1, LARGE);
        let replicas = [&first, &second].map(|owner| {
            let buffer = site.source("weights", 2, LARGE);
            owner.publish([("weights", buffer.view())], &version(2).replica(true)).unwrap();
            buffer
        });
        site.publish(&first, "weights/other", 0, SMALL);
        assert_eq!(site.read(&reader, "weights", LARGE), 2);

        admin.delete(["weights", "absent"], Some(2)).unwrap();
        let deleted = site.fetch(&reader, "weights", LARGE, &not_waiting().version(2));
        assert_fails(deleted, ErrorKind::NotFound, &["weights"]);
        assert_eq!(site.read(&reader, "weights", LARGE), 1);
        eventually("the replicas are released", || !replicas.iter().any(Buffer::is_in_use));
        assert!(old.is_in_use());

        admin.delete(["weights"], None).unwrap();
        site.assert_missing(&reader, "weights", LARGE);
        site.read(&reader, "weights/other", SMALL);
        site.publish(&second, "weights", 1, SMALL);
        assert_eq!(site.read(&reader, "weights", SMALL), 1);
    });
}

#[test]
fn delete_returns_only_once_the_owner_has_confirmed_or_died() {
    scenario(|site| {
        let admin = site.peer();
        let [(slow, _), (mut doomed, _)] = ["slow", "doomed"].map(|key| site.spawn_owner(&[(key, SMALL)]));
        slow.stop();
        doomed.stop();
        let ops = ["slow", "doomed"].map(|key| admin.delete_async([key], None).unwrap());
        ops.iter().for_each(assert_running);
        slow.resume();
        ended(&ops[0]).unwrap();
        doomed.kill();
        ended(&ops[1]).unwrap();
        assert_eq!(admin.list("").unwrap(), []);
        slow.finish();
    });
}

#[test]
fn a_peer_deletes_its_own_keys() {
    scenario(|site| {
        let peer = site.peer();
        site.publish(&peer, "mine", 0, SMALL);
        promptly(|| peer.delete(["mine", "mine"], None).unwrap());
        site.assert_missing(&peer, "mine", SMALL);
        assert_eq!(peer.stats().unwrap().offers, 0);
    });
}

#[test]
fn a_frozen_reader_holds_up_an_endless_grace_only_for_the_stall_timeout() {
    on_paths(&[Path::Mapped, Path::Tcp], |site| {
        let owner = site.impatient_peer();
        until_caught(|key| {
            let buffer = site.publish(&owner, key, 0, LONG_READ);
            let read = FrozenRead::start(site, key);
            promptly(|| owner.withdraw([key], None, FOREVER).unwrap());
            buffer.mark();
            read.resume().is_err()
        });
    });
}
