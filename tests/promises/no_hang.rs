//! No hang: a dead process is an error at once, a frozen one after the stall timeout, and only for
//! the ops that need it.

use super::recovery::spawn_node;
use crate::harness::*;

#[test]
fn an_owner_killed_in_mid_read_is_an_error_that_names_it() {
    on_every_path(|site| {
        until_caught(|key| {
            let (mut owner, id) = site.spawn_owner(&[(key, LONG_READ)]);
            let read = FrozenRead::start(site, key);
            owner.kill();
            match read.resume() {
                Err(failure) => failure.assert_is(ErrorKind::PeerLost, &id),
                // Mapped pages outlive their owner, so such a read may also finish, correctly.
                Ok(_) => return site.path == Path::Mapped,
            }
            true
        });
    });
}

#[test]
fn an_owner_killed_before_it_answers_fails_only_its_own_keys() {
    on_every_path(|site| {
        let (mut doomed, id) = site.spawn_sender(&[("first", LARGE)], &[("doomed", LARGE)]);
        let (healthy, _) = site.spawn_owner(&[("healthy", LARGE)]);
        let reader = site.peer();
        site.read(&reader, "first", LARGE);
        doomed.stop();
        let (lost, kept) = (site.target(LARGE), site.target(LARGE));
        let batch = [("doomed", lost.view()), ("healthy", kept.view())];
        let op = reader.fetch_async(batch, &waiting()).unwrap();
        assert!(op.wait_keys(&[1], PROMPTLY).unwrap());
        doomed.kill();

        assert_fails(ended(&op), ErrorKind::PeerLost, &["doomed", &id]);
        assert_eq!(op.key(1).unwrap().error, None);
        kept.assert_holds(Payload::of("healthy", 0));
        eventually("the dead owner's key goes", || !exists(&reader, "doomed"));
        site.assert_missing(&reader, "doomed", LARGE);
        healthy.finish();
    });
}

#[test]
fn a_stopped_owner_is_an_error_after_the_stall_timeout_and_delays_nobody_else() {
    on_every_path(|site| {
        let (frozen, id) = site.spawn_sender(&[("frozen", LARGE)], &[("frozen send", LARGE)]);
        let (healthy, _) = site.spawn_owner(&[("healthy", LARGE)]);
        let (linked, unlinked) = (site.impatient_peer(), site.impatient_peer());
        let patient = site.peer();
        site.read(&linked, "frozen", LARGE);
        frozen.stop();

        let start = Instant::now();
        let targets = [(); 3].map(|()| site.target(LARGE));
        let ops = [(&linked, "frozen send", 0), (&unlinked, "frozen", 1), (&patient, "frozen", 2)].map(
            |(reader, key, index)| {
                let batch = [(key, targets[index].view())];
                reader.fetch_async(batch, &waiting()).unwrap()
            },
        );
        promptly(|| site.read(&patient, "healthy", LARGE));
        for op in &ops[..2] {
            assert_fails(ended(op), ErrorKind::PeerLost, &["frozen", &id]);
            assert!(start.elapsed() >= SHORT_TIMEOUT / 2, "it gave up early");
            assert!(start.elapsed() < SHORT_TIMEOUT * 4, "it gave up late");
        }
        assert_running(&ops[2]);

        frozen.resume();
        ended(&ops[2]).unwrap();
        targets[2].assert_holds(Payload::of("frozen", 0));
        for reader in [&linked, &unlinked] {
            site.read(reader, "frozen", LARGE);
        }
        targets[..2].iter().for_each(Buffer::assert_untouched);
        frozen.finish();
        healthy.finish();
    });
}

#[test]
fn many_stopped_owners_do_not_hold_up_a_healthy_one_in_the_same_batch() {
    on_paths_or_rdma(&[Path::Readv, Path::Tcp], |site| {
        let keys = ["0", "1", "2", "3", "4", "5", "healthy"];
        let owners = keys.map(|key| site.spawn_owner(&[(key, LARGE)]).0);
        owners[..6].iter().for_each(Process::stop);
        let (reader, targets) = (site.peer(), keys.map(|_| site.target(LARGE)));
        let batch = keys.into_iter().zip(targets.iter().map(Buffer::view));
        let op = reader.fetch_async(batch, &waiting()).unwrap();
        assert!(op.wait_keys(&[6], PROMPTLY).unwrap());
        targets[6].assert_holds(Payload::of("healthy", 0));

        owners.iter().for_each(Process::resume);
        ended(&op).unwrap();
        for (key, target) in keys.iter().zip(&targets) {
            target.assert_holds(Payload::of(key, 0));
        }
        owners.into_iter().for_each(Process::finish);
    });
}

