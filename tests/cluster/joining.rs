//! A peer may connect to any node, and a node is listed exactly while it lives.

use super::fixture::*;

#[test]
fn nodes_are_listed_with_their_labels_resources_and_peers_wherever_one_asks() {
    scenario(|site| {
        let leader = plan("zone=a", "cpu=3").start(site);
        let second = plan("zone=b,rack=\"row 3\"", "fpga=0.5").join(&leader);
        let third = Plan { store_bytes: 0, ..plan("", "") }.join(&second);
        let ([near, also_near], far) = (second.site.peers(), third.site.peer());
        for peer in [&near, &also_near, &far] {
            assert_nodes(peer, &[&leader, &second, &third]);
        }
        let nodes = far.nodes().unwrap();
        assert_eq!(nodes.iter().map(|node| node.leader).collect::<Vec<_>>(), [true, false, false]);
        let infos = [&leader, &second, &third].map(|member| member.info(&far));
        assert_eq!(infos.each_ref().map(|node| node.peers), [0, 2, 1]);
        assert_eq!(infos.each_ref().map(|node| node.store_bytes as usize), [16 * MIB, 16 * MIB, 0]);

        let [first, info, _] = infos;
        assert_eq!((&info.address, info.labels.get("rack")), (&second.site.address, Some("row 3")));
        assert_eq!(info.labels.get("tensorwire/node-id"), Some(&*second.id));
        assert_eq!(info.labels.get("tensorwire/host"), Some(&*info.host));
        assert_eq!(
            (first.resources.get("cpu"), info.resources.get("fpga"), info.free.get("fpga")),
            (3.0, 0.5, 0.5)
        );
        assert_eq!(info.resources.get("cpu"), std::thread::available_parallelism().unwrap().get() as f64);
        assert_fails(
            third.site.try_put(&far, "k", 0, SMALL, &patient()),
            ErrorKind::Unsupported,
            &["no store"],
        );
        finish([third, second, leader]);
    });
}

#[test]
fn a_put_goes_to_the_peers_own_node_and_is_read_replaced_and_deleted_from_any() {
    near_and_far(|site| {
        let members = cluster(site, [plan("", ""), plan("", ""), plan("", "")]);
        let peers = members.each_ref().map(|member| member.site.peer());
        for (size, keys) in [(SMALL, names("small", 3)), (LARGE, names("large", 3))] {
            peers.iter().zip(&keys).for_each(|(peer, key)| site.put(peer, key, 0, size));
            members.iter().for_each(|member| member.assert_values(&peers[0], 1));
            for (peer, key) in peers.iter().flat_map(|peer| keys.iter().map(move |key| (peer, key))) {
                site.assert_stored(peer, key, 0, size);
                assert_tensor_holds(&pin(peer, key), key, 0, size);
            }

            let refused = site.try_put(&peers[2], &keys[1], 1, size, &patient().if_exists(IfExists::Error));
            assert_fails(refused, ErrorKind::AlreadyExists, &[&keys[1]]);
            site.put(&peers[2], &keys[1], 2, size);
            site.assert_stored(&peers[1], &keys[1], 2, size);
            members
                .iter()
                .zip([1, 0, 2])
                .for_each(|(member, values)| member.assert_values(&peers[0], values));
            assert_eq!(peers[0].exists(&keys, None, MOMENT).unwrap(), [true; 3]);
            peers[1].delete(&keys, None).unwrap();
            members.iter().for_each(|member| member.assert_values(&peers[0], 0));
        }
        site.publish(&peers[1], "offered", 0, LARGE);
        site.read(&peers[2], "offered", LARGE);
        finish(members);
    });
}

#[test]
fn a_joined_store_evicts_and_is_written_in_place() {
    scenario(|site| {
        let members = cluster(site, [plan("", ""), Plan { store_bytes: 512 * KIB, ..plan("", "") }]);
        let (reader, writer) = (members[0].site.peer(), members[1].site.peer());
        site.put_each(&writer, &["a", "b"], 256 * KIB, &evictable());
        let slot = create(&writer, "c", 0, 256 * KIB);
        writer.commit([("c", slot.view())], &patient()).unwrap();
        assert_keys(&reader, &["b", "c"]);
        site.assert_stored(&reader, "c", 0, 256 * KIB);
        finish(members);
    });
}

