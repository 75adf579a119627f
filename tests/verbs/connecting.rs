//! Starting nodes and connecting peers: addresses, ports and settings.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketType};

use crate::harness::*;

/// An address that refuses connections for as long as the socket is held.
fn refusing_address() -> (OwnedFd, String) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
    (socket, address.to_string())
}

#[test]
fn with_no_node_at_the_address_the_error_says_how_to_start_one() {
    scenario(|site| {
        let (_socket, address) = refusing_address();
        let outcome = promptly(|| Peer::connect(&site.at(&address).options()));
        assert_fails(outcome, ErrorKind::Unavailable, &[&address, "tensorwire serve"]);
    });
}

#[test]
fn of_a_list_of_addresses_the_one_that_answers_is_used() {
    scenario(|site| {
        let (_socket, dead) = refusing_address();
        let owner = site.at(&format!("{dead},{}", site.address)).peer();
        let reader = site.at(&format!("{},{dead}", site.address)).peer();
        site.publish(&owner, "weights", 0, SMALL);
        site.read(&reader, "weights", SMALL);
    });
}

#[test]
fn a_port_that_is_taken_fails_the_start_and_is_named() {
    on_paths(&[Path::Tcp], |site| {
        let holder = TcpListener::bind("127.0.0.1:0").unwrap();
        let taken = holder.local_addr().unwrap().to_string();
        let node = promptly(|| Node::start(&NodeOptions::default().listen(&taken)));
        assert_fails(node, ErrorKind::Io, &[&taken, "in use"]);
        let peer = promptly(|| Peer::connect(&site.options().listen(&taken)));
        assert_fails(peer, ErrorKind::Io, &[&taken, "in use"]);
    });
}

#[test]
fn thirty_two_peers_that_start_at_once_all_work() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let peers: Vec<Peer> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..32).map(|_| scope.spawn(|| site.peer())).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(peers.iter().map(Peer::id).collect::<HashSet<_>>().len(), 32);
        for (index, owner) in peers.iter().enumerate() {
            let key = owner.id().to_string();
            site.publish(owner, &key, 0, SMALL);
            site.read(&peers[(index + 1) % 32], &key, SMALL);
        }
    });
}

#[test]
fn everything_works_on_ipv6_loopback() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        TcpListener::bind("[::1]:0").expect("this machine has no IPv6 loopback; use --skip ipv6");
        let node = Node::start(&NodeOptions::default().listen("[::1]:0")).unwrap();
        assert_eq!(node.address(), format!("[::1]:{}", node.local_address().port()));
        let site = site.at(node.address());
        let (owner, _) = site.spawn_owner(&[("weights", 8 * MIB)]);
        let reader = site.peer();
        site.read(&reader, "weights", 8 * MIB);
        site.assert_path_taken(&reader);
        owner.finish();
    });
}

#[test]
fn a_host_name_serves_as_an_address() {
    on_paths(&[Path::Tcp], |site| {
        let site = site.at(&site.address.replace("127.0.0.1", "localhost"));
        let [owner, reader] = site.peers();
        site.publish(&owner, "weights", 0, LARGE);
        site.read(&reader, "weights", LARGE);
    });
}

#[test]
fn an_owner_that_advertises_a_dead_address_is_an_error_that_shows_it() {
    on_paths(&[Path::Tcp], |site| {
        let (_socket, dead) = refusing_address();
        let owner = Peer::connect(&site.options().advertise(&dead)).unwrap();
        site.publish(&owner, "weights", 0, SMALL);
        let outcome = promptly(|| site.fetch(&site.peer(), "weights", SMALL, &waiting()));
        assert_fails(outcome, ErrorKind::PeerLost, &["weights", &dead]);
    });
}

#[test]
fn a_peer_that_has_taken_over_an_owners_address_gives_none_of_its_own_bytes() {
    on_paths(&[Path::Tcp], |site| {
        let address =
            std::net::TcpListener::bind(private_address()).unwrap().local_addr().unwrap().to_string();
        let owner = Peer::connect(&site.options().advertise(&address)).unwrap();
        let heir = Peer::connect(&site.options().listen(&address)).unwrap();
        // Each is its peer's first offer.
        site.publish(&owner, "weights", 0, LARGE);
        site.publish(&heir, "other", 0, LARGE);
        let (reader, target) = (site.peer(), site.target(LARGE));
        let outcome = promptly(|| reader.fetch([("weights", target.view())], &waiting()));
        assert_fails(outcome, ErrorKind::PeerLost, &["weights", "another peer now has its address"]);
        target.assert_untouched();
        site.read(&reader, "other", LARGE);
    });
}

#[test]
fn variables_are_the_defaults_of_options_and_options_win() {
    scenario(|site| {
        let child = site.spawn(|site, _| {
            let folder = tempfile::tempdir().unwrap();
            let (file, token) = (folder.path().join("token"), "TENSORWIRE_TOKEN");
            std::fs::write(&file, std::env::var(token).unwrap() + "\n").unwrap();
            // SAFETY: this process has one thread.
            unsafe {
                std::env::remove_var(token);
                std::env::set_var("TENSORWIRE_TOKEN_FILE", &file);
                std::env::set_var("TENSORWIRE_ADDRESS", &site.address);
                std::env::set_var("TENSORWIRE_TRANSPORTS", "tcp");
            }
            let transports = |options: PeerOptions| {
                let stats = Peer::connect(&options).unwrap().stats().unwrap();
                Vec::from_iter(stats.transports.iter().map(|stats| stats.transport))
            };
            let defaults = PeerOptions::default;
            assert_eq!(transports(defaults()), [Transport::Tcp]);
            assert_eq!(transports(defaults().transports([Transport::Shm])), [Transport::Shm]);
        });
        child.join();
    });
}

#[test]
fn a_variable_that_makes_no_sense_is_an_error_that_names_it() {
    scenario(|site| {
        let settings = [
            ("TENSORWIRE_TRANSPORTS", "tcp,pigeon"),
            ("TENSORWIRE_STALL_TIMEOUT", "soon"),
            ("TENSORWIRE_STALL_TIMEOUT", "-1"),
            ("TENSORWIRE_THREADS", "many"),
            ("TENSORWIRE_STREAMS", "-3"),
        ];
        for (name, value) in settings {
            let setting = (name.to_owned(), value.to_owned());
            let child = site.spawn_with(setting, |site, _, (name, value)| {
                // SAFETY: this process has one thread.
                unsafe { std::env::set_var(&name, value) };
                let outcome = Peer::connect(&PeerOptions::default().address(&site.address));
                assert_fails(outcome, ErrorKind::InvalidArgument, &[&name]);
            });
            child.join();
        }
    });
}

#[test]
fn options_that_make_no_sense_are_errors_that_name_them() {
    scenario(|site| {
        let cases = [
            (site.options().address("127.0.0.1:port"), "127.0.0.1:port"),
            (site.options().address("127.0.0.1:70000"), "127.0.0.1:70000"),
            (site.options().transports([]), "transport"),
            (site.options().token(""), "token"),
            (site.options().stall_timeout(Duration::ZERO), "stall"),
        ];
        for (options, mention) in cases {
            assert_fails(Peer::connect(&options), ErrorKind::InvalidArgument, &[mention]);
        }
        let no_lease = Node::start(&NodeOptions::default().lease(Duration::ZERO));
        assert_fails(no_lease, ErrorKind::InvalidArgument, &["lease"]);

        let patient = Peer::connect(&site.options().stall_timeout(FOREVER)).unwrap();
        site.publish(&patient, "weights", 0, LARGE);
        site.read(&patient, "weights", LARGE);
    });
}
