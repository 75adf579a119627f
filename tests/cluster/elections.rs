//! Elected nodes, with the test as their election. Those on a real etcd are among the command's tests.

use super::fixture::*;

fn elected() -> Node {
    let options = store_options(16 * MIB, 0).listen(private_address()).elected(true);
    Node::start(&options.resources("license=1".parse().unwrap())).unwrap()
}

/// The first leads. Returns once it lists them all.
fn elect(term: u64, nodes: &[&Node]) {
    nodes[0].lead(term, Instant::now() + PATIENCE).unwrap();
    nodes[1..].iter().for_each(|node| node.follow(term, nodes[0].address()).unwrap());
    let is_listed = |node: &Node| {
        node.nodes(PROMPTLY).is_ok_and(|listed| listed[0].id == nodes[0].id() && listed.len() == nodes.len())
    };
    eventually("all are listed", || nodes.iter().all(|node| is_listed(node)));
}

#[test]
fn values_offers_reservations_and_waiting_fetches_outlive_each_change_of_leader() {
    near_and_far(|site| {
        let [a, b] = [elected(), elected()];
        elect(1, &[&a, &b]);
        let peers = [&a, &b].map(|node| site.at(node.address()).peer());
        for (peer, key) in peers.iter().zip(["a", "b"]) {
            site.put(peer, key, 0, LARGE);
        }
        site.try_put(&peers[0], "both", 0, SMALL, &patient().copies(2)).unwrap();
        site.publish(&peers[0], "offered", 0, LARGE);
        let licenses = peers[1].reserve(&asking("", "", "license=1").count(2)).unwrap();
        let waiters = peers.each_ref().map(|peer| peer.get_async(["last"], &waiting()).unwrap());

        for (term, nodes) in [(2, [&b, &a]), (3, [&b, &a]), (7, [&a, &b])] {
            nodes[1].resign().unwrap();
            elect(term, &nodes);
            for peer in &peers {
                eventually("it follows", || peer.nodes().is_ok_and(|listed| listed[0].id == nodes[0].id()));
                for (key, size) in [("a", LARGE), ("b", LARGE), ("both", SMALL), ("offered", LARGE)] {
                    site.assert_stored(peer, key, 0, size);
                }
            }
            assert_eq!(stat(&peers[0], "both").sources, 2);
            assert_fails(try_reserve(&peers[0], &asking("", "", "license=1")), ErrorKind::Timeout, &["busy"]);
            assert!(licenses.is_held());
        }
        site.put(&peers[1], "last", 0, SMALL);
        for waiter in waiters {
            assert_tensor_holds(ended(&waiter).unwrap().keys[0].tensor.as_ref().unwrap(), "last", 0, SMALL);
        }
    });
}

#[test]
fn a_leader_stops_by_its_own_clock_and_a_peer_never_returns_to_an_earlier_term() {
    scenario(|site| {
        let [old, new] = [elected(), elected()];
        let until = Instant::now() + SHORT_TIMEOUT;
        new.lead(5, until).unwrap();
        old.lead(4, Instant::now() + PATIENCE).unwrap();
        let peer = site.at(&format!("{},{}", new.address(), old.address())).peer();
        assert_eq!(peer.nodes().unwrap()[0].id, new.id());

        std::thread::sleep(until.saturating_duration_since(Instant::now()));
        assert_fails(new.lead(5, Instant::now() + PATIENCE), ErrorKind::Closed, &["term 5"]);
        let mut asked = None;
        eventually("a request waits for the next leader", || {
            let op = asked.insert(peer.nodes_async().unwrap());
            !op.wait(MOMENT * 4) || op.result().map(|_| panic!("a deposed leader has answered")).is_ok()
        });
        old.lead(6, Instant::now() + PATIENCE).unwrap();
        assert_eq!(ended(&asked.unwrap()).unwrap().nodes[0].id, old.id());
    });
}

#[test]
fn a_role_that_cannot_be_is_refused() {
    scenario(|site| {
        let (node, later) = (elected(), Instant::now() + PATIENCE);
        assert_fails(node.lead(0, later), ErrorKind::InvalidArgument, &["term 0"]);
        assert_fails(node.follow(1 << 44, "127.0.0.1:1"), ErrorKind::InvalidArgument, &["2^44"]);
        assert_fails(node.follow(1, "a b"), ErrorKind::InvalidArgument, &["HOST:PORT"]);
        node.lead(3, later).unwrap();
        assert_fails(node.follow(2, &site.address), ErrorKind::Closed, &["term 3"]);
        node.resign().unwrap();
        assert_fails(node.lead(3, later), ErrorKind::Closed, &["above 3"]);
        node.close();
        assert_fails(node.lead(4, later), ErrorKind::Closed, &["closed"]);

        assert_fails(site.store(MIB).0.resign(), ErrorKind::InvalidArgument, &["elected"]);
        let options = NodeOptions::default().elected(true);
        assert_fails(Node::start(&options.join(&site.address)), ErrorKind::InvalidArgument, &["joins"]);
    });
}
