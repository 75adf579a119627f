//! `require` and `prefer` choose the node that stores a put.

use super::fixture::*;

fn placed(require: &str, prefer: &str) -> PutOptions {
    patient().require(require.parse().unwrap()).prefer(prefer.parse().unwrap())
}

#[test]
fn a_put_lands_on_the_node_that_it_asks_for_and_on_its_own_among_equals() {
    on_every_path(|site| {
        let members = cluster(site, [plan("tier=hot", ""), plan("tier=warm", ""), plan("tier=cold", "")]);
        let (writer, reader) = (members[1].site.peer(), members[2].site.peer());
        let cases =
            [("tier=hot", "", 0), ("tier!=hot", "tier=cold", 2), ("tier", "", 1), ("", "tier=absent", 1)];
        for (size, (require, prefer, expected)) in
            [SMALL, LARGE].into_iter().flat_map(|size| cases.map(|case| (size, case)))
        {
            let receipt = site.try_put(&writer, "k", expected, size, &placed(require, prefer)).unwrap();
            assert_eq!((receipt.bytes, &receipt.transports[..]), (size as u64, &[site.path.transport()][..]));
            (0..)
                .zip(&members)
                .for_each(|(index, member)| member.assert_values(&reader, (index == expected).into()));
            site.assert_stored(&reader, "k", expected, size);
        }

        let slot = create(&writer, "slot", 0, LARGE);
        writer.commit([("slot", slot.view())], &placed("tier=cold", "")).unwrap();
        members[2].assert_values(&reader, 1);
        site.assert_stored(&reader, "slot", 0, LARGE);
        site.try_put(&writer, "slot", 1, LARGE, &placed("tier=hot", "").if_exists(IfExists::Keep)).unwrap();
        site.assert_stored(&reader, "slot", 0, LARGE);
        finish(members);
    });
}

#[test]
fn a_store_with_room_beats_a_full_one_that_is_preferred() {
    scenario(|site| {
        let sized = |store_bytes, labels| Plan { store_bytes, ..plan(labels, "") };
        let members = cluster(site, [sized(0, "bare=yes"), sized(2 * MIB, "fast=yes"), sized(4 * MIB, "")]);
        let peer = members[0].site.peer();
        site.try_put(&peer, "first", 0, LARGE, &placed("", "fast").evictable(true)).unwrap();
        members[1].assert_values(&peer, 1);
        site.try_put(&peer, "second", 0, LARGE, &placed("", "fast")).unwrap();
        members[2].assert_values(&peer, 1);
        site.try_put(&peer, "third", 0, LARGE, &placed("fast", "")).unwrap();
        assert_keys(&peer, &["second", "third"]);

        assert_fails(
            site.try_put(&peer, "huge", 0, 3 * MIB, &placed("fast", "")),
            ErrorKind::OutOfMemory,
            &["huge"],
        );
        let outcome = site.try_put(&peer, "k", 0, SMALL, &placed("bare", "").wait(MOMENT));
        assert_fails(outcome, ErrorKind::Timeout, &["no node that matches `bare` has a store"]);
        finish(members);
    });
}

#[test]
#[ignore = "takes seconds: run `make test-cluster`"]
fn a_put_waits_for_its_node_to_join_and_fails_if_that_freezes_or_dies() {
    near_and_far(|site| {
        let leader = plan("", "").start(site);
        let (peer, options) = (leader.site.impatient_peer(), placed("tier=cold", ""));
        let [cancelled, op] = ["cancelled", "k"].map(|key| site.start_put(&peer, key, 0, LARGE, &options));
        assert_running(&op);
        cancelled.cancel();
        assert_fails(ended(&cancelled), ErrorKind::Cancelled, &[]);
        let mut cold = plan("tier=cold", "").join(&leader);
        ended(&op).unwrap();
        assert_keys(&peer, &["k"]);
        site.assert_stored(&peer, "k", 0, LARGE);

        cold.process.stop();
        assert_fails(site.try_put(&peer, "frozen", 0, LARGE, &options), ErrorKind::Unavailable, &["silent"]);
        let patient_peer = leader.site.peer();
        let op = site.start_put(&patient_peer, "dead", 0, LARGE, &options);
        patient_peer.nodes().unwrap();
        site.put(&patient_peer, "at home", 0, LARGE);
        cold.process.kill();
        assert_fails(ended(&op), ErrorKind::Unavailable, &["store"]);
        site.assert_stored(&peer, "at home", 0, LARGE);
        finish([leader]);
    });
}
