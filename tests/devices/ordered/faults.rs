//! Peers that die or freeze in a step, and a library that fails or hangs.

use rustix::process::Signal;

use super::*;

/// An owner on a device of its own, which has been read once and then has this fault in its sends.
fn owner_with(site: &Site, reader: &Peer, ordinal: u32, action: &str) -> Process {
    let owner = site.spawn_with((ordinal, action.to_owned()), |site, parent, (ordinal, action)| {
        let owner = peer(site);
        publish(&owner, ordinal, &format!("k{ordinal}"), LARGE);
        parent.expect("arm");
        if !action.is_empty() {
            fault(&format!("{}{action}", call("Send")));
        }
        parent.say("armed");
        parent.expect("finish");
    });
    fetch(reader, 0, &format!("k{ordinal}"), LARGE).unwrap();
    owner.say("arm");
    owner.expect("armed");
    owner
}

fn begin(reader: &Peer, key: &str) -> (Op, Memory) {
    let target = marked(0, LARGE);
    (reader.fetch_async([(key, target.view())], &not_waiting()).unwrap(), target)
}

#[test]
fn an_owner_that_dies_in_a_step_fails_only_its_own_transfers() {
    on_both(|site| {
        let reader = peer(site);
        let (mut doomed, healthy) =
            (owner_with(site, &reader, 1, "@1=freeze:4096"), owner_with(site, &reader, 2, ""));
        let (lost, _target) = begin(&reader, "k1");
        doomed.wait_until_stopped();
        let (queued, target) = begin(&reader, "k2");
        assert_running(&queued);
        doomed.kill();
        assert_fails(ended(&lost), ErrorKind::PeerLost, &["k1"]);
        ended(&queued).unwrap();
        target.assert_holds("k2");
        assert_eq!((counter("comms"), counter("comms_made")), (1, 2));
        healthy.finish();
    });
}

#[test]
fn an_owner_that_freezes_in_a_step_fails_only_its_own_transfers_and_is_read_again_once_it_wakes() {
    on_both(|site| {
        let reader = impatient_peer(site);
        let (frozen, healthy) =
            (owner_with(site, &reader, 1, "@1=freeze:4096"), owner_with(site, &reader, 2, ""));
        let (lost, abandoned) = begin(&reader, "k1");
        frozen.wait_until_stopped();
        let (queued, target) = begin(&reader, "k2");
        assert_fails(ended(&lost), ErrorKind::PeerLost, &["k1", "silent"]);
        ended(&queued).unwrap();
        target.assert_holds("k2");
        frozen.resume();
        fetch(&reader, 0, "k1", LARGE).unwrap();
        abandoned.assert_untouched();
        [frozen, healthy].into_iter().for_each(Process::finish);
    });
}

#[test]
fn a_reader_that_dies_or_freezes_in_a_step_does_not_stop_its_owner() {
    on_both(|site| {
        let (owner, other) = (impatient_peer(site), peer(site));
        publish(&owner, 0, "k", LARGE);
        for signal in [Signal::KILL, Signal::STOP] {
            let mut reader = site.spawn(|site, _| {
                let reader = peer(site);
                fetch(&reader, 1, "k", LARGE).unwrap();
                fault(&format!("{}@1=freeze:0", call("Recv")));
                fetch(&reader, 1, "k", LARGE).unwrap();
            });
            reader.wait_until_stopped();
            reader.signal(signal);
            fetch(&other, 2, "k", LARGE).unwrap();
            eventually("the pair is retired", || counter("comms") == 2);
            reader.kill();
        }
    });
}

#[test]
fn a_receive_whose_sender_aborts_is_never_a_success() {
    on_both(|site| {
        let reader = peer(site);
        let code = if vendor() == Transport::Nccl { 2 } else { 21 };
        let once = owner_with(site, &reader, 1, &format!("@1=async:{code}"));
        fetch(&reader, 0, "k1", LARGE).unwrap();
        assert_eq!(counter("comms_made"), 2, "the step ran again on a new communicator");
        let always = owner_with(site, &reader, 2, &format!("@1+=async:{code}"));
        assert_fails(fetch(&reader, 0, "k2", LARGE), ErrorKind::Device, &["k2", vendor().name()]);
        fetch(&reader, 0, "k1", LARGE).unwrap();
        [once, always].into_iter().for_each(Process::finish);
    });
}

#[test]
fn a_step_that_hangs_fails_but_time_in_line_never_counts() {
    on_both(|site| {
        let reader = impatient_peer(site);
        let owners = [(1, "@1=stall:4096"), (2, "@1=stall:4096"), (3, "")]
            .map(|(ordinal, action)| owner_with(site, &reader, ordinal, action));
        let (start, receives) = (Instant::now(), counter(&call("Recv")));
        let hanging = [begin(&reader, "k1"), begin(&reader, "k2")];
        eventually("a step hangs", || counter(&call("Recv")) > receives);
        fetch(&reader, 0, "k3", LARGE).unwrap();
        assert!(start.elapsed() > SHORT_TIMEOUT, "it was not queued behind a step that hangs");
        for (op, _) in &hanging {
            assert_fails(ended(op), ErrorKind::PeerLost, &["no progress"]);
        }
        fetch(&reader, 0, "k1", LARGE).unwrap();
        owners.into_iter().for_each(Process::finish);
    });
}

