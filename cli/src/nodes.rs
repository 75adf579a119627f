//! `tensorwire nodes`: lists the nodes, with their labels, resources and stores.

use serde_json::{Value, json};
use tensorwire::{Labels, NodeInfo, Selector};

use crate::{connection::Connection, failure::Result, terminal, units};

pub const TITLES: [&str; 11] =
    ["ID", "ADDRESS", "HOST", "ROLE", "PEERS", "KEYS", "VALUES", "STORE", "SPILL", "FREE", "LABELS"];

#[derive(clap::Args)]
pub struct Args {
    /// Only nodes whose labels match, as in 'gpu in (A100,H100),!spot'; may be repeated
    #[arg(long, value_name = "SELECTOR")]
    select: Vec<Selector>,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    let mut nodes = args.connection.connect()?.nodes()?;
    nodes.retain(|node| args.select.iter().all(|selector| selector.matches(&node.labels)));
    if args.json {
        return terminal::print_json(&nodes.iter().map(to_json).collect());
    }
    terminal::print_table(TITLES, nodes.into_iter().map(to_row))
}

pub fn to_json(node: &NodeInfo) -> Value {
    json!({
        "id": node.id.to_string(),
        "address": node.address,
        "host": node.host,
        "leader": node.leader,
        "peers": node.peers,
        "keys": node.keys,
        "values": node.values,
        "store_bytes": node.store_bytes,
        "store_used_bytes": node.store_used_bytes,
        "spill_bytes": node.spill_bytes,
        "spill_used_bytes": node.spill_used_bytes,
        "labels": Value::from_iter(node.labels.iter()),
        "resources": Value::from_iter(node.resources.iter()),
        "free": Value::from_iter(node.free.iter()),
    })
}

pub fn to_row(node: NodeInfo) -> [String; 11] {
    let free = node.resources.iter().map(|(name, total)| format!("{name}={}/{total}", node.free.get(name)));
    // The labels of the id and the host have columns of their own.
    let labels =
        node.labels.iter().filter(|(key, _)| !["tensorwire/node-id", "tensorwire/host"].contains(key));
    [
        node.id.to_string(),
        node.address,
        node.host,
        if node.leader { "leader" } else { "follower" }.into(),
        node.peers.to_string(),
        node.keys.to_string(),
        node.values.to_string(),
        units::usage(node.store_used_bytes, node.store_bytes),
        units::usage(node.spill_used_bytes, node.spill_bytes),
        free.collect::<Vec<_>>().join(","),
        Labels::new(labels).unwrap_or_default().to_string(),
    ]
}
