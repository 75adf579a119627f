//! Ended means untouched: after an op or a withdrawal, the memory is its owner's again.

use rustix::process::Signal;

use crate::harness::*;

/// Freezes a reader in mid-read, lets `take_back` end the offer and reuse its memory, and requires
/// that the reader then fails with `Withdrawn`. A reader that was quicker has the original bytes.
fn revoke_in_mid_read(site: &Site, take_back: impl Fn(&Peer, &str, Buffer)) {
    let owner = site.peer();
    until_caught(|key| {
        let buffer = site.publish(&owner, key, 0, LONG_READ);
        let read = FrozenRead::start(site, key);
        promptly(|| take_back(&owner, key, buffer));
        let outcome = read.resume();
        outcome.is_err_and(|failure| {
            failure.assert_is(ErrorKind::Withdrawn, key);
            true
        })
    });
    site.publish(&owner, "afterwards", 0, LARGE);
    site.read(&site.peer(), "afterwards", LARGE);
}

#[test]
fn a_withdraw_and_overwrite_in_mid_read_fails_the_reader() {
    on_every_path(|site| {
        revoke_in_mid_read(site, |owner, key, buffer| {
            owner.withdraw([key], None, Duration::ZERO).unwrap();
            buffer.mark();
        });
    });
}

#[test]
fn a_withdraw_and_unmap_in_mid_read_fails_the_reader_and_crashes_nobody() {
    on_every_path(|site| {
        revoke_in_mid_read(site, |owner, key, buffer| {
            owner.withdraw([key], None, MOMENT).unwrap();
            assert!(!buffer.is_in_use(), "the withdrawn memory is still held");
            drop(buffer);
        });
    });
}

#[test]
fn without_splicing_too_a_reader_keeps_nothing_of_what_the_memory_holds_next() {
    const SECRET: [u8; 8] = *b"reused!!";
    on_paths(&[Path::Tcp], |site| {
        until_caught(|key| {
            let owner = site.spawn_with(key.to_owned(), |site, parent, key| {
                // SAFETY: the process has no peer yet, and so no thread that reads variables.
                unsafe { std::env::set_var("TENSORWIRE_TCP_SPLICE", "0") };
                let peer = site.peer();
                let buffer = site.publish(&peer, &key, 0, LONG_READ);
                parent.expect("reuse");
                peer.withdraw([&key], None, Duration::ZERO).unwrap();
                buffer.write(0, &SECRET.repeat(LONG_READ / 8));
                parent.say("reused");
                parent.expect("end");
            });
            let reader = site.spawn_with(key.to_owned(), |site, parent, key| {
                let peer = site.peer();
                let (op, target) = begin_long_read(&peer, &key, &waiting());
                rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
                parent.say(ended(&op).is_err());
                assert!(!target.bytes().as_chunks().0.contains(&SECRET));
            });
            reader.wait_until_stopped();
            owner.say("reuse");
            owner.expect("reused");
            reader.resume();
            let was_revoked = reader.hear();
            reader.join();
            owner.say("end");
            owner.join();
            was_revoked
        });
    });
}

#[test]
fn closing_the_owner_and_overwriting_in_mid_read_fails_the_reader() {
    on_every_path(|site| {
        until_caught(|key| {
            let owner = site.peer();
            let buffer = site.publish(&owner, key, 0, LONG_READ);
            let read = FrozenRead::start(site, key);
            promptly(|| owner.close());
            assert!(!buffer.is_in_use(), "a closed peer still holds its offer");
            buffer.mark();
            read.resume().is_err()
        });
    });
}

#[test]
fn a_cancelled_send_is_not_read_once_its_memory_is_reused() {
    on_every_path(|site| {
        let sender = site.peer();
        until_caught(|key| {
            let buffer = site.source(key, 0, LONG_READ);
            let op = sender.send([(key, buffer.view())], PATIENCE, &version(0)).unwrap();
            let read = FrozenRead::start(site, key);
            op.cancel();
            let sent = ended(&op);
            buffer.mark();
            let Err(failure) = read.resume() else {
                return false;
            };
            failure.assert_is(ErrorKind::Withdrawn, key);
            assert_fails(sent, ErrorKind::Cancelled, &[]);
            true
        });
    });
}

