//! Closed by default: every connection proves the token, and no input takes a listener down.
//!
//! The listeners tried here are those of the scenario's own process.

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;

use rustix::net::{self, SocketAddrAny, SocketType, sockopt};
use tensorwire::PROTOCOL_VERSION;

use crate::harness::*;

const SECRET_KEY: &str = "a key name that outsiders must not learn";

/// The first bytes of a handshake.
fn hello(version: u16) -> Vec<u8> {
    [b"TWIR", &version.to_le_bytes()[..], &Payload::of("nonce", 0).bytes(32)].concat()
}

/// Every socket that this process listens on, TCP or unix.
fn own_listeners() -> Vec<(SocketAddrAny, SocketType)> {
    let describe = |fd| {
        // SAFETY: these queries are harmless even if the descriptor has just closed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        sockopt::socket_acceptconn(fd).ok()?.then_some(())?;
        Some((net::getsockname(fd).ok()?, sockopt::socket_type(fd).ok()?))
    };
    procfs::descriptors().into_iter().filter_map(describe).collect()
}

fn own_tcp_listeners() -> Vec<SocketAddr> {
    let all = own_listeners().into_iter();
    all.filter_map(|(address, _)| address.try_into().ok()).collect()
}

/// A connection that has sent `bytes`. Reads and writes are the same for both socket families, so
/// `TcpStream` serves for unix sockets too.
fn dial((address, kind): &(SocketAddrAny, SocketType), bytes: &[u8]) -> TcpStream {
    let socket = net::socket(address.address_family(), *kind, None).unwrap();
    net::connect(&socket, address).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(PROMPTLY)).unwrap();
    stream.set_write_timeout(Some(PROMPTLY)).unwrap();
    // The listener may hang up before it has taken everything.
    let _ = stream.write_all(bytes);
    stream
}

/// All that the other side says before it hangs up, which it must do.
#[track_caller]
fn read_until_dropped(mut stream: TcpStream) -> Vec<u8> {
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), IoKind::ConnectionReset, "it was not dropped");
    }
    answer
}

/// Connects a peer to a listener that answers with `greeting` and nothing else.
fn connect_to_mock(site: &Site, greeting: Vec<u8>) -> tensorwire::Result<Peer> {
    let listener = TcpListener::bind(private_address()).unwrap();
    let mock = site.at(&listener.local_addr().unwrap().to_string());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(&greeting).unwrap();
        read_until_dropped(stream)
    });
    let outcome = promptly(|| Peer::connect(&mock.options()));
    let token = std::env::var("TENSORWIRE_TOKEN").unwrap();
    let heard = server.join().unwrap();
    assert!(!String::from_utf8_lossy(&heard).contains(&token), "the token was sent");
    outcome
}

#[test]
fn a_wrong_token_is_refused_and_the_node_goes_on_serving() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let (owner, _) = site.spawn_owner(&[("weights", LARGE)]);
        let outsider = site.spawn(|site, _| {
            let token = std::env::var("TENSORWIRE_TOKEN").unwrap();
            for wrong in ["wrong", &token[1..], &format!("{token}0")] {
                let outcome = promptly(|| Peer::connect(&site.options().token(wrong)));
                let message = outcome.as_ref().unwrap_err().to_string();
                assert!(!message.contains(&token[1..]), "a token is shown: {message}");
                assert_fails(outcome, ErrorKind::Unauthorized, &["token", &site.address]);
            }
        });
        outsider.join();
        let reader = site.peer();
        site.read(&reader, "weights", LARGE);
        assert_eq!(reader.nodes().unwrap()[0].peers, 2);
        owner.finish();
    });
}

#[test]
fn a_peer_refuses_a_node_that_cannot_prove_the_token() {
    scenario(|site| {
        let greeting = [hello(PROTOCOL_VERSION), Payload::of("guess", 0).bytes(256)].concat();
        assert_fails(connect_to_mock(site, greeting), ErrorKind::Unauthorized, &["token"]);
    });
}

#[test]
fn a_node_of_another_protocol_version_is_refused_with_both_versions_named() {
    scenario(|site| {
        let versions = ["version", "54321", &format!(" {PROTOCOL_VERSION}")];
        assert_fails(connect_to_mock(site, hello(54321)), ErrorKind::Unsupported, &versions);
    });
}

#[test]
fn a_server_of_another_kind_is_not_taken_for_a_node() {
    scenario(|site| {
        let greeting = b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n".to_vec();
        assert_fails(connect_to_mock(site, greeting), ErrorKind::Unavailable, &["tensorwire"]);
    });
}

