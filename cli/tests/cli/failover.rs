//! `serve --etcd`: three nodes on a real etcd lose their leader, or etcd, under load.

use std::{
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use tensorwire::{ErrorKind, FOREVER, FetchOptions, OfferOptions, Peer, PeerOptions, ReserveOptions};

use crate::{
    etcd::{Etcd, private_host},
    load::{self, Load, Outcome},
    processes::{BINARY, DEADLINE, Running, TOKEN, isolated, run, wait_until},
};

const LEASE: Duration = tensorwire::DEFAULT_LEASE;

fn serve(host: &str, options: &str) -> std::process::Command {
    let mut command = isolated(BINARY);
    command.args(["serve", "--store", "64MiB", "--listen", &format!("{host}:0")]).args(options.split(' '));
    command
}

/// The first leads at first.
struct Nodes {
    processes: Vec<Running>,
    addresses: Vec<String>,
}

impl Nodes {
    fn start(count: usize, urls: &[String], cluster: &str, lease: Duration) -> Nodes {
        let (urls, lease, host) = (urls.join(","), lease.as_secs(), private_host());
        let options =
            format!("--etcd {urls} --cluster {cluster} --lease {lease} --resource license=1 --wait 60");
        let start = |_| Running::until_ready(&mut serve(&host, &options), "listening on ");
        let (processes, addresses) = (0..count).map(start).unzip();
        Nodes { processes, addresses }
    }

    /// One that has all addresses, with that of `home` first.
    fn peer(&self, home: usize) -> Peer {
        let list = [&self.addresses[home..], &self.addresses[..home]].concat().join(",");
        Peer::connect(&PeerOptions::default().address(list).token(TOKEN)).unwrap()
    }

    fn peers(&self) -> Vec<Peer> {
        (0..self.addresses.len()).map(|home| self.peer(home)).collect()
    }

    fn leader(&self, peer: &Peer) -> Option<usize> {
        let leader = peer.nodes().ok()?.remove(0);
        self.addresses.iter().position(|address| *address == leader.address)
    }

    fn stop(self) {
        self.processes.into_iter().rev().for_each(|node| drop(node.end(Signal::TERM).succeeds()));
    }
}

/// Keys that outlive the first node: published through each, stored on each other, and in two copies.
fn fill(owners: &[Peer]) -> Vec<String> {
    let mut keys = Vec::new();
    for (home, owner) in owners.iter().enumerate() {
        for index in 0..4 {
            load::publish(owner, keys.push_mut(format!("published/{home}/{index}")));
            load::put(owner, keys.push_mut(format!("copied/{home}/{index}")), 0, 2).unwrap();
            if home > 0 {
                load::put(owner, keys.push_mut(format!("stored/{home}/{index}")), 0, 1).unwrap();
            }
        }
    }
    keys
}

/// Puts that are under way may fail with the leader. No read may.
#[track_caller]
fn assert_only_puts_failed(outcome: &Outcome) {
    let is_typed = outcome.put_errors.iter().all(|error| error.kind() == ErrorKind::Unavailable);
    assert!(outcome.read_errors.is_empty() && is_typed, "{outcome:?}");
}

fn without_journals(etcd: &Etcd, member: usize) -> Vec<(String, String)> {
    etcd.contents(member).into_iter().filter(|entry| !entry.0.contains("/journal/")).collect()
}

fn lose_the_leader(signal: Signal) {
    let etcd = Etcd::start(3);
    let mut nodes = Nodes::start(3, &etcd.urls, "default", LEASE);
    let owners = nodes.peers();
    let keys = fill(&owners);
    // The index has no key with two sources, so only a leader can answer for this one.
    let probe = "probe";
    load::publish(&owners[0], probe);
    owners[0].publish([(probe, load::view(probe, 0))], &OfferOptions::default().replica(true)).unwrap();
    for key in ["kept", "deleted", "outdated"] {
        load::put(&owners[0], key, 0, 1).unwrap();
    }
    let license = ReserveOptions::default().resources("license=1".parse().unwrap());
    let licenses = owners[0].reserve(&license.clone().count(3)).unwrap();
    let forever = FetchOptions::default().wait(FOREVER);
    let waiters: Vec<_> = owners.iter().map(|peer| peer.get_async(["awaited"], &forever).unwrap()).collect();
    assert_eq!(nodes.leader(&owners[0]), Some(0));
    // It knows no other node, and has mapped the leader's index.
    let only_the_first = PeerOptions::default().address(&nodes.addresses[0]).token(TOKEN);
    let loner = Peer::connect(&only_the_first).unwrap();
    assert_eq!(load::read(&loner, "outdated").unwrap(), 0);
    let load = Load::start(nodes.peer(1), nodes.peers(), &keys);

    let struck = Instant::now();
    match signal {
        Signal::STOP => nodes.processes[0].freeze(),
        _ => drop(
            nodes.processes.remove(0).end(signal).fails(if signal == Signal::KILL { 137 } else { 0 }, ""),
        ),
    }
    let newcomer = nodes.peer(0);
    for peer in owners.iter().chain([&newcomer]) {
        load::read(peer, probe).unwrap();
    }
    let took = struck.elapsed();
    assert!(took < LEASE * 2, "fetches took {took:?} to work again");

    let leader = nodes.leader(&newcomer).unwrap();
    assert_ne!(leader, 0);
    keys.iter().for_each(|key| assert_eq!(load::read(&newcomer, key).unwrap(), 0));
    load::publish(&newcomer, "awaited");
    for waiter in waiters {
        assert!(waiter.wait(DEADLINE));
        load::check("awaited", &waiter.result().unwrap().keys[0].tensor.as_ref().unwrap().view());
    }
    assert_eq!(load::read(&newcomer, "kept").unwrap_err().kind(), ErrorKind::NotFound);
    newcomer.delete(["deleted"], None).unwrap();
    load::put(&newcomer, "outdated", 1, 1).unwrap();

    if signal == Signal::STOP {
        // Its index and its store still show the old value.
        let stale = loner.get_async(["outdated"], &forever).unwrap();
        nodes.processes[0].signal(Signal::CONT);
        assert!(stale.wait(DEADLINE));
        match stale.result() {
            Ok(receipt) => {
                assert_eq!(load::check("outdated", &receipt.keys[0].tensor.as_ref().unwrap().view()), 1)
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable),
        }
        let visitor = Peer::connect(&only_the_first).unwrap();
        assert_eq!(nodes.leader(&visitor), Some(leader), "the deposed leader serves");
        let kept = visitor.get(["kept"], &FetchOptions::default().wait(DEADLINE)).unwrap();
        load::check("kept", &kept[0].view());
        assert_eq!(load::read(&visitor, "deleted").unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(load::read(&visitor, "outdated").unwrap(), 1);
        assert_eq!(visitor.stat(["copied/0/0"], None).unwrap()[0].as_ref().unwrap().sources, 2);
    }
    let outcome = load.finish();
    assert_only_puts_failed(&outcome);
    assert!(licenses.is_held());
    assert_eq!(newcomer.reserve(&license.wait(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout);
    println!(
        "{signal:?}: fetches worked after {took:.1?}; {} reads, {} failed puts",
        outcome.reads,
        outcome.put_errors.len()
    );
    nodes.stop();
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn a_killed_leader_is_replaced_and_no_key_of_a_live_owner_is_lost() {
    lose_the_leader(Signal::KILL);
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn a_frozen_leader_is_replaced_and_wakes_up_as_a_follower_with_its_values() {
    lose_the_leader(Signal::STOP);
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn a_leader_that_is_terminated_hands_over() {
    lose_the_leader(Signal::TERM);
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn etcd_carries_the_deletions_that_a_store_misses_through_leaders_that_leave_nobody_behind() {
    let (etcd, lease) = (Etcd::start(1), LEASE / 3);
    let mut nodes = Nodes::start(2, &etcd.urls, "default", lease);
    let gone = ["deleted/0", "replaced/0", "deleted/1", "replaced/1"];
    gone.iter().chain(&["untouched"]).for_each(|key| load::put(&nodes.peer(1), key, 0, 1).unwrap());
    nodes.processes[1].freeze();

    // Each new value ends with its leader's store, so it is not there to outrank the old one.
    for keys in gone.chunks(2) {
        let peer = nodes.peer(0);
        peer.delete([keys[0]], None).unwrap();
        load::put(&peer, keys[1], 1, 1).unwrap();
        drop(peer);
        nodes.processes.remove(0).end(Signal::KILL).fails(137, "");
        let mut next = Nodes::start(1, &etcd.urls, "default", lease);
        nodes.processes.insert(0, next.processes.remove(0));
        nodes.addresses[0] = next.addresses.remove(0);
    }
    nodes.processes[1].signal(Signal::CONT);
    let peer = nodes.peer(0);
    wait_until("the store is back", || load::read(&peer, "untouched").is_ok());
    gone.iter().for_each(|key| assert_eq!(load::read(&peer, key).unwrap_err().kind(), ErrorKind::NotFound));
    let names_a_key = |entry: &(String, String)| entry.1.contains("deleted") || entry.1.contains("replaced");
    assert!(!etcd.contents(0).iter().any(names_a_key));
    nodes.stop();
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn losing_one_member_of_etcd_goes_unnoticed() {
    let etcd = Etcd::start(3);
    // The worst to lose is the one that leads etcd, and that the nodes talk to.
    let (mut urls, first) = (etcd.urls.clone(), etcd.leading_member());
    urls.rotate_left(first);
    let nodes = Nodes::start(3, &urls, "default", LEASE);
    let owners = nodes.peers();
    let load = Load::start(nodes.peer(1), nodes.peers(), &fill(&owners));
    let before = without_journals(&etcd, first);

    etcd.members[first].freeze();
    thread::sleep(LEASE);
    etcd.members[first].signal(Signal::CONT);
    load.await_progress();
    let second = etcd.leading_member();
    etcd.members[second].signal(Signal::KILL);
    thread::sleep(LEASE);

    let outcome = load.finish();
    assert!(outcome.read_errors.is_empty() && outcome.put_errors.is_empty(), "{outcome:?}");
    assert_eq!(without_journals(&etcd, (second + 1) % 3), before, "the term or a node has changed");
    nodes.stop();
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn without_etcd_nobody_leads_and_with_it_everything_returns() {
    let etcd = Etcd::start(1);
    let nodes = Nodes::start(3, &etcd.urls, "default", LEASE / 3);
    let owners = nodes.peers();
    let keys = fill(&owners);
    load::put(&owners[0], "on the leader", 0, 1).unwrap();
    etcd.members[0].freeze();
    nodes.processes[0].await_remark("has run out");
    thread::sleep(LEASE);
    let error = load::read(&owners[1], "on the leader").unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains("etcd"), "{error}");

    etcd.members[0].signal(Signal::CONT);
    for key in keys.iter().map(String::as_str).chain(["on the leader"]) {
        wait_until("the key is back", || load::read(&owners[1], key).is_ok());
    }
    nodes.stop();
}

#[test]
#[ignore = "needs etcd: run `make test-failover`"]
fn two_clusters_share_one_etcd_which_holds_only_ids_addresses_terms_and_journals() {
    let etcd = Etcd::start(1);
    let clusters = ["red", "red.dish"].map(|name| (name, Nodes::start(2, &etcd.urls, name, LEASE)));
    let mut expected = Vec::new();
    let contents = without_journals(&etcd, 0);
    for (round, (name, nodes)) in (0..).zip(&clusters) {
        let peer = nodes.peer(1);
        assert_eq!(load::read(&peer, "k").unwrap_err().kind(), ErrorKind::NotFound);
        load::put(&peer, "k", round, 2).unwrap();
        let term_key = format!("/tensorwire/{name}/term");
        let term = contents.iter().find(|entry| entry.0 == term_key).unwrap().1.parse::<u64>().unwrap();
        expected.push((term_key, term.to_string()));
        for node in peer.nodes().unwrap() {
            let card = format!(r#""node":"{}","address":"{}""#, node.id, node.address);
            expected.push((format!("/tensorwire/{name}/nodes/{}", node.id), format!("{{{card}}}")));
            let leader = (format!("/tensorwire/{name}/leader"), format!(r#"{{{card},"term":{term}}}"#));
            expected.extend(node.leader.then_some(leader));
        }
    }
    expected.sort();
    assert_eq!(contents, expected);

    let mut outsider = serve(&private_host(), &format!("--etcd {} --cluster red", etcd.urls[0]));
    run(outsider.env("TENSORWIRE_TOKEN", "another")).fails(4, "different tokens");
    let joining = format!("--join {}", clusters[0].1.addresses[1]);
    let (joined, _) = Running::until_ready(&mut serve(&private_host(), &joining), "listening on ");
    assert_eq!(clusters[0].1.peer(0).nodes().unwrap().len(), 3);
    joined.stop();
    clusters.into_iter().for_each(|(_, nodes)| nodes.stop());
    assert!(
        without_journals(&etcd, 0).iter().all(|entry| entry.0.ends_with("/term")),
        "a node has stayed in etcd"
    );
}

#[test]
fn serve_names_what_is_wrong_with_its_etcd() {
    let host = private_host();
    let vacant = std::net::TcpListener::bind((&*host, 0)).unwrap().local_addr().unwrap().to_string();
    let serve = |options: &str| run(&mut serve(&host, &options.replace("ETCD", &vacant)));
    serve("--etcd http://ETCD").fails(3, &format!("etcd does not serve at {vacant}"));
    serve("--etcd https://ETCD").fails(2, "TLS");
    serve("--etcd ETCD,").fails(2, "HOST:PORT");
    serve("--etcd ETCD --join ETCD").fails(2, "cannot be used with");
    serve("--etcd ETCD --lease 1").fails(2, "at least 2s");
    serve("--etcd ETCD --cluster a/b").fails(2, "ASCII letters");
    serve("--cluster a").fails(2, "--etcd");
}
