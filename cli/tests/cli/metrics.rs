//! `serve --metrics`.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use rustix::process::Signal;
use tensorwire::{DType, FetchOptions, Peer, PeerOptions, PutOptions, ReserveOptions, Transport, View};

use crate::processes::{BINARY, Running, TOKEN, isolated, run, wait_until};

struct Scraped {
    node: Running,
    address: String,
    metrics: String,
}

impl Scraped {
    fn start(options: &[&str]) -> Scraped {
        let mut serve = isolated(BINARY);
        serve.args(["serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]).args(options);
        let (node, address) = Running::until_ready(&mut serve, "listening on ");
        let metrics = node.next_line().strip_prefix("metrics on ").unwrap().into();
        Scraped { node, address, metrics }
    }

    /// Empty if the connection was dropped.
    fn ask(&self, request: &[u8]) -> String {
        let (mut client, mut answer) = (TcpStream::connect(&self.metrics).unwrap(), String::new());
        let _ = client.write_all(request).and_then(|()| client.read_to_string(&mut answer));
        answer
    }

    #[track_caller]
    fn await_lines(&self, lines: &[&str]) -> String {
        let mut page = String::new();
        wait_until(&format!("the page has {lines:?}"), || {
            page = self.ask(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n");
            lines.iter().all(|line| page.contains(&format!("\ntensorwire_{line}\n")))
        });
        assert!(page.starts_with("HTTP/1.1 200 OK\r\n") && page.ends_with("# EOF\n"), "{page}");
        page
    }
}

#[test]
fn each_node_reports_its_own_figures_with_or_without_its_leader() {
    let leader = Scraped::start(&["--store", "0"]);
    let joined =
        Scraped::start(&["--join", &leader.address, "--resource", "fpga=2", "--label", r#"note="a\"}\\""#]);
    let options = PeerOptions::default().address(&joined.address).token(TOKEN).transports([Transport::Tcp]);
    let peer = Peer::connect(&options).unwrap();
    let view = View::from_bytes(vec![7; 128_000], DType::U8, &[128_000]).unwrap();
    peer.put([("secret", view)], &PutOptions::default()).unwrap();
    peer.get(["secret", "secret"], &FetchOptions::default()).unwrap();
    let _held = peer.reserve(&ReserveOptions::default().resources("fpga=0.5".parse().unwrap())).unwrap();

    let sent = r#"store_sent_bytes_total{transport="tcp"} 256000"#;
    let page = joined.await_lines(&[
        "listed 1",
        "leader 0",
        "peers 1",
        "store_values 1",
        "store_used_bytes 128000",
        sent,
        r#"store_pulled_bytes_total{transport="tcp"} 128000"#,
        r#"resource_size{resource="fpga"} 2.0"#,
        r#"resource_free{resource="fpga"} 1.5"#,
        r#"label{key="note",value="a\"}\\"} 1"#,
    ]);
    assert!(!page.contains("secret") && !page.contains("tensorwire_keys"), "{page}");
    leader.await_lines(&["leader 1", "nodes 2", "keys 1", "peers 0", "store_size_bytes 0"]);
    leader.node.end(Signal::KILL).fails(137, "");
    joined.await_lines(&["listed 0", sent]);
    joined.node.stop();
}

#[test]
fn other_requests_and_silent_clients_hold_up_no_scrape() {
    let node = Scraped::start(&[]);
    let _silent = TcpStream::connect(&node.metrics).unwrap();
    assert!(node.ask(b"GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert_eq!(node.ask(&[0xff; 100_000]), "");
    node.await_lines(&["listed 1"]);

    let serve =
        |metrics| run(isolated(BINARY).args(["serve", "--listen", "127.0.0.1:0", "--metrics", metrics]));
    serve(&node.metrics).fails(1, &node.metrics);
    serve("9100").fails(2, "HOST:PORT");
    node.node.stop();
}

#[test]
fn a_label_can_neither_end_its_line_nor_reorder_it() {
    let node = Scraped::start(&["--label", "note=\"a\u{2028}b\u{202e}é\""]);
    let page = node.await_lines(&[r#"label{key="note",value="a\\u{2028}b\\u{202e}é"} 1"#]);
    assert!(!page.contains(['\u{2028}', '\u{202e}']));
    run(isolated(BINARY).args(["serve", "--listen", "127.0.0.1:0", "--label", "note=\"a\nb 1\""]))
        .fails(2, "control");
    node.node.stop();
}
