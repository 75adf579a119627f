//! Leases and restarts: healthy processes never need restarting, and stale entries give no bytes.

use crate::harness::*;

/// A node in a process of its own, which waits for `finish`.
pub fn spawn_node(site: &Site, listen: &str, lease: Duration) -> (Process, Site) {
    let node = site.spawn_with((listen.to_owned(), lease), |_, parent, (listen, lease)| {
        let node = Node::start(&NodeOptions::default().listen(listen).lease(lease)).unwrap();
        parent.say(node.address());
        parent.expect("finish");
    });
    let site = site.at(&node.hear::<String>());
    (node, site)
}

fn short_lease_node(site: &Site) -> (Node, Site) {
    let node = Node::start(&NodeOptions::default().lease(SHORT_TIMEOUT)).unwrap();
    let site = site.at(node.address());
    (node, site)
}

#[test]
fn keys_go_when_a_lease_lapses_and_return_with_their_owner_unless_deleted() {
    on_paths_or_rdma(&[Path::Mapped, Path::Tcp], |site| {
        let (_node, site) = short_lease_node(site);
        let offers = [("kept", LARGE), ("deleted", SMALL), ("deleted later", LARGE)];
        let (owner, _) = site.spawn_owner(&offers);
        let [reader, admin] = site.peers();
        for (key, size) in offers {
            site.read(&reader, key, size);
        }
        owner.stop();
        promptly(|| admin.delete(["deleted"], None).unwrap());
        eventually("the lease lapses", || !exists(&admin, "kept"));
        admin.delete(["deleted later"], None).unwrap();

        owner.resume();
        for (key, size) in &offers[1..] {
            site.assert_missing(&reader, key, *size);
        }
        site.read(&reader, "kept", LARGE);
        let listing = admin.list("").unwrap();
        assert!(listing.iter().map(|stat| &*stat.key).eq(["kept"]), "{listing:?}");
        owner.finish();
    });
}

#[test]
fn a_key_published_anew_while_its_owner_was_away_keeps_the_new_bytes() {
    scenario(|site| {
        let (_node, site) = short_lease_node(site);
        let (owner, _) = site.spawn_owner(&[("contested", LARGE), ("witness", SMALL)]);
        let [successor, reader] = site.peers();
        site.read(&reader, "contested", LARGE);
        owner.stop();
        eventually("the lease lapses", || !exists(&successor, "contested"));
        let source = site.source("successor", 0, LARGE);
        successor.publish([("contested", source.view())], &version(0)).unwrap();

        owner.resume();
        site.read(&reader, "witness", SMALL);
        let target = site.target(LARGE);
        reader.fetch([("contested", target.view())], &waiting()).unwrap();
        target.assert_holds(Payload::of("successor", 0));
        assert_eq!(stat(&reader, "contested").sources, 1);
        owner.finish();
    });
}

#[test]
fn an_idle_owner_and_a_waiting_reader_outlast_their_lease_and_stall_timeout() {
    scenario(|site| {
        let (_node, site) = short_lease_node(site);
        let (owner, reader) = (site.impatient_peer(), site.impatient_peer());
        site.publish(&owner, "early", 0, LARGE);
        site.read(&reader, "early", LARGE);
        let target = site.target(LARGE);
        let waiter = reader.fetch_async([("late", target.view())], &waiting()).unwrap();
        assert!(!waiter.wait(SHORT_TIMEOUT * 3));

        site.read(&reader, "early", LARGE);
        site.publish(&owner, "late", 0, LARGE);
        ended(&waiter).unwrap();
        target.assert_holds(Payload::of("late", 0));
    });
}

#[test]
fn peers_announce_themselves_and_their_keys_to_a_node_restarted_on_the_same_port() {
    on_paths_or_rdma(&[Path::Mapped, Path::Tcp], |site| {
        let (mut node, site) = spawn_node(site, &private_address(), SHORT_TIMEOUT);
        let [owner, veteran] = site.peers();
        let source = site.source("published", 7, LARGE);
        let options = version(7).meta(*b"note");
        owner.publish([("published", source.view())], &options).unwrap();
        site.publish(&owner, "withdrawn", 0, SMALL);
        let sent = site.send(&owner, "sent", LARGE);
        eventually("the send is listed", || exists(&veteran, "sent"));

        node.kill();
        owner.withdraw(["withdrawn"], None, Duration::ZERO).unwrap();
        let (node, site) = spawn_node(&site, &site.address, SHORT_TIMEOUT);

        let newcomer = site.peer();
        assert_eq!(site.read(&newcomer, "published", LARGE), 7);
        assert_eq!(stat(&newcomer, "published").meta, b"note");
        site.read(&newcomer, "sent", LARGE);
        ended(&sent).unwrap();
        site.assert_missing(&newcomer, "withdrawn", SMALL);
        site.publish(&newcomer, "late", 0, SMALL);
        eventually("a peer with no offers is back too", || veteran.nodes().is_ok());
        site.read(&veteran, "late", SMALL);
        node.finish();
    });
}

