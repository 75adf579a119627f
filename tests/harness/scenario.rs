//! Runs a test's body in a process of its own, once for each path that the bytes can take.
//!
//! Every scenario gets a node, a token, a clean environment and a time limit. It fails if it prints
//! anything, or leaves a file in its home, temporary or working folder.

use std::hash::{BuildHasher, RandomState};
use std::process::Command;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use tensorwire::{Receipt, TransportStats};

use super::process::Portable;
use super::*;

const TIME_LIMIT: Duration = Duration::from_secs(150);
const FULL_SIZE_TIME_LIMIT: Duration = Duration::from_secs(900);

/// How a large payload gets from its owner to a reader.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Path {
    /// `shm` out of a `Tensor`, which the reader maps.
    Mapped,
    /// `shm` out of ordinary memory, with `process_vm_readv`.
    Readv,
    /// `shm` out of ordinary memory, which the owner packs into the ring.
    Ring,
    Tcp,
    /// Only in the guest of `ci/rxe-vm`, so it is not among `ALL`.
    Rdma,
}

impl Path {
    pub const ALL: &[Path] = &[Path::Mapped, Path::Readv, Path::Ring, Path::Tcp];

    pub fn transport(self) -> Transport {
        match self {
            Path::Tcp => Transport::Tcp,
            Path::Rdma => Transport::Rdma,
            _ => Transport::Shm,
        }
    }
}

/// For behaviour that does not depend on how bytes move.
#[track_caller]
pub fn scenario(body: fn(&Site)) {
    on_paths(&[Path::Readv], body);
}

#[track_caller]
pub fn on_every_path(body: fn(&Site)) {
    on_paths_or_rdma(Path::ALL, body);
}

/// With `BLACK_BOX_RDMA` set, on `rdma` instead.
#[track_caller]
pub fn on_paths_or_rdma(paths: &[Path], body: fn(&Site)) {
    on_paths(if std::env::var_os("BLACK_BOX_RDMA").is_some() { &[Path::Rdma] } else { paths }, body);
}

#[track_caller]
pub fn on_paths(paths: &[Path], body: fn(&Site)) {
    configured(paths, &|_| (), body);
}

/// With more in the environment of the scenario and its children.
#[track_caller]
pub fn configured(paths: &[Path], configure: &dyn Fn(&mut Command), body: fn(&Site)) {
    run_together(paths, TIME_LIMIT, configure, body);
}

/// Every path, one at a time and one such test at a time, to bound the memory needed.
#[track_caller]
pub fn at_full_size(body: fn(&Site)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(|poison| poison.into_inner());
    for &path in Path::ALL {
        run_together(&[path], FULL_SIZE_TIME_LIMIT, &|_| (), body);
    }
}

#[track_caller]
fn run_together(paths: &[Path], limit: Duration, configure: &dyn Fn(&mut Command), body: fn(&Site)) {
    let folder = tempfile::tempdir().unwrap();
    let deadline = Instant::now() + limit;
    let launch = |&path: &Path| {
        // SAFETY: `body` is a function pointer, and the closure below receives the same type.
        let body = unsafe { Portable::new(body) };
        let configure = |command: &mut Command| {
            isolate(command, path, folder.path());
            configure(command);
        };
        Process::launch(configure, (path, body), |_, (path, body)| {
            let node = Node::start(&NodeOptions::default().lease(PATIENCE)).unwrap();
            let address = node.address().to_owned();
            body.get()(&Site { path, address });
        })
    };
    let processes: Vec<Process> = paths.iter().map(launch).collect();
    let mut failures = String::new();
    for (path, mut process) in paths.iter().zip(processes) {
        if let Err(failure) = process.verdict(deadline.saturating_duration_since(Instant::now())) {
            failures += &format!("\non path {path:?} the scenario {failure}");
        }
    }
    assert!(failures.is_empty(), "{failures}");
    let left: Vec<_> = std::fs::read_dir(&folder).unwrap().collect();
    assert!(left.is_empty(), "files were left behind: {left:?}");
}

/// A process with a scenario's token and environment, but with no node and no time limit.
pub fn spawn_isolated<A: Message>(folder: &std::path::Path, arguments: A, body: fn(&Pipe, A)) -> Process {
    Process::launch(|command| isolate(command, Path::Readv, folder), arguments, body)
}

fn isolate(command: &mut Command, path: Path, folder: &std::path::Path) {
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"TENSORWIRE_") {
            command.env_remove(name);
        }
    }
    let token = format!("{:016x}", RandomState::new().hash_one(0));
    command.env("TENSORWIRE_TOKEN", token).current_dir(folder);
    // So that `LARGE` takes the lanes.
    command.env("TENSORWIRE_TCP_INLINE", "1MiB");
    for name in ["HOME", "TMPDIR", "XDG_RUNTIME_DIR"] {
        command.env(name, folder);
    }
    if path == Path::Ring {
        command.env("TENSORWIRE_SHM_READV", "0");
    }
}

/// Port 0 on a loopback address that only this process uses. Once a node there is gone, no other
/// test can be given its port, nor be dialled by its peers.
pub fn private_address() -> String {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    format!("127.{}.{middle}.{low}:0", 128 | high)
}

/// Where a scenario's peers meet, and the path that their bytes should take.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Site {
    pub path: Path,
    pub address: String,
}

impl Site {
    /// The same path, at another node.
    pub fn at(&self, address: &str) -> Site {
        Site { path: self.path, address: address.to_owned() }
    }

    pub fn options(&self) -> PeerOptions {
        PeerOptions::default()
            .address(&self.address)
            .transports([self.path.transport()])
            .stall_timeout(PATIENCE)
    }

