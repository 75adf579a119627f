//! A good guest: signals, exits and idle cores stay the host program's.
//!
//! That nothing is printed and no file is left is checked by the harness, in every scenario.

use std::os::fd::BorrowedFd;

use rustix::io::{FdFlags, fcntl_getfd};
use rustix::time::{ClockId, clock_gettime};

use crate::harness::*;

/// A node and two peers that have moved enough to start every thread and link they will need.
fn busy_cluster(site: &Site) -> (Peer, Peer, Node) {
    let node = Node::start(&NodeOptions::default()).unwrap();
    let [owner, reader] = site.at(node.address()).peers();
    site.publish(&owner, "weights", 0, 16 * MIB);
    site.read(&reader, "weights", 16 * MIB);
    site.assert_path_taken(&reader);
    (owner, reader, node)
}

/// A signal set from a `status` file, without the two signals that the C library's threads use.
fn signals(task: impl AsRef<std::path::Path>, field: &str) -> Option<u64> {
    let set = u64::from_str_radix(&procfs::status(task, field)?, 16).unwrap();
    Some(set & !(bit(32) | bit(33)))
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

#[test]
fn no_signal_is_handled_or_ignored_and_none_is_delivered_to_a_library_thread() {
    on_every_path(|site| {
        let child = site.spawn(|site, _| {
            let state = || ["SigCgt", "SigIgn", "SigBlk"].map(|set| signals("/proc/self", set));
            let (before, own_threads) = (state(), procfs::threads());
            let _cluster = busy_cluster(site);
            assert_eq!(state(), before);

            let asynchronous = [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGCHLD];
            let wanted: u64 = asynchronous.map(bit).iter().sum();
            for thread in procfs::threads().iter().filter(|t| !own_threads.contains(t)) {
                let name = procfs::status(thread, "Name");
                let blocked = signals(thread, "SigBlk").unwrap_or(wanted);
                assert_eq!(blocked & wanted, wanted, "thread {name:?} takes signals");
            }
        });
        child.join();
    });
}

#[test]
fn signals_that_the_host_handles_do_not_break_a_blocking_call() {
    extern "C" fn do_nothing(_: i32) {}

    on_every_path(|site| {
        let reader = site.spawn(|site, parent| {
            // SAFETY: all zeros is a valid `sigaction`, and the handler does nothing. Without
            // SA_RESTART, system calls fail with EINTR as they do under Python.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = do_nothing as extern "C" fn(i32) as usize;
                assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
            }
            parent.say("handling");
            let peer = site.peer();
            site.read(&peer, "weights", 16 * MIB);
            site.publish(&peer, "done", 0, SMALL);
            parent.expect("finish");
        });
        reader.expect("handling");
        let (owner, source) = (site.peer(), site.source("weights", 0, 16 * MIB));
        let interrupt_until = |op: &Op| {
            while !op.wait(Duration::from_micros(200)) {
                reader.signal(rustix::process::Signal::USR1);
            }
        };
        interrupt_until(&owner.get_async(["absent"], &waiting().wait(MOMENT)).unwrap());
        owner.publish([("weights", source.view())], &version(0)).unwrap();
        let done = owner.get_async(["done"], &waiting()).unwrap();
        interrupt_until(&done);
        done.result().unwrap();
        reader.finish();
    });
}

#[test]
fn idle_peers_and_a_blocked_wait_use_under_two_percent_of_a_core() {
    on_paths(&[Path::Mapped, Path::Ring, Path::Tcp], |site| {
        const PERIOD: Duration = Duration::from_secs(1);
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (owner, reader, _node) = busy_cluster(site);
        let _unread = site.send(&owner, "unread", SMALL);
        let waiter = reader.get_async(["absent"], &waiting()).unwrap();
        assert_running(&waiter);

        let before = cpu_time();
        std::thread::sleep(PERIOD / 2);
        assert!(!waiter.wait(PERIOD / 2));
        let used = cpu_time() - before;
        assert!(used < PERIOD / 50, "{used:?} of CPU time in {PERIOD:?}");
    });
}

#[test]
fn every_descriptor_is_closed_on_exec() {
    on_every_path(|site| {
        let child = site.spawn(|site, _| {
            let inherited = procfs::descriptors();
            let (_cluster, _queue) = (busy_cluster(site), Queue::new().unwrap());
            let mut opened = procfs::descriptors();
            opened.retain(|fd| !inherited.contains(fd));
            assert!(!opened.is_empty());
            for fd in opened {
                // SAFETY: reading the flags is harmless even if the descriptor has just closed.
                let flags = fcntl_getfd(unsafe { BorrowedFd::borrow_raw(fd) });
                assert_ne!(flags, Ok(FdFlags::empty()), "descriptor {fd}");
            }
        });
        child.join();
    });
}

#[test]
fn a_process_holds_no_named_file_that_kill_9_could_leave_behind() {
    on_every_path(|site| {
        let mut child = site.spawn(|site, parent| {
            let inherited = procfs::named_files(std::process::id());
            let _cluster = busy_cluster(site);
            parent.say(inherited);
            parent.expect("finish");
        });
        let inherited: Vec<String> = child.hear();
        assert_eq!(procfs::named_files(child.id()), inherited);
        child.kill();
    });
}

#[test]
fn a_process_may_exit_with_work_pending_and_nothing_closed() {
    on_every_path(|site| {
        let (owner, _) = site.spawn_owner(&[("weights", LONG_READ)]);
        let child = site.spawn(|site, _| {
            let peer = site.peer();
            let _unread = site.send(&peer, "unread", LARGE);
            let _waiter = peer.get_async(["absent"], &waiting()).unwrap();
            let _read = begin_long_read(&peer, "weights", &waiting());
            std::process::exit(0);
        });
        promptly(|| child.join());
        let observer = site.peer();
        eventually("its send goes", || !exists(&observer, "unread"));
        owner.finish();
    });
}