#[test]
fn a_reader_that_knew_a_killed_publisher_gets_the_bytes_of_its_successor() {
    on_every_path(|site| {
        let reader = site.peer();
        for life in 0..4 {
            let mut owner = site.spawn_with(life, |site, parent, life| {
                let (peer, source) = (site.peer(), site.source("life", life, LARGE));
                peer.publish([("weights", source.view())], &version(0)).unwrap();
                parent.say("published");
                parent.expect("finish");
            });
            owner.expect("published");
            let target = site.target(LARGE);
            reader.fetch([("weights", target.view())], &waiting()).unwrap();
            target.assert_holds(Payload::of("life", life));
            owner.kill();
            eventually("the key goes", || !exists(&reader, "weights"));
        }
    });
}

#[test]
fn a_fetch_moves_on_to_a_replica_when_its_source_dies() {
    on_every_path(|site| {
        let spawn_replica = || {
            let owner = site.spawn(|site, parent| {
                let (peer, source) = (site.peer(), site.source("weights", 0, LARGE));
                let options = version(0).replica(true);
                peer.publish([("weights", source.view())], &options).unwrap();
                parent.say("published");
                parent.expect("finish");
            });
            owner.expect("published");
            owner
        };
        let mut first = spawn_replica();
        first.stop();
        let (reader, target) = (site.peer(), site.target(LARGE));
        let op = reader.fetch_async([("weights", target.view())], &waiting()).unwrap();
        assert_running(&op);
        let second = spawn_replica();
        first.kill();
        ended(&op).unwrap();
        target.assert_holds(Payload::of("weights", 0));
        second.finish();
    });
}

#[test]
fn a_reader_paused_for_longer_than_every_timeout_blames_nobody_and_finishes() {
    on_every_path(|site| {
        let (_node, site) = short_lease_node(site);
        let owner = site.impatient_peer();
        site.publish(&owner, "weights", 0, LONG_READ);
        let reader = site.spawn(|site, parent| {
            let peer = site.impatient_peer();
            let (op, target) = begin_long_read(&peer, "weights", &waiting());
            parent.say("reading");
            ended(&op).unwrap();
            target.assert_holds(Payload::of("weights", 0));
            parent.expect("finish");
        });
        reader.expect("reading");
        reader.stop();
        std::thread::sleep(SHORT_TIMEOUT * 3);
        reader.resume();
        reader.finish();
    });
}

#[test]
fn an_owner_cut_off_from_its_node_stops_granting_when_its_lease_ends() {
    on_paths_or_rdma(&[Path::Mapped, Path::Tcp], |site| {
        let (node, site) = spawn_node(site, "127.0.0.1:0", SHORT_TIMEOUT);
        let (owner, reader) = (site.peer(), site.impatient_peer());
        site.publish(&owner, "weights", 0, LARGE);
        let read = || site.fetch(&reader, "weights", LARGE, &not_waiting().version(0));
        read().unwrap();
        node.stop();
        std::thread::sleep(SHORT_TIMEOUT);
        // By now the node may have told someone that a delete of the key succeeded.
        assert!(promptly(read).is_err(), "a grant was given without a lease");
        node.resume();
        eventually("the key works again", || read().is_ok());
        node.finish();
    });
}

#[test]
fn a_relay_does_not_join_what_is_published_anew_after_a_restart() {
    on_paths(&[Path::Mapped], |site| {
        let (mut node, site) = spawn_node(site, &private_address(), SHORT_TIMEOUT);
        let [trainer, relay] = site.peers();
        site.publish(&trainer, "weights", 0, SMALL);
        site.fetch(&relay, "weights", SMALL, &waiting().relay(true)).unwrap();
        assert_eq!(relay.stats().unwrap().offers, 1);
        node.kill();
        trainer.close();

        let (node, site) = spawn_node(&site, &site.address, SHORT_TIMEOUT);
        let trainer = site.peer();
        trainer.publish([("weights", site.source("other", 0, SMALL).view())], &version(0)).unwrap();
        eventually("the relay is back", || relay.nodes().is_ok());
        assert_eq!((stat(&trainer, "weights").sources, relay.stats().unwrap().offers), (1, 0));
        node.finish();
    });
}
