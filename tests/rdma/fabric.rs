//! The guest's four NICs: two for owners and two for readers, their counters, and ways to harm their rails.

use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use tensorwire::NicStats;

use crate::harness::*;

pub const OWNER_NICS: [&str; 2] = ["rxe0", "rxe1"];
pub const READER_NICS: [&str; 2] = ["rxe2", "rxe3"];
pub const PACKET_BYTES: usize = 4096;
/// A rail that is cut counts as failed after a quarter of it.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);

pub fn owner(site: &Site) -> Peer {
    Peer::connect(&site.options().nics(OWNER_NICS)).unwrap()
}

pub fn reader(site: &Site) -> Peer {
    Peer::connect(&site.options().nics(READER_NICS)).unwrap()
}

pub fn impatient_reader(site: &Site, transports: &[Transport]) -> Peer {
    Peer::connect(&site.options().nics(READER_NICS).transports(transports).stall_timeout(STALL_TIMEOUT))
        .unwrap()
}

/// A process that offers "large" and "small" on the owners' NICs, and allows `tcp` too.
pub fn spawn_owner(site: &Site, large_bytes: usize) -> Process {
    let process = site.spawn_with(large_bytes, |site, parent, large_bytes| {
        let options = site.options().nics(OWNER_NICS).transports([Transport::Rdma, Transport::Tcp]);
        let peer = Peer::connect(&options).unwrap();
        site.publish(&peer, "large", 0, large_bytes);
        site.publish(&peer, "small", 0, LARGE);
        parent.say("ready");
        parent.expect("finish");
    });
    process.expect("ready");
    process
}

/// One counter of each of a peer's NICs.
pub fn counts(peer: &Peer, counter: fn(&NicStats) -> u64) -> Vec<u64> {
    peer.stats().unwrap().nics.iter().map(counter).collect()
}

pub fn total(peer: &Peer, counter: fn(&NicStats) -> u64) -> u64 {
    counts(peer, counter).iter().sum()
}

/// A figure in kB from a file of `/proc/self`.
pub fn own_bytes(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    let kib = |line: &str| line.trim_matches([':', ' ', '\t', 'k', 'B']).parse::<usize>().unwrap();
    text.lines().filter_map(|line| line.strip_prefix(field)).map(kib).reduce(|sum, more| sum + more).unwrap()
        * KIB
}

/// What the kernel counts against this process's locked-memory limit.
pub fn pinned_bytes() -> usize {
    own_bytes("status", "VmPin")
}

/// Makes this process an ordinary user's, with that limit.
pub fn limit_locked_memory(len_bytes: usize) {
    let limit = Some(len_bytes as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    // SAFETY: it has no preconditions.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

/// Reads "small" until both rails have carried some of it since the call.
pub fn use_both_rails(site: &Site, reader: &Peer) {
    let before = counts(reader, |nic| nic.read_bytes);
    eventually("both rails carry bytes", || {
        site.read(reader, "small", LARGE);
        counts(reader, |nic| nic.read_bytes).iter().zip(&before).all(|(now, before)| now > before)
    });
}

/// The kernel's count of what the owners' NICs have sent and the readers' have received.
pub fn packets() -> [usize; 4] {
    // The kernel answers from a cache for 10 ms.
    std::thread::sleep(MOMENT);
    [(0, "sent"), (1, "sent"), (2, "rcvd"), (3, "rcvd")].map(|(nic, way)| {
        let path = format!("/sys/class/infiniband/rxe{nic}/ports/1/hw_counters/{way}_pkts");
        std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
    })
}

/// Since `before`, the kernel has seen all of these bytes, and at least a tenth on each NIC.
#[track_caller]
pub fn assert_striped(before: [usize; 4], len_bytes: usize) {
    let moved: Vec<_> =
        packets().iter().zip(before).map(|(now, before)| (now - before) * PACKET_BYTES).collect();
    assert!(moved.iter().all(|&bytes| bytes >= len_bytes / 10), "{moved:?}");
    assert!(moved.chunks(2).all(|side| side[0] + side[1] >= len_bytes), "{moved:?}");
}

fn run(command: &str) {
    let output =
        Command::new("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin; {command}")]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
}

/// What the NIC of this number sends, tampered with until the drop.
pub struct Wire(usize);

impl Wire {
    fn new(nic: usize, netem: &str) -> Self {
        run(&format!("tc qdisc add dev rail{nic} root netem limit 100000 {netem}"));
        Self(nic)
    }

    /// Eight seconds for a megabyte, so that a test has time to act in mid-transfer.
    pub fn slow(nic: usize) -> Self {
        Self::new(nic, "rate 1mbit")
    }

    pub fn cut(nic: usize) -> Self {
        Self::new(nic, "loss 100%")
    }

    /// Cuts them, and loses what they have queued.
    pub fn sever(wires: &[Self]) {
        let cut = |wire: &Self| format!("tc qdisc replace dev rail{} root handle 9: netem loss 100%", wire.0);
        run(&wires.iter().map(cut).collect::<Vec<_>>().join(" && "));
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        run(&format!("tc qdisc del dev rail{} root", self.0));
    }
}

/// A change to the network, until the drop undoes it.
pub struct Changed(&'static str);

impl Changed {
    pub fn new(command: &str, undo: &'static str) -> Self {
        run(command);
        Self(undo)
    }
}

impl Drop for Changed {
    fn drop(&mut self) {
        run(self.0);
    }
}

/// A port without a link, until the drop.
pub struct Unplugged(usize);

impl Unplugged {
    pub fn new(nic: usize) -> Self {
        run(&format!("ip link set port{nic} down"));
        Self::wait_for(nic, false);
        Self(nic)
    }

    fn wait_for(nic: usize, usable: bool) {
        eventually("the port follows its link", || tensorwire::nics(None).unwrap()[nic].usable == usable);
    }
}

impl Drop for Unplugged {
    fn drop(&mut self) {
        run(&format!("ip link set port{} up", self.0));
        Self::wait_for(self.0, true);
    }
}
