//! Connections to the leader break while every process lives on.

use super::cable::Cable;
use super::fixture::*;

#[test]
#[ignore = "takes seconds: run `make test-cluster`"]
fn a_node_that_was_cut_off_returns_with_all_its_values_but_those_that_went_meanwhile() {
    scenario(|site| {
        let leader = plan("", "").start(site);
        let cable = Cable::to(&leader.site.address);
        let joined = Plan { join: Some(cable.address.clone()), ..plan("", "") }.start(site);
        let (peer, writer) = (leader.site.peer(), joined.site.peer());
        // More than one message names.
        let many = names("many", 70_000);
        let byte = View::from_bytes([7], DType::U8, &[1]).unwrap();
        writer.put(many.iter().map(|key| (key, byte.clone())), &patient()).unwrap();
        site.put_each(&writer, &["kept", "replaced"], LARGE, &patient());
        site.try_put(&writer, "expired", 0, SMALL, &patient().ttl(SHORT_TIMEOUT / 3)).unwrap();

        cable.cut();
        assert_nodes(&peer, &[&leader]);
        peer.delete([&many[0], &many[69_999]], None).unwrap();
        site.put(&peer, "replaced", 1, LARGE);
        std::thread::sleep(SHORT_TIMEOUT / 3);
        cable.mend();

        assert_nodes(&peer, &[&leader, &joined]);
        joined.assert_values(&peer, 69_999);
        assert_eq!(leader.info(&peer).keys, 70_000);
        assert_eq!(
            peer.exists([&many[0], &many[65_536], "expired"], None, Duration::ZERO).unwrap(),
            [false, true, false]
        );
        site.assert_stored(&peer, "kept", 0, LARGE);
        site.assert_stored(&peer, "replaced", 1, LARGE);
        finish([joined, leader]);
    });
}

#[test]
fn a_peer_that_was_cut_off_gets_back_the_reservations_that_nobody_has_taken() {
    scenario(|site| {
        let leader = plan("", "left=1,right=1").start(site);
        let cable = Cable::to(&leader.site.address);
        let (holder, rival) = (site.at(&cable.address).peer(), leader.site.peer());
        let [kept, lost] =
            ["left=1", "right=1"].map(|license| holder.reserve(&asking("", "", license)).unwrap());
        cable.cut();
        let _taken = rival.reserve(&asking("", "", "right=1")).unwrap();
        cable.mend();
        eventually("the holder is back", || holder.nodes().is_ok() && !lost.is_held());
        assert!(kept.is_held());
        assert_eq!(leader.info(&rival).free.get("left"), 0.0);
        finish([leader]);
    });
}