#[test]
fn a_client_of_another_protocol_version_is_told_ours_and_dropped() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let _peer = site.peer();
        let listeners = own_listeners();
        assert!(listeners.len() >= 2, "a node and a peer listen");
        for listener in &listeners {
            let answer = read_until_dropped(dial(listener, &hello(PROTOCOL_VERSION + 1)));
            assert_eq!(answer.get(..6), Some(&hello(PROTOCOL_VERSION)[..6]));
        }
    });
}

#[test]
fn junk_on_any_port_is_dropped_learns_nothing_and_disturbs_nobody() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [owner, veteran] = site.peers();
        site.publish(&owner, SECRET_KEY, 0, LARGE);
        site.read(&veteran, SECRET_KEY, LARGE);
        let (greeting, noise) = (hello(PROTOCOL_VERSION), Payload::of("junk", 0).bytes(4096));
        let junk = [
            noise.clone(),
            vec![0; 4096],
            vec![0xFF; 4096],
            [&greeting[..], &noise].concat(),
            [&greeting[..], &[0xFF; 4096]].concat(),
        ];
        let baseline = procfs::memory_bytes("VmRSS");
        let mut silent = Vec::new();
        for listener in &own_listeners() {
            for bytes in &junk {
                let answer = read_until_dropped(dial(listener, bytes));
                assert!(answer.len() <= 128, "an outsider got {} bytes", answer.len());
                assert!(!String::from_utf8_lossy(&answer).contains(SECRET_KEY));
            }
            for sent in [0, 3, 20, greeting.len()].repeat(5) {
                drop(dial(listener, &greeting[..sent]));
                silent.push(dial(listener, &greeting[..sent]));
            }
        }
        promptly(|| {
            site.read(&veteran, SECRET_KEY, LARGE);
            site.read(&site.peer(), SECRET_KEY, LARGE);
        });
        assert!(procfs::memory_bytes("VmHWM") < baseline + 64 * MIB);
        promptly(|| owner.close());
    });
}

#[test]
fn by_default_every_listener_is_on_loopback() {
    scenario(|site| {
        let _peer = Peer::connect(&PeerOptions::default().address(&site.address)).unwrap();
        let listeners = own_tcp_listeners();
        assert!(listeners.len() >= 2, "a node and a peer listen");
        assert!(listeners.iter().all(|at| at.ip().is_loopback()), "{listeners:?}");
    });
}

#[test]
fn a_listen_address_binds_every_port_to_it() {
    on_paths(&[Path::Tcp], |site| {
        let (before, listen) = (own_tcp_listeners(), private_address());
        let node = Node::start(&NodeOptions::default().listen(&listen)).unwrap();
        let options = site.at(node.address()).options().listen(&listen);
        let [owner, reader] = [(); 2].map(|()| Peer::connect(&options).unwrap());
        site.publish(&owner, "weights", 0, 8 * MIB);
        site.read(&reader, "weights", 8 * MIB);

        let mut added = own_tcp_listeners();
        added.retain(|address| !before.contains(address));
        let wanted = listen.parse::<SocketAddr>().unwrap().ip();
        assert!(added.len() >= 3 && added.iter().all(|at| at.ip() == wanted), "{added:?}");
    });
}

#[test]
fn without_a_token_set_up_the_first_use_makes_a_private_file_that_others_share() {
    use std::os::unix::fs::PermissionsExt;

    scenario(|site| {
        let home = tempfile::tempdir().unwrap();
        let child = site.spawn_with(home.path().to_owned(), |site, _, home| {
            // SAFETY: this process has one thread.
            unsafe {
                std::env::remove_var("TENSORWIRE_TOKEN");
                std::env::set_var("HOME", &home);
            }
            let node = Node::start(&NodeOptions::default()).unwrap();
            let site = site.at(node.address());
            let (owner, _) = site.spawn_owner(&[("weights", SMALL)]);
            site.read(&site.peer(), "weights", SMALL);
            let outsider = Peer::connect(&site.options().token("wrong"));
            assert_fails(outsider, ErrorKind::Unauthorized, &["token"]);
            owner.finish();
        });
        child.join();
        let file = std::fs::metadata(home.path().join(".tensorwire/token")).unwrap();
        assert_eq!(file.permissions().mode() & 0o777, 0o600);
        assert!(file.len() >= 32, "the token is short");
    });
}
