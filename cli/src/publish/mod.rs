//! `tensorwire publish`: offers each tensor of a checkpoint as a key, straight from its file.

mod folder;
mod source;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use signal_hook::{
    consts::{SIGINT, SIGIO, SIGTERM},
    iterator::Signals,
};
use tensorwire::{DType, ErrorKind, OfferOptions, Peer, View, limits::BATCH_KEYS_MAX};

use self::{folder::Model, source::Source};
use crate::{
    checkpoint::manifest::{self, Manifest, ManifestFile, Mark},
    connection::Connection,
    failure::{Exit, Failure, Result},
    terminal, units,
};

/// How often the files are checked for changes that no lease announces.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file, a model folder, or a model's index file
    path: PathBuf,
    /// Put before each tensor's name to make its key, such as m/
    #[arg(long, default_value = "", hide_default_value = true)]
    prefix: String,
    /// The version of every key, such as a training step
    #[arg(long, value_name = "N", default_value_t = 0)]
    version: u64,
    /// Never copy a file that cannot be guarded against writers: you promise that there are none
    #[arg(long)]
    assume_unchanged: bool,
    /// Where to listen for readers [default: the interface that reaches the node, any port]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The address that readers dial, where it is not the bound one
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    let signal_failure = |error| Failure::io("handle signals", error);
    // A lease announces a writer with SIGIO, which ends a process that does not handle it.
    let mut signals = Signals::new([SIGIO]).map_err(signal_failure)?;
    source::explain_bus_errors().map_err(signal_failure)?;

    let model = folder::find(&args.path)?;
    let mut options = args.connection.options()?;
    options.listen = args.listen.clone();
    options.advertise = args.advertise.clone();
    // Copies can take minutes, so every file and the node are checked before any is made.
    let opened = model.shards.iter().map(|shard| source::open(&shard.location));
    let opened = opened.collect::<Result<Vec<_>>>()?;
    check_names(&model, &opened, &args.prefix)?;
    let peer = Peer::connect(&options)?;
    let sources = opened.into_iter().map(|file| file.map(args.assume_unchanged));
    let sources = sources.collect::<Result<Vec<_>>>()?;

    for signal in [SIGINT, SIGTERM] {
        signals.add_signal(signal).map_err(signal_failure)?;
    }
    let (sender, received) = mpsc::channel();
    thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));

    let outcome = offer(&peer, model, &sources, args).and_then(|()| {
        loop {
            match received.recv_timeout(WATCH_INTERVAL) {
                Ok(SIGIO) | Err(RecvTimeoutError::Timeout) => {
                    sources.iter().try_for_each(Source::check_unchanged)?;
                }
                _ => return Ok(()),
            }
        }
    });
    // Revoke first: a writer that waits on a lease goes ahead as soon as the sources drop.
    peer.close();
    outcome
}

fn check_names(model: &Model, files: &[source::Opened], prefix: &str) -> Result<()> {
    let mut homes = HashMap::new();
    for (shard, file) in model.shards.iter().zip(files) {
        for tensor in &file.header.tensors {
            let name = tensor.name.as_str();
            if let Some(first) = homes.insert(name, &shard.path) {
                let reason = format!("tensor {name:?} is also in {first}; publish one file");
                return Err(Failure::bad_input(&shard.location, reason));
            }
            if manifest::is_reserved(&format!("{prefix}{name}")) {
                return Err(Exit::Usage.because(format!(
                    "keys under {} are reserved; choose another --prefix",
                    manifest::RESERVED_PREFIX
                )));
            }
        }
        if let Some(name) = shard.indexed.iter().find(|name| homes.get(name.as_str()) != Some(&&shard.path)) {
            let reason = format!("the index places tensor {name:?} in this file, which lacks it");
            return Err(Failure::bad_input(&shard.location, reason));
        }
    }
    Ok(())
}

/// Publishes the tensors, then the manifest, and prints the ready line.
fn offer(peer: &Peer, model: Model, sources: &[Source], args: &Args) -> Result<()> {
    let Args { prefix, version, .. } = args;
    let mark = Mark { publisher: peer.id().get(), prefix_bytes: prefix.len() };
    let mut files = model.small_files;
    let mut batch = Vec::new();
    for (shard, source) in model.shards.into_iter().zip(sources) {
        let head = source.head().to_vec();
        files.push(ManifestFile { path: shard.path, is_safetensors: true, head });
        let views = source.views()?.into_iter();
        batch.extend(views.map(|(name, view)| (format!("{prefix}{name}"), view)));
    }
    let manifest = Manifest { mark, is_folder: model.is_folder, files }.encode()?;
    let manifest_shape = [manifest.len() as u64];
    let manifest = [(manifest::key(prefix), View::from_bytes(manifest, DType::U8, &manifest_shape)?)];

    sources.iter().try_for_each(Source::check_unchanged)?;
    let options = OfferOptions::default().version(*version).meta(mark.to_meta());
    for offers in batch.chunks(BATCH_KEYS_MAX).chain([&manifest[..]]) {
        peer.publish(offers.iter().cloned(), &options).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists | ErrorKind::Mismatch => Exit::Other.because(format!(
                "{prefix:?} is already in use at version {version}; choose another --prefix or \
                 --version, or stop its publisher ({error})"
            )),
            _ => error.into(),
        })?;
    }
    terminal::print([format!(
        "published {} ({}) under {prefix:?}, version {version}; serving until interrupted",
        units::count(batch.len(), "tensor"),
        units::size(batch.iter().map(|(_, view)| view.len_bytes()).sum()),
    )])
}
