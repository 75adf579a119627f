//! The leader restarts or freezes, and nothing else needs to.

use super::fixture::*;

#[test]
fn joined_nodes_return_to_a_restarted_leader_and_announce_their_values_again() {
    near_and_far(|site| {
        let small = Plan { store_bytes: 2 * MIB, spill_bytes: 8 * MIB, ..plan("disk=yes", "") };
        let [mut leader, left, right] = cluster(site, [plan("", ""), small, plan("", "")]);
        let (writer, other) = (left.site.peer(), right.site.peer());
        let (spilled, many) = (names("spilled", 3), names("many", 2500));
        site.put_each(&writer, &spilled, LARGE, &patient());
        let batch = many.iter().map(|key| (key, site.source(key, 0, 64).view()));
        other.put(batch, &patient()).unwrap();
        site.try_put(&writer, "versioned", 7, SMALL, &patient().version(7).meta(*b"note")).unwrap();
        let whole = site.source("sharded", 0, 4 * KIB);
        for (peer, start) in [(&writer, 0), (&other, 2 * KIB as u64)] {
            let bytes = whole.view().raw(start, Some(2 * KIB as u64), None).unwrap().to_vec();
            let half = View::from_bytes(bytes, DType::U8, &[2 * KIB as u64]).unwrap();
            peer.put([("sharded", half.shard(&[start], &[4 * KIB as u64]).unwrap())], &patient()).unwrap();
        }
        site.put(&leader.site.peer(), "on the leader", 0, SMALL);
        let before = writer.list("").unwrap();

        for _ in 0..2 {
            leader.process.kill();
            leader.revive();
            let reader = leader.site.peer();
            assert_nodes(&reader, &[&leader, &left, &right]);
            let expected: Vec<_> =
                before.iter().filter(|stat| &*stat.key != "on the leader").cloned().collect();
            eventually("every value is listed as before", || reader.list("").unwrap() == expected);
            spilled.iter().for_each(|key| site.assert_stored(&reader, key, 0, LARGE));
            site.assert_stored(&reader, &many[2499], 0, 64);
            site.assert_stored(&reader, "versioned", 7, SMALL);
            site.assert_stored(&reader, "sharded", 0, 4 * KIB);
            assert_eq!(left.info(&reader).labels.get("disk"), Some("yes"));
            left.assert_values(&reader, 5);
        }
        eventually("the writer is back", || writer.nodes().is_ok());
        site.put(&writer, "later", 0, SMALL);
        left.assert_values(&writer, 6);
        finish([left, right, leader]);
    });
}

#[test]
fn without_a_leader_a_put_fails_and_leaves_the_old_value() {
    scenario(|site| {
        let [mut leader, joined] = cluster(site, [plan("", ""), plan("", "")]);
        let writer = joined.site.peer();
        site.put(&writer, "k", 0, SMALL);
        leader.process.kill();
        eventually("the writer has noticed", || writer.nodes().is_err());
        assert_fails(
            site.try_put(&writer, "k", 1, SMALL, &patient()),
            ErrorKind::Unavailable,
            &[&leader.site.address],
        );
        assert_fails(
            Peer::connect(&joined.site.options()),
            ErrorKind::Unavailable,
            &["its leader", &leader.site.address],
        );

        leader.revive();
        let reader = leader.site.peer();
        assert_keys(&reader, &["k"]);
        site.assert_stored(&reader, "k", 0, SMALL);
        finish([joined, leader]);
    });
}

#[test]
fn a_put_in_flight_when_the_leader_dies_fails_and_one_whole_value_remains() {
    scenario(|site| {
        let [mut leader, joined] = cluster(site, [plan("", ""), plan("", "")]);
        let writer = joined.site.peer();
        site.put(&writer, "k", 0, SMALL);
        leader.process.stop();
        let op = site.start_put(&writer, "k", 1, SMALL, &patient());
        assert_running(&op);
        leader.process.kill();
        assert_fails(ended(&op), ErrorKind::Unavailable, &["cannot list it"]);

        leader.revive();
        let reader = leader.site.peer();
        assert_nodes(&reader, &[&leader, &joined]);
        assert_keys(&reader, &["k"]);
        joined.assert_values(&reader, 1);
        site.assert_stored(&reader, "k", 0, SMALL);
        finish([joined, leader]);
    });
}