/// Stops an owner in mid-read and lets `end` finish the reader's op, saying whether that cut it
/// short. Whatever the owner sends once it resumes must not reach the destination.
fn end_in_mid_read(site: &Site, connect: fn(&Site) -> Peer, end: impl Fn(Op) -> bool) {
    let reader = connect(site);
    until_caught(|key| {
        let next = format!("{key}/next");
        let (owner, _) = site.spawn_owner(&[(key, LONG_READ), (&next, 4 * MIB)]);
        let (op, target) = begin_long_read(&reader, key, &waiting());
        owner.signal(Signal::STOP);
        let caught = promptly(|| end(op));
        assert!(!target.is_in_use(), "an ended op still holds its view");
        target.mark();
        owner.resume();
        site.read(&reader, &next, 4 * MIB);
        owner.finish();
        target.assert_untouched();
        caught
    });
    site.assert_path_taken(&reader);
}

fn failed_with(op: &Op, kind: ErrorKind) -> bool {
    ended(op).is_err_and(|error| {
        assert_eq!(error.kind(), kind, "{error}");
        true
    })
}

#[test]
fn a_marker_written_after_a_cancel_stays_intact() {
    on_every_path(|site| {
        end_in_mid_read(site, Site::peer, |op| {
            op.cancel();
            failed_with(&op, ErrorKind::Cancelled)
        });
    });
}

#[test]
fn a_marker_written_after_dropping_a_running_fetch_stays_intact() {
    on_every_path(|site| end_in_mid_read(site, Site::peer, |op| !op.is_done()));
}

#[test]
fn a_marker_written_after_a_stall_timeout_stays_intact() {
    on_paths(&[Path::Ring, Path::Tcp], |site| {
        end_in_mid_read(site, Site::impatient_peer, |op| failed_with(&op, ErrorKind::PeerLost));
    });
}

#[test]
fn a_marker_written_after_closing_the_reader_stays_intact() {
    on_every_path(|site| {
        until_caught(|key| {
            let (owner, _) = site.spawn_owner(&[(key, LONG_READ)]);
            let reader = site.peer();
            let (op, target) = begin_long_read(&reader, key, &waiting());
            promptly(|| reader.close());
            assert!(op.is_done());
            target.mark();
            owner.finish();
            target.assert_untouched();
            failed_with(&op, ErrorKind::Closed)
        });
    });
}

#[test]
fn a_reply_that_comes_after_the_cancel_is_not_written() {
    on_every_path(|site| {
        let (owner, _) =
            site.spawn_sender(&[("first", LARGE)], &[("small", SMALL), ("large", LARGE), ("last", LARGE)]);
        let reader = site.peer();
        site.read(&reader, "first", LARGE);
        owner.stop();
        let targets = [("small", site.target(SMALL)), ("large", site.target(LARGE))];
        let batch = targets.iter().map(|(key, target)| (key, target.view()));
        let op = reader.fetch_async(batch, &waiting()).unwrap();
        assert_running(&op);
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
        targets.iter().for_each(|(_, target)| target.mark());

        owner.resume();
        site.read(&reader, "last", LARGE);
        targets.iter().for_each(|(_, target)| target.assert_untouched());
        owner.finish();
    });
}

#[test]
fn cancelling_one_fetch_leaves_the_others_on_the_same_link_whole() {
    on_every_path(|site| {
        const SIZE: usize = 4 * MIB + 5;
        let keys = ["a", "b", "c", "d"];
        let (owner, _) = site.spawn_owner(&keys.map(|key| (key, SIZE)));
        let reader = site.peer();
        let targets = keys.map(|_| site.target(SIZE));
        for round in 0..12 {
            let start = |i: usize| reader.fetch_async([(keys[i], targets[i].view())], &waiting());
            let ops = [0, 1, 2, 3].map(|index| start(index).unwrap());
            let victim = round % 4;
            ops[victim].wait(Duration::from_micros(round as u64 * 250));
            ops[victim].cancel();
            failed_with(&ops[victim], ErrorKind::Cancelled);
            targets[victim].mark();
            for index in (0..4).filter(|&index| index != victim) {
                ended(&ops[index]).unwrap();
                targets[index].assert_holds(Payload::of(keys[index], 0));
                targets[index].mark();
            }
            targets[victim].assert_untouched();
        }
        owner.finish();
    });
}
