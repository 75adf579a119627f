//! `tensorwire fetch`: writes the tensors under a prefix to a safetensors file or a model folder.
//!
//! `select` decides which keys and version, `layout` which files they make, `transfer` moves the
//! bytes and `output` makes the result appear whole or not at all.

mod layout;
mod output;
mod reader;
mod select;
mod staging;
mod transfer;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use serde_json::json;

pub use self::select::{is_whole, stat_all};
use self::{
    layout::{Layout, PlannedFile},
    output::Output,
    reader::Reader,
    select::{Query, Selection},
    transfer::Transfer,
};
use crate::{
    connection::Connection,
    failure::{Exit, Result},
    terminal, units,
};

/// How often a fetch starts afresh because the keys changed under it, the first time included.
const ATTEMPTS_MAX: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The file or folder to write; it appears whole or not at all
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    #[command(flatten)]
    query: Query,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    output::clean_up_on_signals()?;
    output::check_parent(&args.output)?;
    let peer = args.connection.connect()?;
    for _ in 0..ATTEMPTS_MAX {
        let mut reader = Reader::new(&peer);
        let selection = select::wait(&peer, &args.query, &mut reader)?;
        let layout = Layout::new(&selection, &args.output)?;
        let mut output = Output::new(&layout)?;
        let files = layout.files.iter().map(|file| output.create(file));
        let mut files = files.collect::<Result<Vec<_>>>()?;

        let mut transfer = Transfer::new(&mut reader);
        let started = Instant::now();
        let progress =
            terminal::progress(layout.files.iter().map(PlannedFile::len_bytes).fold(0, u64::saturating_add));
        let copied = layout.files.iter().zip(&mut files).try_for_each(|(planned, file)| {
            file.write(&planned.head)?;
            progress.inc(planned.head.len() as u64);
            transfer.run(&planned.tensors, file, &progress)
        });
        let elapsed = started.elapsed();
        drop(progress);

        let stands = match copied {
            Ok(()) => selection.still_stands(&peer, &args.query.prefix)?,
            // A checkpoint that is put again may have other keys or shapes.
            Err(lost)
                if lost.exit == Exit::SourceLost
                    && selection.still_stands(&peer, &args.query.prefix).is_ok_and(|stands| !stands) =>
            {
                false
            }
            Err(failure) => return Err(failure),
        };
        if stands {
            output.commit(files)?;
            return report(args, &selection, &layout, &reader, elapsed);
        }
        terminal::remark("warning", "the keys changed during the transfer, which is discarded");
    }
    Err(Exit::SourceLost.because(format!("the keys under {:?} keep changing", args.query.prefix)))
}

fn report(
    args: &Args,
    selection: &Selection,
    layout: &Layout,
    reader: &Reader,
    elapsed: Duration,
) -> Result<()> {
    let tensors = selection.tensors().count();
    let len_bytes = selection.len_bytes();
    let transports: Vec<_> = reader.transports().map(|transport| transport.name()).collect();
    let output = layout.target.to_string_lossy();
    if args.json {
        return terminal::print_json(&json!({
            "output": output,
            "tensors": tensors,
            "bytes": len_bytes,
            "version": selection.version,
            "transports": transports,
            "seconds": elapsed.as_secs_f64(),
        }));
    }
    terminal::print([format!(
        "fetched {} ({}, {}) over {} in {:.2} s ({}) to {}",
        units::count(tensors, "tensor"),
        units::size(len_bytes),
        selection.version.map_or("mixed versions".into(), |version| format!("version {version}")),
        if transports.is_empty() { "no transport".into() } else { transports.join(" and ") },
        elapsed.as_secs_f64(),
        units::rate(len_bytes, elapsed),
        terminal::escape(&output),
    )])
}
