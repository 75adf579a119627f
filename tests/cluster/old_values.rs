//! What was deleted or replaced stays so across changes of the leader, and what was not survives them.

use super::cable::Cable;
use super::fixture::*;

const KEYS: [&str; 3] = ["deleted", "replaced", "untouched"];

fn brief_leader(site: &Site) -> Member {
    Plan { lease: SHORT_TIMEOUT, ..plan("", "") }.start(site)
}

fn restart(leader: &mut Member) {
    leader.process.kill();
    leader.revive();
}

/// The new value lies in the leader's own store and ends with it, so it is not there to outrank the old.
fn change(leader: &Member, prefix: &str) {
    let peer = leader.site.peer();
    promptly(|| peer.delete([format!("{prefix}deleted")], None)).unwrap();
    leader.site.put(&peer, &format!("{prefix}replaced"), 1, SMALL);
}

#[test]
fn owners_that_miss_several_leaders_return_with_only_their_untouched_keys_if_a_member_lives() {
    scenario(|site| {
        let mut leader = brief_leader(site);
        let store = plan("", "").join(&leader);
        site.put_each(&store.site.peer(), &KEYS, SMALL, &patient());
        site.put_each(&store.site.peer(), &KEYS.map(|key| format!("later {key}")), SMALL, &patient());
        let offers = ["offer deleted", "offer replaced", "offer untouched"].map(|key| (key, SMALL));
        let (publisher, _) = leader.site.spawn_owner(&offers);
        let bystander = leader.site.peer();
        bystander.nodes().unwrap();
        store.process.stop();
        publisher.stop();

        change(&leader, "");
        restart(&mut leader);
        change(&leader, "later ");
        change(&leader, "offer ");
        restart(&mut leader);
        assert_keys(&bystander, &[]);
        store.process.resume();
        publisher.resume();

        assert_keys(&bystander, &["later untouched", "offer untouched", "untouched"]);
        store.assert_values(&bystander, 2);
        site.assert_stored(&bystander, "untouched", 0, SMALL);
        site.read(&bystander, "offer untouched", SMALL);
        publisher.finish();
        finish([store, leader]);
    });
}

/// Nobody lives to carry the deletions.
fn returns_empty_after(site: &Site, lease: Duration, cut: fn(&Cable)) {
    let mut leader = Plan { lease, ..plan("", "") }.start(site);
    let cable = Cable::to(&leader.site.address);
    let store = Plan { join: Some(cable.address.clone()), ..plan("", "") }.start(site);
    site.put_each(&store.site.peer(), &KEYS, SMALL, &patient());
    cut(&cable);
    change(&leader, "");
    restart(&mut leader);
    cable.cut();
    cable.mend();

    let peer = leader.site.peer();
    assert_nodes(&peer, &[&leader, &store]);
    store.assert_values(&peer, 0);
    assert_keys(&peer, &[]);
    finish([store, leader]);
}

#[test]
fn a_store_whose_connection_broke_returns_empty_if_nobody_knows_what_it_has_missed() {
    scenario(|site| returns_empty_after(site, PATIENCE, Cable::cut));
}

#[test]
fn a_store_to_which_a_proxy_made_the_leader_look_stopped_is_no_witness() {
    scenario(|site| returns_empty_after(site, SHORT_TIMEOUT, Cable::swallow));
}

#[test]
fn a_store_that_has_slept_through_a_whole_leader_is_no_witness() {
    scenario(|site| {
        let [mut leader, store] = cluster(site, [plan("", ""), plan("", "")]);
        site.put_each(&store.site.peer(), &KEYS, SMALL, &patient());
        store.process.stop();
        restart(&mut leader);
        change(&leader, "");
        restart(&mut leader);
        store.process.resume();

        let peer = leader.site.peer();
        assert_nodes(&peer, &[&leader, &store]);
        store.assert_values(&peer, 0);
        assert_keys(&peer, &[]);
        finish([store, leader]);
    });
}