#[test]
fn a_stopped_reader_does_not_hold_up_the_owners_other_readers() {
    on_every_path(|site| {
        let owner = site.peer();
        site.publish(&owner, "long", 0, LONG_READ);
        site.publish(&owner, "other", 0, 4 * MIB);
        let read = FrozenRead::start(site, "long");
        promptly(|| site.read(&site.peer(), "other", 4 * MIB));
        assert_eq!(read.resume().unwrap(), 0);
    });
}

#[test]
fn a_reader_killed_in_mid_read_harms_neither_the_owner_nor_its_offer() {
    on_every_path(|site| {
        let owner = site.peer();
        let buffer = site.publish(&owner, "weights", 0, LONG_READ);
        FrozenRead::start(site, "weights").kill();
        assert!(exists(&owner, "weights"));
        site.publish(&owner, "next", 0, LARGE);
        site.read(&site.peer(), "next", LARGE);
        promptly(|| owner.withdraw(["weights"], None, PATIENCE).unwrap());
        assert!(!buffer.is_in_use());
    });
}

#[test]
fn a_send_whose_reader_is_killed_in_mid_read_does_not_hang() {
    on_every_path(|site| {
        let (sender, second) = (site.peer(), site.peer());
        until_caught(|key| {
            let op = site.send(&sender, key, LONG_READ);
            FrozenRead::start(site, key).kill();
            // The dead reader may have consumed the send; if it has not, another reader can.
            let options = FetchOptions::default().wait(SHORT_TIMEOUT);
            let taken_over = site.fetch(&second, key, LONG_READ, &options).is_ok();
            match ended(&op) {
                Ok(_) => taken_over,
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
                    assert!(!taken_over, "the send failed although it was read");
                    true
                }
            }
        });
    });
}

#[test]
fn a_stopped_node_fails_calls_after_the_stall_timeout_and_is_named() {
    scenario(|site| {
        let (node, site) = spawn_node(site, "127.0.0.1:0", PATIENCE);
        let peer = site.impatient_peer();
        node.stop();
        let (source, target) = (site.source("new", 0, SMALL), site.target(SMALL));
        let ops = [
            peer.publish_async([("new", source.view())], &version(0)),
            peer.fetch_async([("absent", target.view())], &not_waiting()),
            peer.exists_async(["absent"], None, std::time::Duration::ZERO),
            peer.delete_async(["absent"], None),
            peer.list_async(""),
            peer.nodes_async(),
        ];
        let options = site.options().stall_timeout(SHORT_TIMEOUT);
        let newcomer = promptly(|| Peer::connect(&options));
        assert_fails(newcomer, ErrorKind::Unavailable, &[&site.address]);
        for op in ops {
            assert_fails(ended(&op.unwrap()), ErrorKind::Unavailable, &[&site.address]);
        }
        assert!(!source.is_in_use(), "a failed publish still holds its view");

        node.resume();
        eventually("the node answers", || peer.nodes().is_ok());
        eventually("the failed publish is undone", || !exists(&peer, "new"));
        site.publish(&peer, "new", 0, SMALL);
        site.read(&site.peer(), "new", SMALL);
        node.finish();
    });
}

#[test]
fn withdraw_and_close_do_not_wait_for_a_stopped_node() {
    scenario(|site| {
        let (node, site) = spawn_node(site, "127.0.0.1:0", PATIENCE);
        let [owner, reader] = site.peers();
        let buffer = site.publish(&owner, "weights", 0, LARGE);
        site.read(&reader, "weights", LARGE);
        node.stop();
        promptly(|| owner.withdraw(["weights"], None, std::time::Duration::ZERO).unwrap());
        assert!(!buffer.is_in_use());
        promptly(|| owner.close());
        node.resume();
        eventually("the key goes", || !exists(&reader, "weights"));
        node.finish();
    });
}

#[test]
fn a_killed_node_fails_calls_and_waiters_and_is_named() {
    scenario(|site| {
        let (mut node, site) = spawn_node(site, &private_address(), PATIENCE);
        let (peer, target) = (site.impatient_peer(), site.target(SMALL));
        let waiter = peer.fetch_async([("absent", target.view())], &waiting()).unwrap();
        assert_running(&waiter);
        node.kill();
        let listing = promptly(|| peer.list(""));
        assert_fails(listing, ErrorKind::Unavailable, &[&site.address]);
        assert_fails(ended(&waiter), ErrorKind::Unavailable, &[&site.address]);
        promptly(|| peer.close());
    });
}

#[test]
fn a_transfer_under_way_does_not_notice_that_the_node_is_killed() {
    on_every_path(|site| {
        let (mut node, site) = spawn_node(site, &private_address(), PATIENCE);
        let owner = site.peer();
        let op = site.send(&owner, "weights", LONG_READ);
        let read = FrozenRead::start(&site, "weights");
        node.kill();
        assert_eq!(read.resume().unwrap(), 0);
        ended(&op).unwrap();
    });
}
