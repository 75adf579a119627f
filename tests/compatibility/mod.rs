//! A recorded conversation of a node, an owner and a reader, replayed against each of today's three.
//!
//! A failure here means that this build cannot talk with one of the same protocol version.
//! `docs/testing.md` says what to do about it.

mod record;
mod replay;
mod transcript;

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use replay::Replay;
use transcript::{Role, TOKEN, Transcript};

use crate::harness::*;

const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compatibility/recording.txt");
const KEY: &str = "recorded/tensor";
const CONTENTS: &[u8; 24] = b"abcdefghijklmnopqrstuvwx";

fn recording() -> String {
    std::fs::read_to_string(RECORDING).unwrap()
}

/// Every timer is too slow to add a message.
fn start_node() -> Node {
    Node::start(&NodeOptions::default().token(TOKEN).lease(PATIENCE).store_bytes(0)).unwrap()
}

fn options(address: &str) -> PeerOptions {
    PeerOptions::default().address(address).token(TOKEN).transports([Transport::Tcp]).stall_timeout(PATIENCE)
}

fn act_as_owner(options: &PeerOptions) -> Peer {
    let (peer, view) = (Peer::connect(options).unwrap(), View::from_bytes(*CONTENTS, DType::F16, &[3, 4]));
    peer.publish([(KEY, view.unwrap())], &version(5).meta(*b"note")).unwrap();
    peer
}

fn act_as_reader(options: &PeerOptions) -> Peer {
    let peer = Peer::connect(options).unwrap();
    assert!(exists(&peer, KEY));
    let found = stat(&peer, KEY);
    assert_eq!((found.dtype, &*found.shape, found.version), (DType::F16, &[3, 4][..], 5));
    assert_eq!(found.meta, b"note");
    assert_eq!(peer.list("recorded/").unwrap(), [found]);
    let corner = Buffer::ordinary(8);
    let view = corner.shaped(DType::F16, &[2, 2]).shard(&[1, 2], &[3, 4]).unwrap();
    assert_eq!(peer.fetch([(KEY, view)], &waiting()).unwrap().keys[0].version, Some(5));
    assert_eq!(corner.bytes(), b"mnopuvwx");
    peer
}

/// The number of streams would otherwise follow the machine's cores.
#[track_caller]
fn with_one_stream(body: fn(&Site)) {
    configured(&[Path::Tcp], &|command| _ = command.env("TENSORWIRE_STREAMS", "1"), body);
}

/// The node ends before the connections do, or it would look for its lost peers at their recorded ports.
fn replay_against_node(text: &str) {
    let node = start_node();
    let mut replay = Replay::against_node(node.local_address().port());
    let outcome = replay.try_run(&Transcript::parse(text));
    node.close();
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn replay_against_peer(role: Role, act: fn(&PeerOptions) -> Peer) {
    let node = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = options(&node.local_addr().unwrap().to_string());
    let replay = Replay::against_peer(role, node);
    let has_acted = Arc::clone(&replay.has_acted);
    let peer = std::thread::spawn(move || {
        let peer = act(&options);
        has_acted.store(true, Ordering::SeqCst);
        peer
    });
    let connections = replay.run(&Transcript::parse(&recording()));
    let peer = peer.join().unwrap();
    drop((connections, peer));
}

#[test]
fn todays_node_answers_the_recorded_peers_as_the_recorded_node_did() {
    with_one_stream(|_| {
        replay_against_node(&recording());
    });
}

#[test]
fn todays_owner_publishes_at_the_recorded_node_and_serves_the_recorded_reader() {
    with_one_stream(|_| replay_against_peer(Role::Owner, act_as_owner));
}

#[test]
fn todays_reader_finds_and_reads_the_recorded_owners_tensor() {
    with_one_stream(|_| replay_against_peer(Role::Reader, act_as_reader));
}

#[test]
fn a_replay_notices_a_changed_message() {
    with_one_stream(|_| {
        // The node is told other `meta` than the recording has in its answers.
        let changed = recording().replacen("6e 6f 74 65", "6e 6f 70 65", 1);
        let (node, transcript) = (start_node(), Transcript::parse(&changed));
        let mut replay = Replay::against_node(node.local_address().port());
        replay.patience = SHORT_TIMEOUT;
        let outcome = replay.try_run(&transcript);
        node.close();
        assert!(changed != recording() && outcome.is_err());
    });
}

/// Only `make freeze` keeps it.
#[test]
fn a_new_recording_can_be_made_and_replayed() {
    with_one_stream(|_| {
        let text = record::conversation();
        replay_against_node(&text);
        if std::env::var_os("FREEZE").is_some() {
            std::fs::write(RECORDING, text).unwrap();
        }
    });
}
