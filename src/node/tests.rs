//! What only a bug, or a machine that sleeps, can do to a node.

use std::time::{Duration, Instant};

use super::*;
use crate::testing::planted::Bug;
use crate::{DType, FOREVER, FetchOptions, Peer, PeerOptions, PutOptions, View};

const TOKEN: &str = "the token of the node's tests";
const PATIENCE: Duration = Duration::from_secs(30);

fn start(options: NodeOptions) -> (Node, PeerOptions) {
    let node = Node::start(&options.token(TOKEN).store_bytes(1 << 20)).unwrap();
    let options = PeerOptions::default().address(node.address()).token(TOKEN);
    (node, options)
}

fn on_its_thread(node: &Node, act: fn()) {
    let act = async move {
        act();
        Ok(())
    };
    lock(node.runtime.get().unwrap()).as_ref().unwrap().run(act).unwrap();
}

fn put(peer: &Peer, key: &str) -> Result<()> {
    peer.put([(key, View::from_bytes([7], DType::U8, &[1])?)], &PutOptions::default()).map(drop)
}

#[test]
fn a_panic_in_the_leaders_turn_stops_the_node_and_fails_its_clients() {
    let (node, options) = start(NodeOptions::default());
    let [peer, waiter] = [(); 2].map(|()| Peer::connect(&options).unwrap());
    ["kept", "deleted"].iter().for_each(|key| put(&peer, key).unwrap());
    let waiting = waiter.get_async(["absent"], &FetchOptions::default().wait(FOREVER)).unwrap();
    node.check().unwrap();

    on_its_thread(&node, || Bug::PanicInTurn.plant());
    assert_eq!(peer.delete(["deleted"], None).unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(waiting.wait(PATIENCE));
    assert_eq!(waiting.result().unwrap_err().kind(), ErrorKind::Unavailable);
    let now = FetchOptions::default().wait(Duration::ZERO);
    assert_eq!(peer.get(["kept"], &now).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(put(&peer, "later").unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(Peer::connect(&options).unwrap_err().kind(), ErrorKind::Unavailable);
    for error in [node.check().unwrap_err(), node.nodes(PATIENCE).unwrap_err()] {
        assert!(error.kind() == ErrorKind::Internal && error.message().contains("a planted bug"), "{error}");
    }
}

#[test]
fn a_panic_in_an_elected_leaders_turn_ends_its_term_and_the_next_has_its_values() {
    let (node, options) = start(NodeOptions::default().elected(true));
    node.lead(1, Instant::now() + PATIENCE).unwrap();
    let peer = Peer::connect(&options).unwrap();
    node.nodes(PATIENCE).unwrap();
    put(&peer, "kept").unwrap();

    on_its_thread(&node, || Bug::PanicInTurn.plant());
    assert_eq!(peer.delete(["other"], None).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(node.lead(1, Instant::now() + PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
    node.lead(2, Instant::now() + PATIENCE).unwrap();
    assert_eq!(peer.get(["kept"], &FetchOptions::default()).unwrap().len(), 1);
}

#[test]
fn a_panic_in_the_listener_halts_the_node() {
    let (runtime, health) = (Runtime::start("test").unwrap(), Health::default());
    let (halted, halt) = std::sync::mpsc::channel();
    let listener = async { crate::testing::planted::panic() };
    let supervised = health.clone().supervise(listener, move || halted.send(()).unwrap());
    runtime.run(async { Ok(tokio::spawn(supervised)) }).unwrap();
    halt.recv_timeout(PATIENCE).unwrap();
    assert_eq!(health.check().unwrap_err().kind(), ErrorKind::Internal);
}

#[test]
fn a_leader_whose_machine_has_slept_past_its_term_leads_no_more() {
    let (node, options) = start(NodeOptions::default().elected(true));
    node.lead(1, Instant::now() + PATIENCE).unwrap();
    let peer = Peer::connect(&options).unwrap();
    peer.nodes().unwrap();

    on_its_thread(&node, || crate::testing::kernel::set_suspended(2 * PATIENCE));
    assert_eq!(node.lead(1, Instant::now() + PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
    let asked = peer.nodes_async().unwrap();
    assert!(!asked.wait(Duration::from_millis(100)) || asked.result().is_err());
}
