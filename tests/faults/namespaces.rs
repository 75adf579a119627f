//! Containers and machines, played by namespaces that each test makes for itself.
//!
//! They need unprivileged user namespaces and `ip`, which `make test-faults` looks for.

use std::process::Command;

use rustix::process::{Pid, Signal, getegid, geteuid, kill_process, set_parent_process_death_signal};

use super::*;

/// Moves this process, which has one thread, into new namespaces. It is root in a new user namespace.
fn unshare(flags: libc::c_int) {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: none of the flags used here touches the table of descriptors.
    assert_eq!(unsafe { libc::unshare(flags) }, 0, "unshare: {}", std::io::Error::last_os_error());
    if flags & libc::CLONE_NEWUSER != 0 {
        std::fs::write("/proc/self/setgroups", "deny").unwrap();
        std::fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
        std::fs::write("/proc/self/gid_map", format!("0 {group} 1")).unwrap();
    }
}

/// Only a child enters a new pid or time namespace.
fn in_child(body: impl FnOnce()) {
    join_fork(fork(|| {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        body();
    }));
}

fn shell(script: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    assert!(
        Command::new("sh").args(["-ec", script]).env("PATH", path).status().unwrap().success(),
        "{script}"
    );
}

#[test]
#[ignore = "needs namespaces: run `make test-faults`"]
fn everything_works_between_separate_user_and_pid_namespaces() {
    on_every_path(|site| {
        let containers = [0, 1].map(|rank| {
            site.spawn_with(rank, |site, _, rank| {
                unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID);
                in_child(|| {
                    // Each has the other's pid, so whoever trusted that would read its own memory.
                    assert_eq!(std::process::id(), 1);
                    let peer = site.peer();
                    work(site, &peer, rank);
                    assert_eq!(site.stats(&peer).readv_bytes, 0);
                });
            })
        });
        containers.into_iter().for_each(Process::join);
    });
}

#[test]
#[ignore = "needs namespaces: run `make test-faults`"]
fn a_shared_memory_file_system_of_64_mib_does_not_limit_tensors_or_the_store() {
    on_paths(&[Path::Mapped], |site| {
        let container = site.spawn(|site, _| {
            const LEN_BYTES: usize = 256 * MIB;
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS);
            shell("mount --make-rprivate /; mount -t tmpfs -o size=64m small /dev/shm");
            let (_node, site) = site.store(LEN_BYTES);
            let ([writer, reader], source) = (site.peers(), site.target(LEN_BYTES));
            let (tail, at) = (Payload::of("tail", 0).bytes(LARGE), LEN_BYTES - LARGE);
            source.write(at, &tail);
            writer.put([("large", source.view())], &patient()).unwrap();
            let copy = reader.get(["large"], &waiting()).unwrap().remove(0);
            assert!(copy.view().to_vec() == source.bytes());
        });
        container.join();
    });
}

#[test]
#[ignore = "needs namespaces: run `make test-faults`"]
fn everything_works_on_a_machine_that_has_only_ipv6() {
    near_and_far(|site| {
        let machine = site.spawn(|site, _| {
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET);
            shell("ip link set lo up; ip -4 address flush dev lo");
            assert!(std::net::TcpListener::bind("127.0.0.1:0").is_err());
            let on_ipv6 = || Plan { listen: "[::1]:0".into(), ..plan("", "") };
            let [leader, joined] = cluster(site, [on_ipv6(), on_ipv6()]);
            let other = joined.site.spawn(|site, _| work(site, &site.peer(), 1));
            work(&leader.site, &leader.site.peer(), 0);
            other.join();
            finish([joined, leader]);
        });
        machine.join();
    });
}

#[test]
#[ignore = "needs namespaces: run `make test-faults`"]
fn a_host_name_on_loopback_and_a_decoy_interface_mislead_nobody() {
    on_paths(&[Path::Tcp], |site| {
        let near = site.spawn(|site, _| {
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET | libc::CLONE_NEWUTS);
            rustix::system::sethostname(b"localhost").unwrap();
            const DECOY: &str = "ip link set lo up; ip link add name decoy type veth peer name dead; \
                ip address add 172.17.0.1/16 dev decoy; ip link set decoy up; ip link set dead up";
            shell(DECOY);
            let node = Node::start(&store_options(16 * MIB, 0).listen("0.0.0.0:0")).unwrap();
            let (port, site) = (node.local_address().port(), site.at(node.address()));
            assert_eq!(site.address, format!("localhost:{port}"));

            let far = site.at(&format!("10.0.0.1:{port}")).spawn(|site, parent| {
                unshare(libc::CLONE_NEWNET);
                shell(DECOY);
                parent.say("apart");
                parent.expect("wired");
                shell("ip address add 10.0.0.2/24 dev far; ip link set far up");
                let peer = site.peer();
                work(site, &peer, 1);
                let hidden = promptly(|| site.fetch(&peer, "hidden", SMALL, &waiting()));
                assert_fails(hidden, ErrorKind::PeerLost, &["127.0.0.1", "TENSORWIRE_LISTEN"]);
            });
            far.expect("apart");
            shell(&format!(
                "ip link add name near type veth peer name far netns {}; ip address add 10.0.0.1/24 dev near; ip link set near up",
                far.id()
            ));
            far.say("wired");
            let hidden = Peer::connect(&site.options().listen("127.0.0.1:0")).unwrap();
            site.publish(&hidden, "hidden", 0, SMALL);
            work(&site, &site.peer(), 0);
            far.join();
        });
        near.join();
    });
}

