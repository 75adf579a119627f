//! `top` and `ops`, and how `serve` ends.

use std::{fs, net::TcpListener};

use rustix::process::Signal;
use serde_json::{Value, json};
use tensorwire::{DType, ErrorKind, FetchOptions, OfferOptions, Peer, PeerOptions, PutOptions, View};

use crate::{
    files,
    processes::{BINARY, Cluster, DEADLINE, Running, TOKEN, run, wait_until},
};

const HOSTILE: &str = "a\u{1b}[2J\n\u{9b}\u{202e}é";
const ESCAPED: &str = r"a\u{1b}[2J\n\u{9b}\u{202e}é";

fn bytes(len: usize) -> View {
    View::from_bytes(vec![7; len], DType::U8, &[len as u64]).unwrap()
}

fn waiting() -> FetchOptions {
    FetchOptions::default().wait(DEADLINE)
}

fn entry<'a>(list: &'a Value, field: &str, value: impl Into<Value>) -> &'a Value {
    let value = value.into();
    let found = list.as_array().unwrap().iter().find(|entry| entry[field] == value);
    found.unwrap_or_else(|| panic!("no {field} is {value} in {list}"))
}

#[test]
fn ops_shows_who_waits_for_a_frozen_process_and_for_a_late_rank() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/");
    let options = PeerOptions::default().address(&cluster.address).token(TOKEN).stall_timeout(DEADLINE);
    let peers = [(); 2].map(|()| Peer::connect(&options).unwrap());
    let joining = [0, 1].map(|rank| peers[rank].group_async(HOSTILE, rank as u32, 2, DEADLINE).unwrap());
    let [early, _late] = joining.map(|(group, joined)| joined.result().map(|_| group).unwrap());
    let _ops = [early.barrier_async().unwrap(), peers[0].get_async([HOSTILE], &waiting()).unwrap()];

    let ops = cluster.run("ops --json --timeout 60").json();
    let barrier = entry(&ops, "verb", "barrier");
    let facts = json!([barrier["group"], barrier["ranks"], barrier["peers"], barrier["pid"]]);
    assert_eq!(facts, json!([HOSTILE, [1], [peers[1].id().to_string()], std::process::id()]));
    assert_eq!(entry(&ops, "key", HOSTILE)["waits_for"], "offer");
    assert_eq!(cluster.run("ops --json --older-than 3600").json(), json!([]));

    publisher.freeze();
    let fetch = peers[1].get_async(["m/head"], &waiting()).unwrap();
    let (frozen, mut shown) = (format!("(tensorwire[{}] on ", publisher.id()), None);
    wait_until("the fetch shows", || {
        let table = &shown.insert(cluster.run("ops --timeout 0.5")).stdout;
        table.lines().any(|row| row.contains("m/head") && row.contains(&frozen)) && table.lines().count() == 4
    });
    let shown = shown.unwrap().succeeds();
    assert!(shown.stderr.contains(&frozen) && shown.stderr.contains("does not answer"), "{shown:?}");
    assert!(
        shown.stdout.contains(&format!("{ESCAPED} as rank 0")) && shown.stdout.contains("rank 1 ("),
        "{shown:?}"
    );
    assert!(!shown.stdout.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    publisher.signal(Signal::CONT);
    fetch.result().unwrap();
    publisher.stop();
}

