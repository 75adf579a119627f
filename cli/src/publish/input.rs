//! What `publish` and `put` start from: a checkpoint's files, checked and mapped, as keys and views.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use signal_hook::{
    consts::{SIGINT, SIGIO, SIGTERM},
    iterator::Signals,
};
use tensorwire::{DType, Peer, Stat, View};

use super::{
    folder::{self, Model},
    source::{self, Source},
};
use crate::{
    checkpoint::manifest::{self, Manifest, ManifestFile, Mark},
    connection::Connection,
    failure::{Exit, Failure, Result},
    units,
};

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file, a model folder, or a model's index file
    path: PathBuf,
    /// Put before each tensor's name to make its key, such as m/
    #[arg(long, default_value = "", hide_default_value = true)]
    pub prefix: String,
    /// The version of every key, such as a training step
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub version: u64,
    /// Never copy a file that cannot be guarded against writers: you promise that there are none
    #[arg(long)]
    assume_unchanged: bool,
    /// Where to listen for tcp readers, a store among them [default: the interface that reaches the node, any port]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The address that readers dial, where it is not the bound one
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub struct Input {
    pub peer: Peer,
    pub mark: Mark,
    pub tensors: Vec<(String, View)>,
    pub manifest: (String, View),
    sources: Vec<Source>,
    signals: Receiver<i32>,
}

impl Input {
    /// From here on, SIGINT and SIGTERM are left to [`Self::watch`].
    pub fn open(args: &Args) -> Result<Input> {
        let signal_failure = |error| Failure::io("handle signals", error);
        // A lease announces a writer with SIGIO, which ends a process that does not handle it.
        let mut handled = Signals::new([SIGIO]).map_err(signal_failure)?;
        source::explain_bus_errors().map_err(signal_failure)?;

        let (model, prefix) = (folder::find(&args.path)?, &args.prefix);
        let mut options = args.connection.options()?;
        options.listen = args.listen.clone();
        options.advertise = args.advertise.clone();
        // Copies can take minutes, so every file and the node are checked before any is made.
        let opened = model.shards.iter().map(|shard| source::open(&shard.location));
        let opened = opened.collect::<Result<Vec<_>>>()?;
        check_names(&model, &opened, prefix)?;
        let peer = Peer::connect(&options)?;
        let sources = opened.into_iter().map(|file| file.map(args.assume_unchanged));
        let sources = sources.collect::<Result<Vec<_>>>()?;

        let mark = Mark { publisher: peer.id().get(), prefix_bytes: prefix.len() };
        let (mut files, mut tensors) = (model.small_files, Vec::new());
        for (shard, source) in model.shards.into_iter().zip(&sources) {
            let head = source.head().to_vec();
            files.push(ManifestFile { path: shard.path, is_safetensors: true, head });
            let views = source.views()?.into_iter();
            tensors.extend(views.map(|(name, view)| (format!("{prefix}{name}"), view)));
        }
        let manifest = Manifest { mark, is_folder: model.is_folder, files }.encode()?;
        let manifest_shape = [manifest.len() as u64];
        let manifest = (manifest::key(prefix), View::from_bytes(manifest, DType::U8, &manifest_shape)?);

        for signal in [SIGINT, SIGTERM] {
            handled.add_signal(signal).map_err(signal_failure)?;
        }
        let (sender, signals) = mpsc::channel();
        thread::spawn(move || handled.forever().try_for_each(|signal| sender.send(signal)));
        Ok(Input { peer, mark, tensors, manifest, sources, signals })
    }

    /// Waits up to `timeout`, and returns the signal if one asks the command to end.
    pub fn watch(&self, timeout: Duration) -> Result<Option<i32>> {
        match self.signals.recv_timeout(timeout) {
            Ok(SIGIO) | Err(_) => self.check_unchanged().map(|()| None),
            Ok(signal) => Ok(Some(signal)),
        }
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.sources.iter().try_for_each(Source::check_unchanged)
    }

    pub fn has_marked(&self, stat: &Stat) -> bool {
        Mark::from_meta(&stat.meta) == Some(self.mark)
    }

    /// Of the tensors.
    pub fn len_bytes(&self) -> u64 {
        self.tensors.iter().map(|(_, view)| view.len_bytes()).sum()
    }

    /// "3 tensors (1.50 MiB)".
    pub fn summary(&self) -> String {
        format!("{} ({})", units::count(self.tensors.len(), "tensor"), units::size(self.len_bytes()))
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        // Revoke first: a writer that waits on a lease goes ahead as soon as the sources drop.
        self.peer.close();
    }
}

fn check_names(model: &Model, files: &[source::Opened], prefix: &str) -> Result<()> {
    let mut homes = HashMap::new();
    for (shard, file) in model.shards.iter().zip(files) {
        for tensor in &file.header.tensors {
            let name = tensor.name.as_str();
            if let Some(first) = homes.insert(name, &shard.path) {
                let reason = format!("tensor {name:?} is also in {first}; name one file");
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
