//! `tensorwire nodes`: lists the nodes.

use serde_json::json;
use tensorwire::NodeInfo;

use crate::{connection::Connection, failure::Result, terminal};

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
    let titles = ["ID", "ADDRESS", "HOST", "ROLE", "PEERS", "KEYS"];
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
    })
}

fn to_row(node: NodeInfo) -> [String; 6] {
    [
        node.id.to_string(),
        node.address,
        node.host,
        if node.leader { "leader" } else { "follower" }.into(),
        node.peers.to_string(),
        node.keys.to_string(),
    ]
}
