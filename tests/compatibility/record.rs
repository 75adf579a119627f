//! Records today's node, owner and reader, through relays between them.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;

use super::transcript::*;
use super::{act_as_owner, act_as_reader, options, start_node};
use crate::harness::*;

/// A line is entered before it is passed on, so each stands after those that caused it.
static LINES: Mutex<Vec<Line>> = Mutex::new(Vec::new());

pub fn conversation() -> String {
    let node = start_node();
    let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [for_owner, for_reader, to_owner] =
        listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    let mut owner: SocketAddr = private_address().parse().unwrap();
    owner.set_port(to_owner.port());
    let routes = [
        (Role::Owner, Role::Node, node.local_address()),
        (Role::Reader, Role::Node, node.local_address()),
        (Role::Reader, Role::Owner, owner),
    ];
    for (listener, (dialler, acceptor, target)) in listeners.into_iter().zip(routes) {
        std::thread::spawn(move || {
            for (number, near) in listener.incoming().flatten().enumerate() {
                let far = TcpStream::connect(target).unwrap();
                for (from, to, from_dialler) in [(&near, &far, true), (&far, &near, false)] {
                    let [from, to] = [from, to].map(|socket| socket.try_clone().unwrap());
                    std::thread::spawn(move || {
                        let _ = relay((dialler, acceptor, number), from_dialler, &from, &to);
                        to.shutdown(Shutdown::Write)
                    });
                }
            }
        });
    }
    let owner = options(&for_owner.to_string()).listen(owner.to_string()).advertise(to_owner.to_string());
    let peers = (act_as_owner(&owner), act_as_reader(&options(&for_reader.to_string())));
    let lines: String = LINES.lock().unwrap().iter().map(|line| format!("{line}\n")).collect();
    drop(peers);
    format!("{PREAMBLE}owner's port {}\n{lines}", to_owner.port())
}

fn relay(connection: Connection, from_dialler: bool, from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let enter = |kind, bytes: &[u8]| {
        LINES.lock().unwrap().push(Line { connection, from_dialler, kind, bytes: bytes.into() })
    };
    to.set_nodelay(true)?;
    for (kind, len) in [(Kind::Hello, HELLO_BYTES), (Kind::Proof, PROOF_BYTES)] {
        let bytes = read_bytes(from, len)?;
        enter(kind, &bytes);
        to.write_all(&bytes)?;
    }
    let program = std::env::current_exe()?.file_name().unwrap().as_encoded_bytes().to_vec();
    let mut said = HashSet::new();
    for count in 0.. {
        let body = read_frame(from)?;
        // After its greeting and its contact, a peer's request of variant 0 renews its lease.
        let is_renewal = connection.1 == Role::Node && from_dialler && count >= 2 && body[0] == 0;
        // How often the node repeats its membership digest depends on time.
        let is_repeated = connection.1 == Role::Node && !said.insert(body.clone());
        match body.windows(program.len()).any(|window| window == program) {
            true => enter(Kind::Loose, &anonymous(&body, &program)),
            false => enter(if is_renewal || is_repeated { Kind::Loose } else { Kind::Frame }, &body),
        }
        to.write_all(&framed(&body))?;
        // An owner's message of variant 1 is a verdict: a read, its refusals, and the length of its payload.
        if let (Role::Owner, false, [1, _, 0, len @ 1..128]) = (connection.1, from_dialler, &body[..]) {
            let payload = read_bytes(from, usize::from(*len))?;
            enter(Kind::Payload, &payload);
            to.write_all(&payload)?;
        }
    }
    Ok(())
}

/// The frame in which a peer introduces itself, without the names of this machine and program.
fn anonymous(body: &[u8], program: &[u8]) -> Vec<u8> {
    let text = |name: &[u8]| [&[name.len() as u8], name].concat();
    let host = rustix::system::uname().nodename().to_bytes().to_vec();
    [(text(&host), text(b"host")), (text(program), text(b"program"))].iter().fold(
        body.to_vec(),
        |body, (old, new)| {
            let at = body.windows(old.len()).position(|window| window == old).expect("it has both names");
            [&body[..at], new, &body[at + old.len()..]].concat()
        },
    )
}
