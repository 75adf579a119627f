//! Stores of a chosen size, and values whose bytes tell their key and which put wrote them.

use tensorwire::Result;
pub use tensorwire::{IfExists, NodeInfo, PutOptions, Receipt};

pub use crate::harness::*;

/// A value that rides in its request and one that does not. Both are whole lines of the store.
pub const UNITS: [usize; 2] = [4 * KIB, 256 * KIB];

/// A peer that maps the arena, and one that cannot.
#[track_caller]
pub fn near_and_far(body: fn(&Site)) {
    on_paths_or_rdma(&[Path::Readv, Path::Tcp], body);
}

/// The same as `PutOptions::default()`, for a test that does not want `wait` to run out.
pub fn patient() -> PutOptions {
    PutOptions::default().wait(PATIENCE)
}

pub fn at_once() -> PutOptions {
    PutOptions::default().wait(Duration::ZERO)
}

pub fn evictable() -> PutOptions {
    patient().evictable(true)
}

pub fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{prefix}{index}")).collect()
}

/// Spills into the working folder, unless `spill_bytes` is 0.
pub fn store_options(len_bytes: usize, spill_bytes: usize) -> NodeOptions {
    let options = NodeOptions::default().lease(PATIENCE).store_bytes(len_bytes as u64);
    if spill_bytes == 0 { options } else { options.spill_dir(".").spill_bytes(spill_bytes as u64) }
}

#[track_caller]
pub fn usage(peer: &Peer) -> NodeInfo {
    peer.nodes().unwrap().remove(0)
}

/// The store reports its use after it has answered, so this waits.
#[track_caller]
pub fn assert_usage(peer: &Peer, values: usize, len_bytes: usize) {
    let current = || {
        let node = usage(peer);
        (node.values as usize, (node.store_used_bytes + node.spill_used_bytes) as usize)
    };
    if !happens_within(PROMPTLY, || current() == (values, len_bytes)) {
        assert_eq!(current(), (values, len_bytes), "values and bytes in use");
    }
}

#[track_caller]
pub fn assert_keys(peer: &Peer, expected: &[&str]) {
    let keys = || peer.list("").unwrap().iter().map(|stat| stat.key.to_string()).collect::<Vec<_>>();
    if !happens_within(PROMPTLY, || keys() == expected) {
        assert_eq!(keys(), expected);
    }
}

#[track_caller]
pub fn assert_tensor_holds(tensor: &Tensor, key: &str, round: u64, len_bytes: usize) {
    assert_same(&tensor.view().to_vec(), &Payload::of(key, round).bytes(len_bytes), key);
}

#[track_caller]
pub fn create(peer: &Peer, key: &str, round: u64, len_bytes: usize) -> Tensor {
    let slot = peer.create([(key, len_bytes as u64)], PATIENCE).unwrap().remove(0);
    slot.view().copy_from(&Payload::of(key, round).bytes(len_bytes)).unwrap();
    slot
}

#[track_caller]
pub fn pin(peer: &Peer, key: &str) -> Tensor {
    peer.pin([key], &not_waiting()).unwrap().remove(0)
}

impl Site {
    pub fn store(&self, len_bytes: usize) -> (Node, Site) {
        self.spilling_store(len_bytes, 0)
    }

    pub fn spilling_store(&self, len_bytes: usize, spill_bytes: usize) -> (Node, Site) {
        let node = Node::start(&store_options(len_bytes, spill_bytes)).unwrap();
        let site = self.at(node.address());
        (node, site)
    }

    /// A node in a process of its own, which waits for `finish`.
    pub fn spawn_store(&self, listen: &str, len_bytes: usize, spill_bytes: usize) -> (Process, Site) {
        let arguments = (listen.to_owned(), len_bytes, spill_bytes);
        let node = self.spawn_with(arguments, |_, parent, (listen, len_bytes, spill_bytes)| {
            let node = Node::start(&store_options(len_bytes, spill_bytes).listen(listen)).unwrap();
            parent.say(node.address());
            parent.expect("finish");
        });
        let site = self.at(&node.hear::<String>());
        (node, site)
    }

    /// The same node by the other transport.
    pub fn opposite(&self) -> Site {
        let path = if self.path == Path::Tcp { Path::Readv } else { Path::Tcp };
        Site { path, address: self.address.clone() }
    }

    /// `round` chooses the bytes. It is not the version, so that puts can replace each other.
    pub fn start_put(&self, peer: &Peer, key: &str, round: u64, len: usize, options: &PutOptions) -> Op {
        peer.put_async([(key, self.source(key, round, len).view())], options).unwrap()
    }

    #[track_caller]
    pub fn try_put(
        &self,
        peer: &Peer,
        key: &str,
        round: u64,
        len_bytes: usize,
        options: &PutOptions,
    ) -> Result<Arc<Receipt>> {
        ended(&self.start_put(peer, key, round, len_bytes, options))
    }

    #[track_caller]
    pub fn put(&self, peer: &Peer, key: &str, round: u64, len_bytes: usize) {
        self.try_put(peer, key, round, len_bytes, &patient()).unwrap();
    }

    /// Round 0 of each key, one call after another.
    #[track_caller]
    pub fn put_each<K: AsRef<str>>(&self, peer: &Peer, keys: &[K], len_bytes: usize, options: &PutOptions) {
        for key in keys {
            self.try_put(peer, key.as_ref(), 0, len_bytes, options).unwrap();
        }
    }

    #[track_caller]
    pub fn assert_stored(&self, peer: &Peer, key: &str, round: u64, len_bytes: usize) {
        let target = self.target(len_bytes);
        ended(&peer.fetch_async([(key, target.view())], &not_waiting()).unwrap()).unwrap();
        target.assert_holds(Payload::of(key, round));
    }
}
