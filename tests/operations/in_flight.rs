//! `ops` names each op in flight, and whom it waits for.

use tensorwire::{Awaited, OpInfo, PutOptions, ReduceOp, ReserveOptions};

use super::counters::pair;
use crate::cluster::fixture::*;

fn summary(op: &OpInfo) -> (&str, Option<&str>, Awaited) {
    (&op.verb, op.key.as_deref(), op.waits_for)
}

fn peers_of(op: &OpInfo) -> Vec<String> {
    op.peers.iter().map(|peer| peer.to_string()).collect()
}

#[test]
fn ops_that_wait_for_nobody_in_particular_are_listed_oldest_first_until_they_end() {
    scenario(|site| {
        let peer = site.peer();
        site.publish(&peer, "present", 0, SMALL);
        assert_eq!(peer.ops().unwrap(), []);
        let fetch = peer.get_async(["present", "absent", "missing"], &waiting()).unwrap();
        assert!(fetch.wait_keys(&[0], PROMPTLY).unwrap());
        assert_running(&fetch);
        let send = site.send(&peer, "unread", SMALL);
        let nowhere = || "gpu=none".parse().unwrap();
        let reserve =
            peer.reserve_async(&ReserveOptions::default().require(nowhere()).wait(PATIENCE)).unwrap();
        let options = PutOptions::default().require(nowhere()).wait(PATIENCE);
        let put = peer.put_async([("far", site.source("far", 0, SMALL).view())], &options).unwrap();

        let ops = peer.ops().unwrap();
        let expected = [
            ("fetch", Some("absent"), Awaited::Offer),
            ("send", Some("unread"), Awaited::Reader),
            ("reserve", None, Awaited::Placement),
            ("put", Some("far"), Awaited::Placement),
        ];
        assert_eq!(ops.iter().map(summary).collect::<Vec<_>>(), expected);
        assert!(ops.iter().all(|op| op.peers.is_empty() && op.group.is_none()));
        assert!(ops[0].keys_left == 2 && ops[0].age > MOMENT / 2 && ops[0].age < PATIENCE, "{:?}", ops[0]);
        drop((fetch, send, reserve, put));
        assert_eq!(peer.ops().unwrap(), []);
        peer.close();
        assert_fails(peer.ops(), ErrorKind::Closed, &[]);
    });
}

#[test]
fn a_fetch_names_its_frozen_owner_and_a_put_its_frozen_store() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let node = plan("", "").start(site);
        let (peer, (owner, id)) = (node.site.peer(), node.site.spawn_owner(&[("w", LARGE)]));
        owner.stop();
        let fetch = peer.get_async(["w"], &waiting()).unwrap();
        eventually("it has found the owner", || peer.ops().unwrap()[0].waits_for == Awaited::Owner);
        assert_eq!(peers_of(&peer.ops().unwrap()[0]), [id]);
        owner.resume();
        ended(&fetch).unwrap();

        let store = peer.survey(PROMPTLY).unwrap().into_iter().find(|peer| peer.is_store).unwrap();
        node.process.stop();
        let put = peer.put_async([("v", site.source("v", 0, LARGE).view())], &patient()).unwrap();
        let stat = peer.stat_async(["v"], None).unwrap();
        let ops = peer.ops().unwrap();
        let expected = [("put", Some("v"), Awaited::Store), ("stat", Some("v"), Awaited::Node)];
        assert_eq!(ops.iter().map(summary).collect::<Vec<_>>(), expected);
        assert_eq!(ops[0].peers, [store.id]);
        node.process.resume();
        ended(&put).and(ended(&stat)).unwrap();
        owner.finish();
        finish([node]);
    });
}

#[test]
fn a_send_and_a_withdrawal_name_the_reader_that_holds_them_up() {
    on_paths(&[Path::Ring], |site| {
        let owner = site.peer();
        until_caught(|key| {
            let send = site.send(&owner, key, LONG_READ);
            let read = FrozenRead::start(site, key);
            let withdraw = owner.withdraw_async([key], None, PATIENCE).unwrap();
            let ops = owner.ops().unwrap();
            assert_eq!(read.resume().unwrap(), 0);
            ended(&send).and(ended(&withdraw)).unwrap();
            let [sent, withdrawn] = &*ops else { return false };
            assert_eq!(summary(sent), ("send", Some(key), Awaited::Reader));
            assert_eq!(summary(withdrawn), ("withdraw", Some(key), Awaited::Reader));
            assert!(sent.peers.len() == 1 && sent.peers == withdrawn.peers && sent.peers[0] != owner.id());
            true
        });
    });
}

#[test]
fn a_groups_ops_name_the_ranks_that_are_late() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let peers = site.peers();
        let [early, late] = pair(&peers, "tp");
        let view = |len_bytes| site.target(len_bytes).view();
        let posted = [
            early.all_reduce_async(&view(SMALL), ReduceOp::Sum).unwrap(),
            early.barrier_async().unwrap(),
            early.recv_async(&view(SMALL), 1, 7).unwrap(),
            // Its peer lends the memory, which is no op of its own in the list.
            early.send_async(&view(9 * MIB), 1, 8).unwrap(),
        ];
        let joining = peers[0].group_async("half", 0, 2, PATIENCE).unwrap();

        let mut ops = peers[0].ops().unwrap();
        ops.sort_by(|a, b| a.verb.cmp(&b.verb));
        let seen: Vec<_> = ops
            .iter()
            .map(|op| (&*op.verb, op.group.as_deref().unwrap(), op.tag, op.waits_for, &*op.ranks))
            .collect();
        let expected: [(_, _, _, _, &[u32]); 5] = [
            ("all_reduce", "tp", None, Awaited::Rank, &[1]),
            ("barrier", "tp", None, Awaited::Turn, &[]),
            ("join", "half", None, Awaited::Rank, &[]),
            ("recv", "tp", Some(7), Awaited::Rank, &[1]),
            ("send", "tp", Some(8), Awaited::Rank, &[1]),
        ];
        assert_eq!(seen, expected);
        assert_eq!(ops[0].peers, [peers[1].id()]);
        assert_eq!(peers[1].ops().unwrap(), []);

        late.all_reduce(&view(SMALL), ReduceOp::Sum).and_then(|_| late.barrier()).unwrap();
        late.send(&view(SMALL), 0, 7).and_then(|_| late.recv(&view(9 * MIB), 0, 8)).unwrap();
        posted.iter().for_each(|op| drop(ended(op).unwrap()));
        drop(joining);
        assert_eq!(peers[0].ops().unwrap(), []);
    });
}