#[test]
fn a_replacement_ends_only_once_the_old_value_cannot_return() {
    scenario(|site| {
        let mut leader = brief_leader(site);
        let cable = Cable::to(&leader.site.address);
        let store = Plan { join: Some(cable.address.clone()), ..plan("", "") }.start(site);
        site.put_each(&store.site.peer(), &KEYS[1..], SMALL, &patient());
        let writer = leader.site.peer();
        cable.swallow();
        site.put(&writer, "replaced", 1, SMALL);
        restart(&mut leader);
        cable.cut();
        cable.mend();

        assert_keys(&writer, &["untouched"]);
        store.assert_values(&writer, 1);
        finish([store, leader]);
    });
}

#[test]
#[ignore = "takes seconds: run `make test-cluster`"]
fn a_lone_store_keeps_its_values_however_long_its_leader_is_down_or_hangs() {
    scenario(|site| {
        let mut leader = Plan { lease: SHORT_TIMEOUT * 4 / 3, ..plan("", "") }.start(site);
        let (cable, direct) = (Cable::to(&leader.site.address), plan("", "").join(&leader));
        site.put(&direct.site.peer(), "kept", 0, SMALL);
        leader.process.stop();
        std::thread::sleep(SHORT_TIMEOUT * 3 / 2);
        leader.process.kill();
        std::thread::sleep(SHORT_TIMEOUT * 3 / 2);
        leader.revive();
        // This one ends before it has admitted anyone.
        restart(&mut leader);
        site.assert_stored(&leader.site.peer(), "kept", 0, SMALL);
        finish([direct]);

        // A proxy takes each connection, and closes it if there is no leader behind it.
        let proxied = Plan { join: Some(cable.address.clone()), ..plan("", "") }.start(site);
        site.put(&proxied.site.peer(), "behind a proxy", 0, SMALL);
        leader.process.kill();
        std::thread::sleep(SHORT_TIMEOUT * 3 / 2);
        leader.revive();
        site.assert_stored(&leader.site.peer(), "behind a proxy", 0, SMALL);
        finish([proxied, leader]);
    });
}

#[test]
fn a_frozen_node_among_its_addresses_keeps_no_store_from_a_restarted_leader() {
    scenario(|site| {
        let [mut leader, frozen] = cluster(site, [plan("", ""), plan("", "")]);
        let joins = [format!("{},{}", leader.site.address, frozen.site.address), frozen.site.address.clone()];
        let stores = joins.map(|join| Plan { join: Some(join), ..plan("", "") }.start(site));
        stores.iter().for_each(|store| site.put(&store.site.peer(), &store.id, 0, SMALL));
        frozen.process.stop();
        leader.process.kill();
        // Each store is refused once, and then waits for the frozen node.
        std::thread::sleep(SHORT_TIMEOUT / 4);
        leader.revive();

        let peer = leader.site.peer();
        assert_nodes(&peer, &[&leader, &stores[0], &stores[1]]);
        frozen.process.resume();
        stores.iter().for_each(|store| site.assert_stored(&peer, &store.id, 0, SMALL));
        finish(stores.into_iter().chain([frozen, leader]));
    });
}

#[test]
fn a_leader_that_finds_no_trace_of_the_last_misses_no_key() {
    scenario(|site| {
        let mut leader = plan("", "").start(site);
        let cable = Cable::to(&leader.site.address);
        let owner = site.at(&cable.address).peer();
        site.publish(&owner, "offered", 0, SMALL);
        // The end that closes first is the one that lingers.
        leader.process.stop();
        cable.cut();
        restart(&mut leader);
        let reader = leader.site.peer();
        let op = reader.get_async(["offered"], &not_waiting()).unwrap();
        assert_running(&op);
        cable.mend();
        assert_tensor_holds(ended(&op).unwrap().keys[0].tensor.as_ref().unwrap(), "offered", 0, SMALL);
        finish([leader]);
    });
}
