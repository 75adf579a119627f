//! `tensorwire nodes`: lists the nodes and the use of their stores.

use serde_json::json;
use tensorwire::NodeInfo;

use crate::{connection::Connection, failure::Result, terminal, units};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    let nodes = args.connection.connect()?.nodes()?;
    if args.json {
        return terminal::print_json(&nodes.iter().map(to_json).collect());
    }
    let titles = ["ID", "ADDRESS", "HOST", "ROLE", "PEERS", "KEYS", "VALUES", "STORE", "SPILL"];
    terminal::print_table(titles, nodes.into_iter().map(to_row))
}

fn to_json(node: &NodeInfo) -> serde_json::Value {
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
    })
}

fn to_row(node: NodeInfo) -> [String; 9] {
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
    ]
}
