//! Rules that other folders show for keys, here for the store, groups and reservations.

use super::*;

#[test]
fn a_stopped_node_ends_joins_reservations_and_pins_and_is_named() {
    near_and_far(|site| {
        let node = plan("", "license=1").start(site);
        let peer = node.site.impatient_peer();
        let held = peer.reserve(&asking("", "", "license=1")).unwrap();
        node.process.stop();
        let (_group, joined) = peer.group_async("stalled", 0, 2, FOREVER).unwrap();
        let (_request, granted) = peer.reserve_async(&asking("", "", "license=1").wait(FOREVER)).unwrap();
        for op in [joined, granted, peer.pin_async(["absent"], &waiting()).unwrap()] {
            assert_fails(ended(&op), ErrorKind::Unavailable, &[&node.site.address]);
        }
        promptly(|| held.release());
        node.process.resume();
        finish([node]);
    });
}

#[test]
fn a_rank_that_dies_between_the_roster_and_its_call_is_an_error_at_once() {
    near_and_far(|site| {
        let mut doomed = site.spawn(|site, parent| {
            // One of the two is refused, which shows that the other has the rank.
            let peer = site.peer();
            let twins = [(); 2].map(|()| peer.group_async("brief", 2, 3, PATIENCE).unwrap());
            eventually("the rank is taken", || twins.iter().any(|twin| twin.1.is_done()));
            parent.say("joined");
            parent.expect("finish");
        });
        doomed.expect("joined");
        doomed.stop();
        let peers = site.peers::<2>();
        let joins = [0, 1].map(|rank| peers[rank].group_async("brief", rank as u32, 3, PATIENCE).unwrap());
        // The two have their roster once they have met, and only then share memory or a socket.
        let descriptors = procfs::descriptors().len();
        happens_within(SHORT_TIMEOUT, || procfs::descriptors().len() >= descriptors + 4);
        assert_running(&joins[0].1);
        doomed.kill();
        for (_, joined) in &joins {
            assert_fails(ended(joined), ErrorKind::PeerLost, &["cannot meet rank 2"]);
        }
    });
}

#[test]
fn a_publisher_that_returns_on_its_port_is_another_peer() {
    on_paths(&[Path::Tcp], |site| {
        let free = std::net::TcpListener::bind(private_address()).unwrap().local_addr().unwrap();
        let reader = site.peer();
        let mut ids = Vec::new();
        for life in 0..3 {
            let mut owner = site.spawn_with((free.to_string(), life), |site, parent, (listen, life)| {
                let (peer, source) = (
                    Peer::connect(&site.options().listen(listen)).unwrap(),
                    site.source("life", life, LARGE),
                );
                peer.publish([("weights", source.view())], &version(0)).unwrap();
                parent.say(peer.id().get());
                parent.expect("finish");
            });
            let (id, target) = (owner.hear::<u64>(), site.target(LARGE));
            assert!(!ids.contains(&id));
            ids.push(id);
            reader.fetch([("weights", target.view())], &waiting()).unwrap();
            target.assert_holds(Payload::of("life", life));
            owner.kill();
            eventually("the key goes", || !exists(&reader, "weights"));
        }
    });
}

#[test]
#[ignore = "takes seconds: run `make test-faults`"]
fn waiting_for_room_a_reservation_a_group_or_a_message_uses_under_two_percent_of_a_core() {
    use rustix::time::{ClockId, clock_gettime};

    near_and_far(|site| {
        const PERIOD: Duration = Duration::from_secs(3);
        let (_node, site) = site.store(MIB);
        let [peer, other] = site.peers();
        site.put(&peer, "filler", 0, MIB);
        let pair = [(&peer, 0), (&other, 1)]
            .map(|(peer, rank)| peer.group_async("pair", rank, 2, PATIENCE).unwrap());
        pair.iter().for_each(|rank| drop(ended(&rank.1).unwrap()));
        let (_lonely, joined) = peer.group_async("lonely", 0, 2, PATIENCE).unwrap();
        let (_request, granted) = peer.reserve_async(&asking("absent", "", "")).unwrap();
        let recv = pair[0].0.recv_async(&site.target(SMALL).view(), 1, 0).unwrap();
        let ops = [site.start_put(&peer, "more", 0, MIB, &patient()), joined, granted, recv];
        ops.iter().for_each(assert_running);

        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let before = cpu_time();
        assert!(!ops.iter().any(|op| op.wait(PERIOD / 4)));
        let used = cpu_time() - before;
        assert!(used < PERIOD / 50, "{used:?} of CPU time in {PERIOD:?}");
    });
}

#[test]
#[ignore = "takes seconds: run `make test-faults`"]
fn two_hundred_peers_with_a_group_and_a_reservation_each_leave_nothing() {
    near_and_far(|site| {
        let child = site.spawn(|site, _| {
            let cycle = || {
                let peer = site.peer();
                let held = (
                    peer.group("alone", 0, 1, PATIENCE).unwrap(),
                    peer.reserve(&asking("", "", "cpu=1")).unwrap(),
                );
                promptly(|| peer.close());
                drop(held);
            };
            cycle();
            let descriptors = procfs::descriptors().len();
            (0..200).for_each(|_| cycle());
            assert_eq!(procfs::descriptors().len(), descriptors);
            eventually("one thread is left", || procfs::threads().len() == 1);
        });
        child.join();
        let (peer, is_idle) = (site.peer(), |node: NodeInfo| node.peers == 1 && node.free == node.resources);
        eventually("the node has forgotten them", || is_idle(usage(&peer)));
    });
}

#[test]
#[ignore = "takes seconds: run `make test-faults`"]
fn five_hundred_sends_of_4_mib_have_landed_when_they_succeed() {
    const ROUNDS: u64 = 500;
    const LEN_BYTES: usize = 4 * MIB;
    /// A window of one payload, so that no round has the bytes of another.
    fn contents(all: &[u8], round: u64) -> &[u8] {
        &all[round as usize..][..LEN_BYTES]
    }
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let sender = site.spawn(|site, parent| {
            let (peer, buffer, all) =
                (site.peer(), site.buffer(LEN_BYTES), Payload::of("step", 0).bytes(5 * MIB));
            for round in 0..ROUNDS {
                buffer.write(0, contents(&all, round));
                ended(&peer.send([("step", buffer.view())], PATIENCE, &version(round)).unwrap()).unwrap();
                parent.say("sent");
                buffer.mark();
            }
        });
        let (peer, target, all) =
            (site.peer(), site.target(LEN_BYTES), Payload::of("step", 0).bytes(5 * MIB));
        for round in 0..ROUNDS {
            let op = peer.fetch_async([("step", target.view())], &waiting()).unwrap();
            sender.expect("sent");
            assert_same(&target.bytes(), contents(&all, round), round);
            ended(&op).unwrap();
        }
        sender.join();
    });
}