    #[track_caller]
    pub fn peer(&self) -> Peer {
        Peer::connect(&self.options()).unwrap()
    }

    #[track_caller]
    pub fn impatient_peer(&self) -> Peer {
        Peer::connect(&self.options().stall_timeout(SHORT_TIMEOUT)).unwrap()
    }

    pub fn peers<const N: usize>(&self) -> [Peer; N] {
        std::array::from_fn(|_| self.peer())
    }

    pub fn spawn(&self, body: fn(&Site, &Pipe)) -> Process {
        // SAFETY: `body` is a function pointer, and the closure below receives the same type.
        let body = unsafe { Portable::new(body) };
        self.spawn_with(body, |site, parent, body| body.get()(site, parent))
    }

    pub fn spawn_with<A: Message>(&self, arguments: A, body: fn(&Site, &Pipe, A)) -> Process {
        // SAFETY: `body` is a function pointer, and the closure below receives the same type.
        let arguments = (self.clone(), arguments, unsafe { Portable::new(body) });
        Process::launch(
            |_| (),
            arguments,
            |parent, (site, arguments, body)| body.get()(&site, parent, arguments),
        )
    }

    /// A process that has published version 0 of these keys and lengths, and waits for `finish`.
    /// Also returns its peer's id.
    #[track_caller]
    pub fn spawn_owner(&self, offers: &[(&str, usize)]) -> (Process, String) {
        self.spawn_sender(offers, &[])
    }

    /// [`Self::spawn_owner`] that also sends keys. Those cannot be read without its answer, on any path.
    #[track_caller]
    pub fn spawn_sender(&self, published: &[(&str, usize)], sent: &[(&str, usize)]) -> (Process, String) {
        let offers = [published, sent]
            .map(|offers| offers.iter().map(|&(k, n)| (k.to_owned(), n)).collect::<Vec<_>>());
        let owner = self.spawn_with(offers, |site, parent, [published, sent]| {
            let peer = site.peer();
            for (key, len_bytes) in published {
                site.publish(&peer, &key, 0, len_bytes);
            }
            for (key, len_bytes) in sent {
                site.send(&peer, &key, len_bytes).detach();
                eventually("the send is listed", || exists(&peer, &key));
            }
            parent.say(peer.id().to_string());
            parent.expect("finish");
        });
        let id = owner.hear();
        (owner, id)
    }

    /// Memory of the kind that this path starts from, with unspecified contents.
    pub fn buffer(&self, len_bytes: usize) -> Buffer {
        match self.path {
            Path::Mapped => Buffer::mappable(len_bytes),
            _ => Buffer::ordinary(len_bytes),
        }
    }

    pub fn source(&self, key: &str, version: u64, len_bytes: usize) -> Buffer {
        let buffer = self.buffer(len_bytes);
        buffer.fill(Payload::of(key, version));
        buffer
    }

    /// Memory that holds `MARKER` throughout.
    pub fn target(&self, len_bytes: usize) -> Buffer {
        let buffer = self.buffer(len_bytes);
        buffer.mark();
        buffer
    }

    #[track_caller]
    pub fn publish(&self, peer: &Peer, key: &str, number: u64, len_bytes: usize) -> Buffer {
        let source = self.source(key, number, len_bytes);
        peer.publish([(key, source.view())], &version(number)).unwrap();
        source
    }

    #[track_caller]
    pub fn send(&self, peer: &Peer, key: &str, len_bytes: usize) -> Op {
        let batch = [(key, self.source(key, 0, len_bytes).view())];
        peer.send(batch, PATIENCE, &version(0)).unwrap()
    }

    /// Fetches `key`. On success, checks the bytes against the version that the receipt names, and
    /// returns that version.
    #[track_caller]
    pub fn fetch(
        &self,
        peer: &Peer,
        key: &str,
        len_bytes: usize,
        options: &FetchOptions,
    ) -> tensorwire::Result<u64> {
        let target = self.target(len_bytes);
        let receipt: Arc<Receipt> = peer.fetch([(key, target.view())], options)?;
        let version = receipt.keys[0].version.expect("a fetch names its version");
        target.assert_holds(Payload::of(key, version));
        assert_eq!(receipt.bytes, len_bytes as u64);
        Ok(version)
    }

    /// Waits for `key`, fetches it and checks its bytes. Returns its version.
    #[track_caller]
    pub fn read(&self, peer: &Peer, key: &str, len_bytes: usize) -> u64 {
        self.fetch(peer, key, len_bytes, &waiting()).unwrap()
    }

    #[track_caller]
    pub fn assert_missing(&self, peer: &Peer, key: &str, len_bytes: usize) {
        let outcome = self.fetch(peer, key, len_bytes, &not_waiting());
        assert_fails(outcome, ErrorKind::NotFound, &[key]);
    }

    #[track_caller]
    pub fn stats(&self, peer: &Peer) -> TransportStats {
        let mut all = peer.stats().unwrap().transports.into_iter();
        all.find(|stats| stats.transport == self.path.transport()).expect("the transport is listed")
    }

    /// All that `reader` has received, small replies aside, came by this path.
    #[track_caller]
    pub fn assert_path_taken(&self, reader: &Peer) {
        let stats = self.stats(reader);
        let on_path = match self.path {
            Path::Mapped => stats.mapped_bytes,
            Path::Readv => stats.readv_bytes,
            Path::Ring | Path::Tcp | Path::Rdma => stats.streamed_bytes,
        };
        assert!(
            on_path > 0 && on_path + stats.inline_bytes == stats.received_bytes,
            "not by {:?}: {stats:?}",
            self.path
        );
    }
}