#[test]
fn a_cancel_ends_at_once_and_keeps_the_communicator() {
    on_both(|site| {
        let reader = peer(site);
        let owner = owner_with(site, &reader, 1, "@1=freeze:4096");
        let (op, target) = begin(&reader, "k1");
        owner.wait_until_stopped();
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
        owner.resume();
        fetch(&reader, 0, "k1", LARGE).unwrap();
        target.assert_untouched();
        assert_eq!(counter("comms_made"), 1);
        owner.finish();
    });
}

#[test]
fn a_withdrawal_does_not_wait_for_a_step_and_its_reader_never_gets_the_new_contents() {
    on_both(|site| {
        let (owner, source) = (peer(site), of_key(0, "k", STEP + LARGE));
        owner.publish([("k", source.view())], &version(0)).unwrap();
        publish(&owner, 0, "small", SMALL);
        let reader = site.spawn(|site, _| {
            let reader = peer(site);
            fetch(&reader, 1, "small", SMALL).unwrap();
            fault(&format!("{}@1=freeze:0", call("Recv")));
            let target = marked(1, STEP + LARGE);
            assert_fails(reader.fetch([("k", target.view())], &waiting()), ErrorKind::Withdrawn, &["k"]);
            assert!(target.bytes().iter().all(|byte| [0, MARKER].contains(byte)));
            fetch(&reader, 1, "small", SMALL).unwrap();
            assert_eq!(counter("comms_made"), 1);
        });
        reader.wait_until_stopped();
        promptly(|| owner.withdraw(["k"], None, Duration::ZERO)).unwrap();
        assert!(!source.is_in_use());
        drop(source);
        reader.resume();
        reader.join();
    });
}

#[test]
fn the_steps_that_a_revoked_read_has_taken_are_cleared() {
    on_both(|site| {
        let owner = peer(site);
        publish(&owner, 0, "k", STEP + LARGE);
        publish(&owner, 0, "small", SMALL);
        let reader = site.spawn(|site, _| {
            let (reader, target) = (peer(site), marked(1, STEP + LARGE));
            fetch(&reader, 1, "small", SMALL).unwrap();
            fault(&format!("{}@2=freeze:0", call("Recv")));
            assert_fails(reader.fetch([("k", target.view())], &waiting()), ErrorKind::Withdrawn, &["k"]);
            target.assert_cleared("k");
        });
        reader.wait_until_stopped();
        owner.withdraw(["k"], None, Duration::ZERO).unwrap();
        reader.resume();
        reader.join();
    });
}

#[test]
fn an_owner_that_dies_while_the_communicator_is_made_fails_its_transfer_at_once() {
    let machine = || Machine::new().set("DOUBLES_HCCL_TIMEOUT_MS", "3000");
    on_both_with(machine, |site| {
        let init =
            if vendor() == Transport::Nccl { "ncclCommInitRankConfig" } else { "HcclCommInitRootInfoConfig" };
        let mut doomed = site.spawn_with(init.to_owned(), |site, parent, init| {
            fault(&format!("{init}=sleep:600000"));
            let owner = peer(site);
            publish(&owner, 1, "k1", LARGE);
            parent.say("published");
            parent.expect("finish");
        });
        doomed.expect("published");
        let (reader, owner) = (peer(site), peer(site));
        let (op, _target) = begin(&reader, "k1");
        eventually("the creation begins", || counter(init) == 1);
        doomed.kill();
        assert_fails(ended(&op), ErrorKind::PeerLost, &["k1"]);
        publish(&owner, 2, "k2", SMALL);
        fetch(&reader, 0, "k2", SMALL).unwrap();
    });
}

#[test]
fn an_hccl_call_that_fails_on_the_device_is_never_a_success() {
    on_vendor("npu", Machine::new(), |site| {
        let reader = peer(site);
        let (healthy, failing) =
            (owner_with(site, &reader, 1, ""), owner_with(site, &reader, 2, "@1+=fail:507899"));
        for call in ["HcclRecv", "aclrtMemcpyAsync"] {
            let made = counter("comms_made");
            fault(&format!("{call}@1=fail:507899"));
            fetch(&reader, 0, "k1", LARGE).unwrap();
            assert_eq!(counter("comms_made"), made + 1, "the step ran again on a new communicator");
        }
        assert_fails(
            fetch(&reader, 0, "k2", LARGE),
            ErrorKind::Device,
            &["k2", "a task on the device failed"],
        );
        [healthy, failing].into_iter().for_each(Process::finish);
    });
}

#[test]
fn a_call_that_cannot_be_aborted_keeps_its_staging_memory_and_fails_later_steps() {
    let body = |site: &Site| {
        let reader = peer(site);
        let owner = owner_with(site, &reader, 1, "");
        let code = if vendor() == Transport::Nccl { 2 } else { 21 };
        fault(&format!("{}@1=async:{code}", call("Recv")));
        fault("ncclCommAbort|HcclCommDestroy=4");
        assert_fails(fetch(&reader, 0, "k1", LARGE), ErrorKind::Device, &["k1", "could not be aborted"]);
        owner.finish();
        reader.close();
        // Longer than memory is set aside after an abort that has worked.
        assert!(!happens_within(Duration::from_secs(6), || counter("allocations") == 0));
    };
    on_both_with(|| Machine::new().allow_leaks(), body);
}
