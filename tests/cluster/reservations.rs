//! Every way in which a reservation, or a request for one, ends.

use super::fixture::*;

fn the_license() -> ReserveOptions {
    asking("", "", "license=1")
}

/// A process that holds the license, and on `report` says when it no longer does.
fn spawn_holder(site: &Site) -> Process {
    let holder = site.spawn(|site, parent| {
        let peer = site.peer();
        let reservation = peer.reserve(&the_license()).unwrap();
        parent.say("held");
        parent.expect("report");
        eventually("it hears of its loss", || !reservation.is_held());
    });
    holder.expect("held");
    holder
}

#[test]
fn a_reservation_ends_when_its_peer_is_killed_or_closed() {
    scenario(|site| {
        let node = plan("", "license=1").start(site);
        let (mut holder, [heir, last]) = (spawn_holder(&node.site), node.site.peers());
        let (inherited, op) = heir.reserve_async(&the_license()).unwrap();
        assert_running(&op);
        holder.kill();
        ended(&op).unwrap();

        let (_own, unanswered) = heir.reserve_async(&the_license()).unwrap();
        let (_last, op) = last.reserve_async(&the_license()).unwrap();
        assert_running(&op);
        heir.close();
        assert_fails(ended(&unanswered), ErrorKind::Closed, &[]);
        ended(&op).unwrap();
        assert!(!inherited.is_held());
        inherited.release();
        assert_eq!(node.info(&last).free.get("license"), 0.0);
        finish([node]);
    });
}

#[test]
#[ignore = "takes seconds: run `make test-cluster`"]
fn a_frozen_holder_loses_its_reservation_with_its_lease_and_is_told() {
    scenario(|site| {
        let node = Plan { lease: SHORT_TIMEOUT, ..plan("", "license=1") }.start(site);
        let (holder, heir) = (spawn_holder(&node.site), node.site.peer());
        holder.stop();
        let (_inherited, op) = heir.reserve_async(&the_license()).unwrap();
        ended(&op).unwrap();
        holder.resume();
        holder.say("report");
        holder.join();
        finish([node]);
    });
}

#[test]
fn requests_are_served_oldest_first_but_for_those_that_were_given_up() {
    scenario(|site| {
        let node = plan("", "license=1").start(site);
        let peer = node.site.peer();
        let held = peer.reserve(&the_license()).unwrap();
        let [cancelled, dropped, released, older, younger] =
            std::array::from_fn(|_| peer.reserve_async(&the_license()).unwrap());
        cancelled.1.cancel();
        drop(dropped.0);
        released.0.release();
        for op in [&cancelled.1, &dropped.1, &released.1] {
            assert_fails(ended(op), ErrorKind::Cancelled, &[]);
        }
        drop(held);
        ended(&older.1).unwrap();
        drop(older.1);
        assert_running(&younger.1);
        older.0.release();
        ended(&younger.1).unwrap();
        younger.0.release();
        younger.0.release();
        assert_eq!(node.info(&peer).free.get("license"), 1.0);
        finish([node]);
    });
}

#[test]
#[ignore = "takes seconds: run `make test-cluster`"]
fn a_node_that_is_away_gets_no_requests_and_returns_with_its_reservations() {
    scenario(|site| {
        let [leader, joined] =
            cluster(site, [Plan { lease: SHORT_TIMEOUT, ..plan("", "") }, plan("", "license=2")]);
        let peer = leader.site.peer();
        let _first = peer.reserve(&the_license()).unwrap();
        joined.process.stop();
        assert_nodes(&peer, &[&leader]);
        let (_second, op) = peer.reserve_async(&the_license()).unwrap();
        assert_running(&op);
        joined.process.resume();
        ended(&op).unwrap();
        assert_fails(try_reserve(&peer, &the_license()), ErrorKind::Timeout, &["license=0 free"]);
        finish([joined, leader]);
    });
}
