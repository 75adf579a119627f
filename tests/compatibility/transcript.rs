//! The text of a recording, and the handshake and frames as this test knows them, apart from the library.

use std::fmt;
use std::io::{self, Read};

pub const TOKEN: &str = "the token of the recording";
pub const HELLO_BYTES: usize = 38;
pub const PROOF_BYTES: usize = 32;
/// The magic and the protocol version. The nonce follows.
pub const HELLO_FIXED_BYTES: usize = 6;

pub const PREAMBLE: &str = "\
# Written by `make freeze`. Each line is: dialler, acceptor, connection, direction, kind, bytes.
# `>` is from the dialler. A frame lacks its length, and is cut into varints. Those of three bytes or more
# are ids and ports, which a replay learns anew. `loose` frames hold times or a process's own names, or repeat one:
# they are played, but not expected.
";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Node,
    Owner,
    Reader,
}

/// The dialler, the acceptor, and which of their connections.
pub type Connection = (Role, Role, usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Hello,
    Proof,
    Frame,
    Loose,
    /// The bare bytes after a verdict.
    Payload,
}

#[derive(Debug, Clone)]
pub struct Line {
    pub connection: Connection,
    pub from_dialler: bool,
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

pub struct Transcript {
    /// The port at which the reader was told to dial the owner.
    pub owner_port: u16,
    pub lines: Vec<Line>,
}

/// Postcard's integers end with their first byte below 128.
pub fn varints(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte < 128)
}

pub fn spell(bytes: &[u8]) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    varints(bytes).map(hex).collect::<Vec<_>>().join(" ")
}

/// `hellos` are the dialler's, then the acceptor's.
pub fn proof(from_dialler: bool, hellos: [&[u8]; 2]) -> Vec<u8> {
    let key = blake3::derive_key("tensorwire handshake 1", TOKEN.as_bytes());
    let message = [&[u8::from(!from_dialler)], hellos[0], hellos[1]].concat();
    blake3::keyed_hash(&key, &message).as_bytes().to_vec()
}

pub fn read_bytes(mut socket: impl Read, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

pub fn read_frame(mut socket: impl Read) -> io::Result<Vec<u8>> {
    let len = u32::from_le_bytes(read_bytes(&mut socket, 4)?.try_into().unwrap());
    read_bytes(socket, len as usize)
}

pub fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((dialler, acceptor, number), arrow) =
            (self.connection, if self.from_dialler { '>' } else { '<' });
        let head = format!("{dialler:?} {acceptor:?} {number} {arrow} {:?}", self.kind).to_lowercase();
        write!(f, "{}", format!("{head} {}", spell(&self.bytes)).trim_end())
    }
}

impl Transcript {
    pub fn parse(text: &str) -> Self {
        fn named<T: fmt::Debug + Copy>(word: &str, all: &[T]) -> T {
            *all.iter().find(|value| format!("{value:?}").eq_ignore_ascii_case(word)).expect(word)
        }
        let mut lines = text.lines().filter(|line| !line.starts_with('#'));
        let owner_port = lines.next().and_then(|line| line.strip_prefix("owner's port ")?.parse().ok());
        let parse = |line: &str| {
            let words: Vec<_> = line.split(' ').collect();
            let role = |word| named(word, &[Role::Node, Role::Owner, Role::Reader]);
            let hex = words[5..].concat();
            Line {
                connection: (role(words[0]), role(words[1]), words[2].parse().unwrap()),
                from_dialler: words[3] == ">",
                kind: named(words[4], &[Kind::Hello, Kind::Proof, Kind::Frame, Kind::Loose, Kind::Payload]),
                bytes: (0..hex.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                    .collect(),
            }
        };
        Self {
            owner_port: owner_port.expect("the recording names the owner's port"),
            lines: lines.map(parse).collect(),
        }
    }
}