#[test]
fn a_peer_whose_node_has_died_still_finds_the_restarted_leader() {
    scenario(|site| {
        // The new leader waits a lease for the node that has died.
        let brief = Plan { lease: SHORT_TIMEOUT, ..plan("", "") };
        let [mut leader, mut joined] = cluster(site, [brief, plan("", "")]);
        let owner = joined.site.peer();
        site.publish(&owner, "offered", 0, LARGE);
        joined.process.kill();
        leader.process.kill();
        leader.revive();
        site.read(&leader.site.peer(), "offered", LARGE);

        joined.revive();
        eventually("it has its node again", || joined.info(&owner).peers == 1);
        site.put(&owner, "stored", 0, SMALL);
        joined.assert_values(&owner, 1);
        finish([joined, leader]);
    });
}

#[test]
fn a_restarted_leader_holds_back_changes_and_absences_until_its_owners_are_back() {
    scenario(|site| {
        let [mut leader, joined] = cluster(site, [plan("", "license=1"), plan("", "")]);
        let (late, _) = leader.site.spawn_owner(&[("late", SMALL), ("doomed", SMALL)]);
        let (early, target) = (leader.site.peer(), site.target(SMALL));
        site.publish(&early, "early", 0, SMALL);
        let waiter = early.fetch_async([("after", target.view())], &waiting()).unwrap();
        late.stop();
        leader.process.kill();
        leader.revive();

        let [reader, writer] = leader.site.peers();
        site.fetch(&reader, "early", SMALL, &not_waiting()).unwrap();
        let held = [
            reader.get_async(["late"], &not_waiting()).unwrap(),
            reader.get_async(["absent"], &not_waiting()).unwrap(),
            writer.publish_async([("late", site.source("rival", 0, SMALL).view())], &version(0)).unwrap(),
            writer.delete_async(["doomed"], None).unwrap(),
        ];
        held.iter().for_each(assert_running);
        late.resume();
        assert_tensor_holds(ended(&held[0]).unwrap().keys[0].tensor.as_ref().unwrap(), "late", 0, SMALL);
        assert_fails(ended(&held[1]), ErrorKind::NotFound, &["absent"]);
        assert_fails(ended(&held[2]), ErrorKind::AlreadyExists, &[]);
        ended(&held[3]).unwrap();
        assert_keys(&reader, &["early", "late"]);

        site.publish(&writer, "after", 0, SMALL);
        ended(&waiter).unwrap();
        target.assert_holds(Payload::of("after", 0));
        late.finish();
        finish([joined, leader]);
    });
}

#[test]
fn reservations_outlive_a_restart_of_the_leader_and_requests_do_not() {
    scenario(|site| {
        let [mut leader, joined] = cluster(site, [plan("", ""), plan("", "fpga=2")]);
        let (holder, one) = (joined.site.peer(), asking("", "", "fpga=1"));
        let (kept, released) = (holder.reserve(&one).unwrap(), holder.reserve(&one).unwrap());
        let (_request, op) = holder.reserve_async(&one).unwrap();
        leader.process.kill();
        assert_fails(ended(&op), ErrorKind::Unavailable, &[]);
        promptly(|| released.release());

        leader.revive();
        assert_nodes(&holder, &[&leader, &joined]);
        assert_eq!(
            (kept.is_held(), released.is_held(), joined.info(&holder).free.get("fpga")),
            (true, false, 1.0)
        );
        kept.release();
        assert_eq!(joined.info(&holder).free.get("fpga"), 2.0);
        finish([joined, leader]);
    });
}
