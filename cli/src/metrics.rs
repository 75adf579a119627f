//! `serve --metrics`: the node's own figures over HTTP, for Prometheus.
//!
//! Scrapers have no token, so the page names no key, and clients get little time and memory.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, atomic::AtomicU64},
    thread,
    time::{Duration, Instant},
};

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use tensorwire::{Node, NodeInfo, Resources, TransportStats, printable};

use crate::failure::{Exit, Failure, Result};

/// Scrapes served at once. More wait in the kernel's backlog.
const THREADS: usize = 4;
const REQUEST_BYTES_MAX: usize = 8192;
/// A scraper's time for the whole request, and for each write of the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Well below the 10 s after which Prometheus gives up.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
/// After a failure to accept, such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Series<M> = Family<Vec<(&'static str, String)>, M>;

pub fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidInput => Exit::Usage.because(format!("--metrics {address:?} is not HOST:PORT")),
        _ => Failure::io(format_args!("listen for metrics on {address}"), cause),
    })
}

/// Answers scrapes until the process ends.
pub fn serve(listener: TcpListener, node: &Arc<Node>) -> Result<()> {
    let listener = Arc::new(listener);
    for _ in 0..THREADS {
        let (listener, node) = (Arc::clone(&listener), Arc::clone(node));
        let accept = move || {
            for client in listener.incoming() {
                match client.map(|client| answer(&client, &node)) {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => tracing::debug!(%error, "a scrape failed"),
                    Err(_) => thread::sleep(ACCEPT_PAUSE),
                }
            }
        };
        thread::Builder::new()
            .name("metrics".into())
            .spawn(accept)
            .map_err(|cause| Failure::io("start a thread", cause))?;
    }
    Ok(())
}

fn answer(mut client: &TcpStream, node: &Node) -> io::Result<()> {
    let head = read_head(client)?;
    let mut words = head.split([' ', '?']);
    let (status, kind, body) = match (words.next(), words.next()) {
        (Some("GET"), Some("/metrics")) => ("200 OK", OPEN_METRICS, page(node)),
        _ => ("404 Not Found", "text/plain", "GET /metrics is all that there is\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    client.write_all((head + &body).as_bytes())
}

fn read_head(mut client: &TcpStream) -> io::Result<String> {
    let (started, mut head, mut len) = (Instant::now(), [0; REQUEST_BYTES_MAX], 0);
    while !head[..len].windows(4).any(|window| window == b"\r\n\r\n") {
        // A time of zero is an error, and a full buffer reads nothing.
        client.set_read_timeout(Some(CLIENT_TIMEOUT.saturating_sub(started.elapsed())))?;
        match client.read(&mut head[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            more => len += more,
        }
    }
    Ok(String::from_utf8_lossy(&head[..len]).into_owned())
}

fn page(node: &Node) -> String {
    let mut registry = Registry::with_prefix("tensorwire");
    let nodes = node.nodes(LEADER_PATIENCE).unwrap_or_default();
    let own = nodes.iter().find(|info| info.id == node.id());
    gauge(&mut registry, "listed", "1 if the leader answers and lists this node", own.is_some().into());
    if let Some(own) = own {
        describe(&mut registry, own, nodes.len());
    }
    if let Ok(stats) = node.store_stats() {
        gauge(&mut registry, "store_links", "Links between the store and peers", stats.links);
        let mut count = |name, help, bytes: fn(&TransportStats) -> u64| {
            let series = Series::<Counter>::default();
            for moved in &stats.transports {
                series.get_or_create(&vec![("transport", moved.transport.to_string())]).inc_by(bytes(moved));
            }
            registry.register(name, help, series);
        };
        count("store_sent_bytes", "Bytes that the store has granted to readers", |moved| moved.sent_bytes);
        count("store_pulled_bytes", "Bytes that the store has read from writers", |moved| {
            moved.received_bytes
        });
    }
    let mut page = String::new();
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

fn gauge(registry: &mut Registry, name: &str, help: &str, value: u64) {
    registry.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
}

/// Only the leader reports what concerns the whole cluster, so that sums over nodes are right.
fn describe(registry: &mut Registry, node: &NodeInfo, nodes: usize) {
    let cluster =
        [("nodes", "Live nodes of the cluster", nodes as u64), ("keys", "Keys in the cluster", node.keys)];
    let own = [
        ("leader", "1 if this node holds the directory", node.leader.into()),
        ("peers", "Peers that have connected to this node", node.peers),
        ("store_values", "Values in the store", node.values),
        ("store_size_bytes", "The store's memory", node.store_bytes),
        ("store_used_bytes", "What values and slots take of the store's memory", node.store_used_bytes),
        ("spill_size_bytes", "The store's room on disk", node.spill_bytes),
        ("spill_used_bytes", "What values take of the store's room on disk", node.spill_used_bytes),
    ];
    for (name, help, value) in own.into_iter().chain(cluster.into_iter().filter(|_| node.leader)) {
        gauge(registry, name, help, value);
    }

    let amounts = |resources: &Resources| {
        let series = Series::<Gauge<f64, AtomicU64>>::default();
        for (name, amount) in resources.iter() {
            series.get_or_create(&vec![("resource", name.into())]).set(amount);
        }
        series
    };
    registry.register("resource_size", "The node's total of a resource", amounts(&node.resources));
    registry.register("resource_free", "What reservations leave of a resource", amounts(&node.free));
    let labels = Series::<Gauge>::default();
    for (key, value) in node.labels.iter() {
        labels.get_or_create(&vec![("key", key.into()), ("value", printable(value).into())]).set(1);
    }
    registry.register("label", "1 for each label of the node", labels);
}