#[test]
fn top_gives_each_peers_bytes_once_as_json_and_live_with_rates() {
    let cluster = Cluster::start();
    let (owner, reader) = (cluster.peer(), cluster.peer());
    owner.publish([("w", bytes(1 << 20))], &OfferOptions::default()).unwrap();
    reader.get(["w"], &waiting()).unwrap();
    let _waiting = reader.get_async([HOSTILE], &waiting()).unwrap();

    let top = cluster.run("top --json --timeout 60").json();
    let [sent, received] = [&owner, &reader].map(|peer| entry(&top["peers"], "id", peer.id().to_string()));
    assert_eq!(sent["transports"]["shm"], json!({ "sent_bytes": 1 << 20, "received_bytes": 0 }));
    assert_eq!(received["transports"]["shm"]["received_bytes"], 1 << 20);
    let facts = json!([top["nodes"][0]["keys"], sent["offers"], received["ops"], top["ops"][0]["key"]]);
    assert_eq!(facts, json!([1, 1, 1, HOSTILE]));
    assert_eq!(entry(&top["peers"], "store", true)["program"], "tensorwire");
    let frame = cluster.run("top --once --timeout 60").succeeds().stdout;
    assert!(frame.starts_with("1 node, 3 peers (0 not answering), 1 key, 1 op in flight\n"), "{frame}");
    assert!(frame.contains("1.00 MiB") && frame.contains(ESCAPED) && !frame.contains('\u{1b}'), "{frame}");

    let live = cluster.spawn("top --interval 0.1");
    wait_until("the reader has a rate", || {
        reader.get(["w"], &waiting()).unwrap();
        let line = live.next_line();
        line.starts_with(&reader.id().to_string())
            && line.matches("B/s").count() == 2
            && line.matches(" 0 B/s").count() == 1
    });
    live.end(Signal::TERM).succeeds();
    cluster.run("top --interval 0").fails(2, "--interval");
}

#[test]
fn top_redraws_a_terminal_within_its_size() {
    let cluster = Cluster::start();
    let peer = cluster.peer();
    let _ops: Vec<_> = (0..30).map(|_| peer.get_async([HOSTILE], &waiting()).unwrap()).collect();
    let mut script = cluster.program("script");
    let command = r#"stty rows 16 cols 150; "$BINARY" top --interval 0.1 --timeout 60 &
        until [ "$(grep -c 'in flight' screen)" -ge 3 ]; do sleep 0.1; done; kill $!; wait $!"#;
    script.args(["--quiet", "--return", "--flush", "--command", command, "screen"]);
    run(script.env("BINARY", BINARY).env("SHELL", "/bin/sh")).succeeds();
    let screen = fs::read_to_string(cluster.path("screen")).unwrap();
    let frame = screen.split("\x1b[H").nth(1).unwrap().replace("\x1b[2K", "").replace("\x1b[J", "");
    assert!(
        frame.contains("30 ops in flight") && frame.contains(" fetch ") && !frame.contains('\x1b'),
        "{frame}"
    );
    assert!(frame.lines().count() == 15 && frame.lines().all(|line| line.chars().count() <= 150), "{frame}");
}

#[test]
fn a_node_that_gets_sigterm_leaves_the_cluster_frees_its_ports_and_exits_with_0() {
    let cluster = Cluster::start();
    let serve = format!(
        "serve --listen 127.0.0.1:0 --metrics 127.0.0.1:0 --join {} --store 1MiB --spill . --spill-size 8MiB",
        cluster.address
    );
    let (node, address) = Running::until_ready(&mut cluster.command(&serve), "listening on ");
    let (peer, options) = (cluster.peer(), PeerOptions::default().address(&address).token(TOKEN));
    let writer = Peer::connect(&options).unwrap();
    for key in ["spilled", "held"] {
        writer.put([(key, bytes(700_000))], &PutOptions::default()).unwrap();
    }
    let pinned = writer.pin(["held"], &waiting()).unwrap();
    let blocked =
        writer.put_async([("next", bytes(700_000))], &PutOptions::default().wait(DEADLINE)).unwrap();
    let _silent = std::net::TcpStream::connect(&address).unwrap();

    assert_eq!(node.end(Signal::TERM).succeeds().stderr, "");
    let kind = blocked.result().unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::PeerLost | ErrorKind::Unavailable), "{kind:?}");
    assert_eq!(pinned[0].view().to_vec(), vec![7; 700_000]);
    assert_eq!((peer.nodes().unwrap().len(), peer.list("").unwrap().len()), (1, 0));
    assert_eq!(cluster.names("."), [""; 0]);
    TcpListener::bind(&address).unwrap();
}