#[test]
fn a_killed_node_leaves_with_its_values_and_its_peers_take_up_with_its_successor() {
    near_and_far(|site| {
        let [leader, mut joined] = cluster(site, [plan("", ""), plan("", "")]);
        let (witness, [user, idle]) = (leader.site.peer(), joined.site.peers());
        site.put(&user, "stored", 0, LARGE);
        site.publish(&user, "offered", 0, LARGE);
        joined.process.kill();
        assert_nodes(&user, &[&leader]);
        site.assert_missing(&witness, "stored", LARGE);
        site.read(&witness, "offered", LARGE);
        assert_fails(site.try_put(&user, "lost", 0, SMALL, &patient()), ErrorKind::Unavailable, &["store"]);

        joined.revive();
        eventually("its peers have found it", || joined.info(&witness).peers == 2);
        site.put(&user, "again", 0, LARGE);
        site.put(&idle, "first", 0, SMALL);
        joined.assert_values(&witness, 2);
        site.assert_stored(&witness, "again", 0, LARGE);
        finish([joined]);
        assert_nodes(&witness, &[&leader]);
        finish([leader]);
    });
}

#[test]
fn a_peer_with_a_list_of_addresses_moves_on_when_its_node_dies() {
    scenario(|site| {
        let [leader, mut first, second] = cluster(site, [plan("", ""), plan("", ""), plan("", "")]);
        let peer = site.at(&format!("{},{}", first.site.address, second.site.address)).peer();
        site.put(&peer, "early", 0, SMALL);
        first.assert_values(&peer, 1);
        first.process.kill();
        eventually("it has moved", || second.info(&peer).peers == 1);
        site.put(&peer, "late", 0, SMALL);
        second.assert_values(&peer, 1);
        finish([second, leader]);
    });
}

#[test]
#[ignore = "takes seconds: run `make test-cluster`"]
fn a_frozen_node_leaves_and_returns_with_what_was_not_deleted_or_replaced() {
    scenario(|site| {
        let [leader, joined] = cluster(site, [Plan { lease: SHORT_TIMEOUT, ..plan("", "") }, plan("", "")]);
        let peer = leader.site.peer();
        site.put_each(&joined.site.peer(), &["deleted", "kept", "replaced"], LARGE, &patient());
        joined.process.stop();
        promptly(|| peer.delete(["deleted"], None).unwrap());
        assert_nodes(&peer, &[&leader]);
        assert_keys(&peer, &[]);
        site.put(&peer, "replaced", 1, LARGE);

        joined.process.resume();
        assert_nodes(&peer, &[&leader, &joined]);
        assert_keys(&peer, &["kept", "replaced"]);
        joined.assert_values(&peer, 1);
        site.assert_stored(&peer, "kept", 0, LARGE);
        site.assert_stored(&peer, "replaced", 1, LARGE);
        finish([joined, leader]);
    });
}

#[test]
fn a_node_that_cannot_join_says_why() {
    scenario(|site| {
        let joining = |address: &str| NodeOptions::default().join(address);
        let start = |options: NodeOptions| promptly(|| Node::start(&options));
        let vacant = start(NodeOptions::default().listen(private_address())).unwrap().address().to_owned();
        assert_fails(start(joining(&vacant)), ErrorKind::Unavailable, &[&vacant, "--join"]);
        assert_fails(start(joining(&vacant).listen(&vacant)), ErrorKind::InvalidArgument, &["own"]);
        assert_fails(start(joining("no address")), ErrorKind::InvalidArgument, &["to join", "HOST:PORT"]);
        assert_fails(start(joining(&site.address).token("other")), ErrorKind::Unauthorized, &["token"]);
        assert_fails(start(joining(&site.address).lease(PATIENCE)), ErrorKind::InvalidArgument, &["lease"]);
        let forged = joining(&site.address).labels("tensorwire/node-id=1".parse().unwrap());
        assert_fails(start(forged), ErrorKind::InvalidArgument, &["tensorwire/node-id", "built in"]);
        assert_eq!(site.peer().nodes().unwrap().len(), 1);

        let node = start(joining(&format!("{vacant},{}", site.address)).listen(&vacant)).unwrap();
        assert_eq!(site.peer().nodes().unwrap()[1].id, node.id());
    });
}
