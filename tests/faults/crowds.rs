//! Many of a kind at once: pending handshakes, waiting puts, running ops.

use std::io::Read;
use std::net::TcpStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

#[test]
fn silent_strangers_neither_use_up_a_nodes_descriptors_nor_keep_others_out() {
    scenario(|site| {
        let node = site.spawn(|_, parent| {
            setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) })
                .unwrap();
            let node = Node::start(&store_options(16 * MIB, 0).listen(private_address())).unwrap();
            parent.say(node.address());
            parent.expect("finish");
        });
        let site = site.at(&node.hear::<String>());
        let veteran = site.peer();
        // The 16 pending handshakes that the node allows would take 10 s each, were none dropped.
        let mut silent: Vec<_> = (0..160).map(|_| TcpStream::connect(&site.address).unwrap()).collect();
        site.put(&veteran, "weights", 0, LARGE);
        silent.truncate(40);
        promptly(|| site.read(&site.peer(), "weights", LARGE));
        silent[0].set_read_timeout(Some(PROMPTLY)).unwrap();
        assert!(silent[0].read_to_end(&mut Vec::new()).unwrap() < 64);
        drop(veteran);
        node.finish();
    });
}

#[test]
#[ignore = "takes a minute: run `make test-full`"]
fn the_most_ops_that_a_peer_may_run_wait_for_room_and_are_cancelled_one_by_one() {
    on_paths(&[Path::Readv], |site| {
        let (_node, site) = site.store(MIB);
        let [peer, other] = site.peers();
        site.put(&peer, "filler", 0, MIB);
        let create = || peer.create_async([("waiting", 64)], FOREVER);
        let ops: Vec<_> = (0..limits::OPS_MAX).map(|_| create().unwrap()).collect();
        assert_fails(create(), ErrorKind::LimitExceeded, &[&limits::OPS_MAX.to_string()]);
        site.assert_stored(&other, "filler", 0, MIB);
        // A search of the line for each would keep the store from answering within the time limit.
        for op in ops.iter().rev() {
            op.cancel();
            assert_eq!(op.result().unwrap_err().kind(), ErrorKind::Cancelled);
        }
        peer.delete(["filler"], None).unwrap();
        site.put(&peer, "next", 0, MIB);
        assert_usage(&peer, 1, MIB);
    });
}
