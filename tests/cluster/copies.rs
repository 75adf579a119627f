//! `put` with `copies`.

use super::fixture::*;

fn copies(count: u32) -> PutOptions {
    patient().copies(count)
}

fn values(peer: &Peer) -> u64 {
    peer.nodes().unwrap().iter().map(|node| node.values).sum()
}

#[test]
fn a_value_in_two_copies_outlives_either_node() {
    near_and_far(|site| {
        for victim in 0..2 {
            let storeless = Plan { store_bytes: 0, ..plan("", "") };
            let [leader, left, right] = cluster(site, [storeless, plan("", ""), plan("", "")]);
            let (writer, reader) = (left.site.peer(), leader.site.peer());
            for (key, size) in [("small", SMALL), ("large", LARGE)] {
                let receipt = site.try_put(&writer, key, 0, size, &copies(2)).unwrap();
                assert_eq!(
                    (receipt.bytes, &receipt.transports[..]),
                    (size as u64, &[site.path.transport()][..])
                );
                assert_eq!(stat(&reader, key).sources, 2);
            }
            writer.commit([("slot", create(&writer, "slot", 0, LARGE).view())], &copies(2)).unwrap();
            assert_eq!(writer.stats().unwrap().ops, 0);

            let mut stores = vec![left, right];
            stores.remove(victim).process.kill();
            for (key, size) in [("small", SMALL), ("large", LARGE), ("slot", LARGE)] {
                site.assert_stored(&reader, key, 0, size);
            }
            finish(stores.into_iter().chain([leader]));
        }
    });
}

#[test]
fn replacing_and_deleting_reach_every_copy_and_each_node_reads_its_own() {
    scenario(|site| {
        let members = cluster(site, [plan("", ""), plan("", ""), plan("", "")]);
        let peers = members.each_ref().map(|member| member.site.peer());
        for (round, count) in (0..).zip([3, 2, 1, 3]) {
            site.try_put(&peers[round as usize % 3], "k", round, LARGE, &copies(count)).unwrap();
            peers.iter().for_each(|peer| site.assert_stored(peer, "k", round, LARGE));
            eventually("only its copies are left", || values(&peers[0]) == u64::from(count));
        }
        for peer in &peers {
            let before = site.stats(peer).received_bytes;
            assert_tensor_holds(&pin(peer, "k"), "k", 3, LARGE);
            assert_eq!(site.stats(peer).received_bytes, before, "it came from another node");
        }
        site.try_put(&peers[0], "k", 4, SMALL, &copies(2).if_exists(IfExists::Keep)).unwrap();
        let refused = site.try_put(&peers[0], "k", 4, SMALL, &copies(2).if_exists(IfExists::Error));
        assert_fails(refused, ErrorKind::AlreadyExists, &[]);
        site.assert_stored(&peers[1], "k", 3, LARGE);
        peers[2].delete(["k"], None).unwrap();
        eventually("no copy is left", || values(&peers[0]) == 0);
        finish(members);
    });
}

#[test]
fn of_writers_that_race_one_wins_with_all_its_copies() {
    scenario(|site| {
        let members = cluster(site, [plan("", ""), plan("", ""), plan("", "")]);
        let peers = members.each_ref().map(|member| member.site.peer());
        for _ in 0..20 {
            let puts = [0, 1, 2].map(|at| site.start_put(&peers[at], "k", at as u64, SMALL, &copies(2)));
            puts.iter().for_each(|put| drop(ended(put).unwrap()));
            assert_eq!(stat(&peers[0], "k").sources, 2);
            let seen = peers.each_ref().map(|peer| pin(peer, "k").view().to_vec());
            assert!(seen.iter().all(|bytes| *bytes == seen[0]));
            assert!((0..3).any(|round| Payload::of("k", round).bytes(SMALL) == seen[0]));
        }
        finish(members);
    });
}

#[test]
fn a_key_that_cannot_have_all_its_copies_fails_and_leaves_the_old_value() {
    scenario(|site| {
        let [leader, mut small] = cluster(site, [plan("", ""), Plan { store_bytes: MIB, ..plan("", "") }]);
        let peer = leader.site.peer();
        site.try_put(&peer, "k", 0, SMALL, &copies(2)).unwrap();
        let put = |options: PutOptions| peer.put([("k", site.source("k", 1, SMALL).view())], &options);
        assert_fails(put(copies(0)), ErrorKind::InvalidArgument, &["copies"]);
        assert_fails(put(copies(limits::COPIES_MAX + 1)), ErrorKind::LimitExceeded, &["16"]);
        assert_fails(put(at_once().copies(3)), ErrorKind::Timeout, &["3 copies need 3 nodes", "is 2"]);

        let batch =
            [("k", LARGE), ("fits", SMALL)].map(|(key, size)| (key, site.source(key, 1, size).view()));
        let op = peer.put_async(batch, &copies(2)).unwrap();
        assert_fails(ended(&op), ErrorKind::OutOfMemory, &["\"k\""]);
        site.assert_stored(&peer, "fits", 1, SMALL);
        leader.assert_values(&peer, 2);

        small.process.stop();
        let [cancelled, orphaned] = [2, 3].map(|round| site.start_put(&peer, "k", round, SMALL, &copies(2)));
        assert_running(&cancelled);
        cancelled.cancel();
        assert_fails(ended(&cancelled), ErrorKind::Cancelled, &[]);
        small.process.kill();
        assert_fails(ended(&orphaned), ErrorKind::Unavailable, &["store"]);
        site.assert_stored(&peer, "k", 0, SMALL);
        leader.assert_values(&peer, 2);
        finish([leader]);
    });
}
