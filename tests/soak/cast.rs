//! Who takes part in the soak, and the keys that they share.

use std::sync::LazyLock;

use crate::harness::*;

/// Payload sizes: eager, inline, copied by the caller, by threads, and in several turns.
pub const SIZES: [usize; 5] = [SMALL, 40 * KIB, 256 * KIB, LARGE, 3 * MIB];
pub const LARGEST: usize = SIZES[SIZES.len() - 1];

pub const OWNERS: usize = 3;
pub const WRITERS: usize = 3;
pub const RANKS: usize = 3;

/// Offered once by a lasting owner, and stored once on the lasting node. No fault may lose them.
pub const ANCHORS: [&str; 2] = ["anchor/published", "anchor/stored"];

pub const LEADER: usize = 0;
pub const LASTING_NODE: usize = 1;
pub const MORTAL_NODE: usize = 2;
pub const NODES: [&str; 3] = ["leader", "node 1", "node 2"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Owner,
    Reader,
    Writer,
    Rank,
}

#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub role: Role,
    /// Among those of its role. Number 0 lasts: it is stopped, but never killed.
    pub number: usize,
    /// `Tcp` has only that transport, and `Ring` never calls `process_vm_readv`.
    pub path: Path,
    pub home: usize,
}

impl Part {
    /// The second reader lasts too, so that one does on each transport.
    pub fn lasts(&self) -> bool {
        self.number == 0 || (self.role, self.number) == (Role::Reader, 1)
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{:?} {}", self.role, self.number).to_lowercase())
    }
}

const fn part(role: Role, number: usize, path: Path, home: usize) -> Part {
    Part { role, number, path, home }
}

pub const CAST: [Part; 13] = [
    part(Role::Owner, 0, Path::Readv, LEADER),
    part(Role::Owner, 1, Path::Readv, MORTAL_NODE),
    part(Role::Owner, 2, Path::Ring, LASTING_NODE),
    part(Role::Reader, 0, Path::Readv, LASTING_NODE),
    part(Role::Reader, 1, Path::Tcp, MORTAL_NODE),
    part(Role::Reader, 2, Path::Ring, LEADER),
    part(Role::Reader, 3, Path::Tcp, LEADER),
    part(Role::Writer, 0, Path::Readv, LASTING_NODE),
    part(Role::Writer, 1, Path::Tcp, LEADER),
    part(Role::Writer, 2, Path::Readv, MORTAL_NODE),
    part(Role::Rank, 0, Path::Readv, LEADER),
    part(Role::Rank, 1, Path::Readv, LASTING_NODE),
    part(Role::Rank, 2, Path::Tcp, MORTAL_NODE),
];

/// `kind` is `published`, `sent` or `stored`. The last number is the position of its size.
pub fn key(kind: &str, number: usize, size: usize) -> String {
    format!("{kind}/{number}/{size}")
}

/// Whether an owner tells the directory of the offer with this stamp. Readers can so tell what it may show them.
pub fn is_listed(stamp: u64) -> bool {
    !stamp.is_multiple_of(4)
}

/// Leaves an owner's contact in the working folder, in place of that of its last life.
pub fn post_contact(owner: usize, contact: &str) {
    let draft = format!("contact-{owner}.new");
    std::fs::write(&draft, contact).unwrap();
    std::fs::rename(draft, format!("contact-{owner}")).unwrap();
}

/// `None` until the owner has first connected. It may have died since.
pub fn contact_of(owner: usize) -> Option<String> {
    std::fs::read_to_string(format!("contact-{owner}")).ok()
}

/// One of a million stretches of random bytes. Copying them costs far less than making them.
pub fn noise(name: &str, number: u64, len_bytes: usize) -> Vec<u8> {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| Payload::of("noise", 0).bytes(LARGEST + MIB));
    NOISE[Payload::of(name, number).word(0) as usize % MIB..][..len_bytes].to_vec()
}

/// Contents that start with their stamp, so that a reader can tell which of many to expect.
pub fn contents(key: &str, stamp: u64, len_bytes: usize) -> Vec<u8> {
    let mut bytes = noise(key, stamp, len_bytes);
    bytes[..8].copy_from_slice(&stamp.to_le_bytes());
    bytes
}

/// Checks every byte, and returns the stamp.
#[track_caller]
pub fn stamp_of(key: &str, bytes: &[u8], len_bytes: usize) -> u64 {
    let stamp = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    assert_same(bytes, &contents(key, stamp, len_bytes), format_args!("{key} with stamp {stamp}"));
    stamp
}
