//! `tensorwire ls`: lists the keys under a prefix.

use serde_json::json;
use tensorwire::Stat;

use crate::{
    checkpoint::{
        manifest::{self, RESERVED_PREFIX},
        prefix::{self, Fit},
    },
    connection::Connection,
    failure::Result,
    terminal, units,
};

#[derive(clap::Args)]
pub struct Args {
    /// List only the keys under this, or if there are none, those that begin with it
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
    /// Include the manifests and other bookkeeping under .tensorwire/
    #[arg(short, long)]
    all: bool,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    let (peer, prefix) = (args.connection.connect()?, &args.prefix);
    let mut listing = peer.list(prefix)?;
    if args.all && !manifest::is_reserved(prefix) && RESERVED_PREFIX.starts_with(prefix) {
        listing.extend(peer.list(RESERVED_PREFIX)?);
        listing.sort_by(|a, b| a.key.cmp(&b.key));
    }
    let judged = prefix::judge(prefix, listing);
    let is_named = judged.iter().any(|(fit, _)| *fit == Fit::Whole);
    let (others, shown): (Vec<_>, Vec<_>) =
        judged.into_iter().partition(|(fit, _)| is_named && *fit == Fit::Other);
    if let Some(note) = prefix::passed_over(prefix, &others) {
        terminal::remark("note", note);
    }
    let listing: Vec<_> = shown.into_iter().map(|(_, stat)| stat).collect();
    if args.json {
        return terminal::print_json(&listing.iter().map(to_json).collect());
    }
    if listing.is_empty() {
        return Ok(());
    }
    let titles = ["KEY", "DTYPE", "SHAPE", "SIZE", "VERSION", "SOURCES", "STATE"];
    terminal::print_table(titles, listing.iter().map(to_row))?;
    let stored: Vec<_> = listing.iter().filter(|stat| stat.stored).map(|stat| stat.len_bytes).collect();
    if !stored.is_empty() {
        let len_bytes = stored.iter().copied().fold(0, u64::saturating_add);
        terminal::remark(
            "stored",
            format!("{}, {}", units::count(stored.len(), "key"), units::size(len_bytes)),
        );
    }
    Ok(())
}

fn to_json(stat: &Stat) -> serde_json::Value {
    json!({
        "key": &*stat.key,
        "dtype": stat.dtype.to_string(),
        "shape": stat.shape,
        "raw": stat.raw,
        "bytes": stat.len_bytes,
        "version": stat.version,
        "versions": stat.versions,
        "complete": stat.complete,
        "sent": stat.sent,
        "stored": stat.stored,
        "sources": stat.sources,
        "meta_hex": stat.meta.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
    })
}

fn to_row(stat: &Stat) -> [String; 7] {
    let state = match (stat.complete, stat.sent) {
        (false, _) => "incomplete",
        (true, true) => "sent",
        (true, false) if stat.stored => "stored",
        (true, false) => "published",
    };
    [
        stat.key.to_string(),
        if stat.raw { "raw".into() } else { stat.dtype.to_string() },
        format!("{:?}", stat.shape),
        units::size(stat.len_bytes),
        stat.version.to_string(),
        stat.sources.to_string(),
        state.into(),
    ]
}
