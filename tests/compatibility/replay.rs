//! Plays two roles of a recording against a live third, which must say what the recorded one did.
//!
//! Its nonces and ids are its own, so proofs are made afresh, and ids are learnt where they first appear.

use std::collections::HashMap;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::transcript::*;
use crate::harness::*;

pub struct Open {
    socket: TcpStream,
    /// The live role's.
    hello: Vec<u8>,
    /// Frames that have not been expected yet.
    unmatched: Vec<Vec<u8>>,
}

pub struct Replay {
    live: Role,
    pub patience: Duration,
    /// The port of a live node.
    node_port: u16,
    /// Of the roles that a live peer dials.
    listeners: HashMap<Role, TcpListener>,
    /// What stands for each recorded id or port.
    names: HashMap<Vec<u8>, Vec<u8>>,
    open: HashMap<Connection, Open>,
    /// Set once a live peer's calls have returned.
    pub has_acted: Arc<AtomicBool>,
}

fn varint(port: u16) -> Vec<u8> {
    postcard::to_stdvec(&port).unwrap()
}

impl Replay {
    pub fn against_node(node_port: u16) -> Self {
        let (listeners, names, open, has_acted) = Default::default();
        Self { live: Role::Node, patience: PROMPTLY, node_port, listeners, names, open, has_acted }
    }

    pub fn against_peer(live: Role, node: TcpListener) -> Self {
        let listeners = [(Role::Node, node), (Role::Owner, TcpListener::bind("127.0.0.1:0").unwrap())].into();
        Self { live, listeners, ..Self::against_node(0) }
    }

    /// Returns the connections, still open.
    #[track_caller]
    pub fn run(mut self, transcript: &Transcript) -> Vec<Open> {
        self.try_run(transcript).unwrap_or_else(|failure| panic!("{failure}"));
        self.open.into_values().collect()
    }

    pub fn try_run(&mut self, transcript: &Transcript) -> Result<(), String> {
        if self.live == Role::Reader {
            let port = self.listeners[&Role::Owner].local_addr().unwrap().port();
            self.names.insert(varint(transcript.owner_port), varint(port));
        }
        let (live, mut expected) = (self.live, 0);
        for line in
            transcript.lines.iter().filter(|line| line.connection.0 == live || line.connection.1 == live)
        {
            let is_live = line.from_dialler == (line.connection.0 == live);
            expected += usize::from(is_live && line.kind == Kind::Frame);
            self.step(transcript, line, is_live).map_err(|cause| format!("at `{line}`: {cause}"))?;
        }
        assert!(expected >= 5, "the recording has only {expected} frames of the {live:?}");
        Ok(())
    }

    fn connect(&self, transcript: &Transcript, (_, acceptor, _): Connection) -> std::io::Result<Open> {
        let socket = if acceptor == self.live {
            // An owner that has not yet read of its lease refuses, and the recorded reader cannot try again.
            happens_within(self.patience, || acceptor == Role::Node || self.has_acted.load(Ordering::SeqCst));
            let owner_port = || postcard::from_bytes(&self.names[&varint(transcript.owner_port)]).unwrap();
            TcpStream::connect((
                "127.0.0.1",
                if acceptor == Role::Node { self.node_port } else { owner_port() },
            ))?
        } else {
            let (listener, mut accepted) = (&self.listeners[&acceptor], None);
            listener.set_nonblocking(true)?;
            happens_within(self.patience, || accepted.insert(listener.accept()).is_ok());
            accepted.unwrap()?.0
        };
        socket.set_read_timeout(Some(self.patience))?;
        socket.set_nodelay(true)?;
        Ok(Open { hello: read_bytes(&socket, HELLO_BYTES)?, socket, unmatched: Vec::new() })
    }

    fn step(
        &mut self,
        transcript: &Transcript,
        line: &Line,
        is_live: bool,
    ) -> Result<(), Box<dyn std::error::Error>> {
        if !self.open.contains_key(&line.connection) {
            self.open.insert(line.connection, self.connect(transcript, line.connection)?);
        }
        let Open { socket, hello, unmatched } = self.open.get_mut(&line.connection).unwrap();
        match (line.kind, is_live) {
            (Kind::Hello, true) if hello[..HELLO_FIXED_BYTES] != line.bytes[..HELLO_FIXED_BYTES] => {
                return Err(format!("its hello is {}", spell(hello)).into());
            }
            (Kind::Hello | Kind::Loose, true) => {}
            (Kind::Hello | Kind::Payload, false) => socket.write_all(&line.bytes)?,
            (Kind::Payload, true) => {
                if read_bytes(socket, line.bytes.len())? != line.bytes {
                    return Err("it sends another payload".into());
                }
            }
            (Kind::Proof, _) => {
                let mut hellos = [true, false].map(|from_dialler| {
                    let is_it = |other: &&Line| {
                        (other.connection, other.from_dialler) == (line.connection, from_dialler)
                    };
                    &*transcript.lines.iter().find(is_it).unwrap().bytes
                });
                assert_eq!(
                    proof(line.from_dialler, hellos),
                    line.bytes,
                    "this test's proofs are not the recorded ones"
                );
                hellos[usize::from(line.connection.1 == self.live)] = hello;
                let proof = proof(line.from_dialler, hellos);
                if !is_live {
                    socket.write_all(&proof)?;
                } else if read_bytes(socket, PROOF_BYTES)? != proof {
                    return Err("it gives another proof".into());
                }
            }
            (Kind::Frame | Kind::Loose, false) => {
                let named =
                    varints(&line.bytes).flat_map(|old| self.names.get(old).map_or(old, Vec::as_slice));
                socket.write_all(&framed(&named.copied().collect::<Vec<_>>()))?;
            }
            (Kind::Frame, true) => loop {
                if let Some(at) =
                    unmatched.iter().position(|body| matches(&line.bytes, body, &mut self.names))
                {
                    unmatched.remove(at);
                    break;
                }
                let said = || unmatched.iter().map(|body| format!("\n  {}", spell(body))).collect::<String>();
                let body = read_frame(&*socket)
                    .map_err(|cause| format!("{cause}; it has said instead:{}", said()))?;
                unmatched.push(body);
            },
        }
        Ok(())
    }
}

/// If so, it learns the live frame's ids.
fn matches(recorded: &[u8], live: &[u8], names: &mut HashMap<Vec<u8>, Vec<u8>>) -> bool {
    let mut learnt = names.clone();
    let is_same = varints(recorded).count() == varints(live).count()
        && varints(recorded).zip(varints(live)).all(|(old, new)| match old.len() {
            ..3 => old == new,
            _ => learnt.entry(old.into()).or_insert_with(|| new.into()) == new,
        });
    if is_same {
        *names = learnt;
    }
    is_same
}
