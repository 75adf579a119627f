//! What `publish` and `put` start from: a checkpoint's files, checked and mapped, as keys and views.

use std::{
    path::PathBuf,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use signal_hook::{
    consts::{SIGINT, SIGIO, SIGTERM},
    iterator::Signals,
};
use tensorwire::{DType, Peer, View};

use super::{
    folder::{self, ModelFile},
    source::{self, Source},
};
use crate::{
    checkpoint::manifest::{self, Manifest, Mark},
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
    /// Tensors and parts, and last the manifest.
    pub offers: Vec<(String, View)>,
    /// The size of each tensor.
    tensor_sizes: Vec<u64>,
    sources: Vec<Source>,
    signals: Receiver<i32>,
}

impl Input {
    /// From here on, SIGINT and SIGTERM are left to [`Self::watch`].
    pub fn open(args: &Args, is_lasting: bool) -> Result<Input> {
        let signal_failure = |error| Failure::io("handle signals", error);
        // A lease announces a writer with SIGIO, which ends a process that does not handle it.
        let mut handled = Signals::new([SIGIO]).map_err(signal_failure)?;
        source::explain_bus_errors().map_err(signal_failure)?;

        let (model, prefix) = (folder::find(&args.path)?, &args.prefix);
        let mut options = args.connection.options()?;
        options.listen = args.listen.clone();
        options.advertise = args.advertise.clone();
        // Copies can take minutes, so every file and the node are checked before any is made.
        let peer = Peer::connect(&options)?;
        let mark = Mark { publisher: peer.id().get(), prefix_bytes: prefix.len(), is_lasting };
        let (mut files, mut offers, mut tensor_sizes, mut sources) = (vec![], vec![], vec![], vec![]);
        for ModelFile { description, opened } in model.files {
            if let Some(opened) = opened {
                let (_, segments) = description.segments(prefix, files.len())?;
                if segments.iter().any(|segment| !segment.is_part && manifest::is_reserved(&segment.key)) {
                    return Err(Exit::Usage.because(format!(
                        "keys under {} are reserved; choose another --prefix",
                        manifest::RESERVED_PREFIX
                    )));
                }
                let (source, mut start) = (opened.map(args.assume_unchanged)?, description.head.len());
                for segment in segments {
                    offers.push((segment.key, source.view(start, &segment.entry)?));
                    tensor_sizes.extend((!segment.is_part).then_some(segment.entry.len_bytes));
                    start += segment.entry.len_bytes as usize;
                }
                sources.push(source);
            }
            files.push(description);
        }
        let manifest = Manifest { mark, is_folder: model.is_folder, files }.encode()?;
        let manifest_shape = [manifest.len() as u64];
        offers.push((manifest::key(prefix), View::from_bytes(manifest, DType::U8, &manifest_shape)?));

        for signal in [SIGINT, SIGTERM] {
            handled.add_signal(signal).map_err(signal_failure)?;
        }
        let (sender, signals) = mpsc::channel();
        thread::spawn(move || handled.forever().try_for_each(|signal| sender.send(signal)));
        Ok(Input { peer, mark, offers, tensor_sizes, sources, signals })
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

    /// "3 tensors (1.50 MiB)".
    pub fn summary(&self) -> String {
        format!(
            "{} ({})",
            units::count(self.tensor_sizes.len(), "tensor"),
            units::size(self.tensor_sizes.iter().sum())
        )
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        // Revoke first: a writer that waits on a lease goes ahead as soon as the sources drop.
        self.peer.close();
    }
}
