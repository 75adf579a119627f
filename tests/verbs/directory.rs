//! Asking the directory: `exists`, `stat`, `list` and `nodes`; and a peer's own `stats`.

use crate::harness::*;

fn names(peer: &Peer, prefix: &str) -> Vec<String> {
    let listing = peer.list(prefix).unwrap();
    listing.iter().map(|stat| stat.key.to_string()).collect()
}

#[test]
fn exists_answers_for_each_key_in_order_and_by_version() {
    scenario(|site| {
        let [owner, asker] = site.peers();
        site.publish(&owner, "a", 1, SMALL);
        site.publish(&owner, "b", 2, SMALL);
        let keys = ["b", "absent", "a", "b"];
        assert_eq!(asker.exists(keys, None, std::time::Duration::ZERO).unwrap(), [true, false, true, true]);
        assert_eq!(
            asker.exists(keys, Some(1), std::time::Duration::ZERO).unwrap(),
            [false, false, true, false]
        );
        assert_eq!(asker.exists(keys, Some(0), std::time::Duration::ZERO).unwrap(), [false; 4]);
    });
}

#[test]
fn stat_describes_an_offer_and_returns_its_meta() {
    scenario(|site| {
        let [owner, asker] = site.peers();
        let meta = Payload::of("meta", 0).bytes(limits::META_BYTES_MAX);
        let view = site.target(120).shaped(DType::BF16, &[3, 4, 5]);
        owner.publish([("w", view.clone())], &version(6).meta(meta.clone())).unwrap();
        let raw = view.raw(20, None, None).unwrap();
        owner.publish([("w", raw)], &version(2).meta(*b"older")).unwrap();

        let stats = asker.stat(["absent", "w"], None).unwrap();
        let [None, Some(newest)] = &stats[..] else {
            panic!("{stats:?}");
        };
        assert_eq!((&*newest.key, newest.version, &newest.meta), ("w", 6, &meta));
        assert_eq!((newest.dtype, &newest.shape[..]), (DType::BF16, &[3, 4, 5][..]));
        assert_eq!((newest.len_bytes, newest.sources), (120, 1));
        assert!(newest.complete && !newest.raw && !newest.sent);
        assert_eq!(asker.list("").unwrap(), std::slice::from_ref(newest));

        let older = asker.stat(["w"], Some(2)).unwrap().remove(0).unwrap();
        assert_eq!((older.version, older.len_bytes, older.raw), (2, 100, true));
        assert_eq!((&older.meta[..], &older.versions[..]), (&b"older"[..], &[2, 6][..]));
        assert_eq!(asker.stat(["w"], Some(3)).unwrap(), [None]);
    });
}

#[test]
fn list_returns_the_keys_under_a_prefix_in_order() {
    scenario(|site| {
        let owners = site.peers::<2>();
        let keys = ["m0", "m/\u{10FFFF}", "m", "n/a", "m/b", "m/é *?", "m/", "l", "m/a"];
        for (key, owner) in keys.iter().zip(owners.iter().cycle()) {
            site.publish(owner, key, 0, 1);
        }
        site.publish(&owners[0], "m/b", 1, 1);
        let under = ["m/", "m/a", "m/b", "m/é *?", "m/\u{10FFFF}"];
        assert_eq!(names(&owners[0], "m/"), under);
        assert_eq!(names(&owners[0], "m/\u{10FFFF}"), under[4..]);
        assert_eq!(names(&owners[0], "").len(), keys.len());
        assert!(names(&owners[0], "m/*").is_empty());
    });
}

#[test]
fn nodes_describes_the_node_and_counts_its_peers_and_keys() {
    scenario(|site| {
        let node = Node::start(&NodeOptions::default()).unwrap();
        let [owner, asker] = site.at(node.address()).peers();
        for (key, number) in [("a", 0), ("a", 1), ("b", 0)] {
            site.publish(&owner, key, number, SMALL);
        }
        let nodes = asker.nodes().unwrap();
        let [info] = &nodes[..] else {
            panic!("{nodes:?}");
        };
        assert_eq!((info.id, &*info.address), (node.id(), node.address()));
        assert_eq!((info.leader, info.peers, info.keys), (true, 2, 2));
        assert!(!info.host.is_empty());
        assert!(!exists(&site.peer(), "a"), "two nodes share a directory");

        owner.close();
        eventually("the closed peer and its keys go", || {
            let info = asker.nodes().unwrap().remove(0);
            (info.peers, info.keys) == (1, 0)
        });
    });
}

#[test]
fn stats_counts_offers_running_ops_and_links() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [owner, reader] = site.peers();
        let counts = |peer: &Peer| {
            let stats = peer.stats().unwrap();
            assert_eq!(stats.transports.len(), 1);
            (stats.offers, stats.ops, stats.links)
        };
        assert_eq!(counts(&owner), (0, 0, 0));
        site.publish(&owner, "published", 0, SMALL);
        let sent = site.send(&owner, "sent", LARGE);
        assert_eq!(counts(&owner), (2, 1, 0));

        site.read(&reader, "published", SMALL);
        site.read(&reader, "sent", LARGE);
        ended(&sent).unwrap();
        assert_eq!((counts(&owner), counts(&reader)), ((1, 0, 1), (0, 0, 1)));
    });
}
