//! Faults of the surroundings, and those that cut across keys, the store, groups and reservations.
//!
//! `docs/faults.md` says which test shows what, here and in the other folders.

mod cables;
mod crowds;
mod everywhere;
mod namespaces;
mod restrictions;

use tensorwire::ReduceOp;

use crate::cluster::fixture::*;

/// One half of a round of every kind of work. The other half runs in another process, with the other `rank`.
fn work(site: &Site, peer: &Peer, rank: u32) {
    let (ours, theirs) = (format!("rank {rank}"), format!("rank {}", 1 - rank));
    let key = |kind: &str, name: &str| format!("{kind} of {name}");
    let group = peer.group("work", rank, 2, PATIENCE).unwrap();
    let _reservation = peer.reserve(&asking("", "", "cpu=0.25")).unwrap();
    for (kind, len_bytes) in [("small", SMALL), ("large", LARGE)] {
        let (published, sent, stored) = (key(kind, "published"), key(kind, "sent"), key(kind, "stored"));
        site.publish(peer, &key(&published, &ours), 0, len_bytes);
        site.put(peer, &key(&stored, &ours), 0, len_bytes);
        let send = site.send(peer, &key(&sent, &ours), len_bytes);
        for name in [published, sent, stored] {
            site.read(peer, &key(&name, &theirs), len_bytes);
        }
        ended(&send).unwrap();

        let largest = site.source("part", rank.into(), len_bytes);
        group.all_reduce(&largest.view(), ReduceOp::Max).unwrap();
        let [a, b] = [0, 1].map(|rank| Payload::of("part", rank).bytes(len_bytes));
        assert_same(
            &largest.bytes(),
            &Vec::from_iter(a.iter().zip(b).map(|(&a, b)| a.max(b))),
            "the maximum",
        );
    }
    group.barrier().unwrap();
}