/// A leader on a machine of its own, at 10.0.0.1. This one is 10.0.0.2, and the wire between them is `near`.
fn boot_leader(site: &Site) -> Process {
    let leader = site.spawn(|_, parent| {
        unshare(libc::CLONE_NEWNET);
        parent.say("apart");
        parent.expect("wired");
        shell("ip link set lo up; ip address add 10.0.0.1/24 dev far; ip link set far up");
        let _node = Node::start(&store_options(MIB, 0).listen("10.0.0.1:7470")).unwrap();
        parent.say("listening");
        parent.expect("finish");
    });
    leader.expect("apart");
    shell(&format!(
        "ip link add name near type veth peer name far netns {}; ip address add 10.0.0.2/24 dev near; ip link set near up",
        leader.id()
    ));
    leader.say("wired");
    leader.expect("listening");
    leader
}

#[test]
#[ignore = "needs namespaces: run `make test-faults`"]
fn a_leader_that_returns_after_a_reboot_misses_no_key() {
    on_paths(&[Path::Tcp], |site| {
        let near = site.at("10.0.0.1:7470").spawn(|site, _| {
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET);
            shell("ip link set lo up");
            let mut leader = boot_leader(site);
            let store = Plan { join: Some(site.address.clone()), ..plan("", "") }.start(site);
            let owner = store.site.peer();
            site.put(&owner, "stored", 0, SMALL);
            site.publish(&owner, "offered", 0, SMALL);

            // The power fails: nothing closes, and nothing is refused.
            shell("ip link delete near");
            leader.kill();
            std::thread::sleep(2 * SHORT_TIMEOUT);
            let leader = boot_leader(site);
            let reader = site.peer();
            ["stored", "offered"].iter().for_each(|key| site.assert_stored(&reader, key, 0, SMALL));
            drop((owner, reader));
            finish([store]);
            leader.finish();
        });
        near.join();
    });
}

/// Runs `body` with clocks that are so many hours ahead. No lease reads the time of day.
fn hours_ahead(hours: u64, body: impl FnOnce()) {
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_sec as u64;
    let (before, seconds) = (now(), hours * 3600);
    unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWTIME);
    std::fs::write("/proc/self/timens_offsets", format!("monotonic {seconds} 0\nboottime {seconds} 0"))
        .unwrap();
    in_child(|| {
        assert!(now() >= before + seconds);
        body();
    });
}

#[test]
#[ignore = "needs namespaces: run `make test-faults`"]
fn leases_last_as_long_when_clocks_differ_by_an_hour_either_way() {
    const LEASE: Duration = Duration::from_secs(3);
    near_and_far(|site| {
        let node = site.spawn(|_, parent| {
            hours_ahead(1, || {
                let node =
                    Node::start(&NodeOptions::default().lease(LEASE).resources("license=2".parse().unwrap()));
                parent.say(node.as_ref().unwrap().address());
                parent.expect("finish");
            })
        });
        let site = site.at(&node.hear::<String>());
        let (reader, owners) = (
            site.peer(),
            [0, 2].map(|hours| {
                site.spawn_with(hours, |site, parent, hours| {
                    hours_ahead(hours, || {
                        let peer = site.peer();
                        site.publish(&peer, &format!("owner {hours}"), 0, SMALL);
                        site.try_put(&peer, &format!("stored {hours}"), 0, SMALL, &patient().ttl(PATIENCE))
                            .unwrap();
                        let _license = peer.reserve(&asking("", "", "license=1")).unwrap();
                        parent.say(std::process::id());
                        parent.expect("finish");
                    })
                })
            }),
        );
        let pids = owners.each_ref().map(|owner| Pid::from_raw(owner.hear::<u32>() as i32).unwrap());
        let (keys, free_licenses) = (["owner 0", "owner 2"], || usage(&reader).free.get("license"));
        let listed = || reader.exists(keys, None, Duration::ZERO).unwrap();

        assert!(!happens_within(LEASE * 3 / 2, || listed() != [true; 2] || free_licenses() > 0.0));
        ["stored 0", "stored 2"].iter().chain(&keys).for_each(|key| _ = site.read(&reader, key, SMALL));
        let stopped = Instant::now();
        pids.iter().for_each(|&pid| kill_process(pid, Signal::STOP).unwrap());
        eventually("a lease ends", || listed() != [true; 2]);
        assert!(stopped.elapsed() > LEASE / 4, "a lease ended after {:?}", stopped.elapsed());
        eventually("both have ended", || listed() == [false; 2] && free_licenses() == 2.0);

        pids.iter().for_each(|&pid| kill_process(pid, Signal::CONT).unwrap());
        keys.iter().for_each(|key| _ = site.read(&reader, key, SMALL));
        owners.into_iter().for_each(Process::finish);
        drop(reader);
        node.finish();
    });
}
