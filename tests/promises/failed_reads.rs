//! What a failed read leaves in its destination: old bytes, offered bytes and zeros, and nothing else.
//!
//! Every [`FrozenRead`] that fails checks that too.

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tensorwire::PutOptions;

use crate::harness::*;

/// Stands for what memory holds after a withdrawal. Until its check passes, a reader cannot tell that from an offer.
const REUSED: u8 = 0x5A;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Ending {
    Cancel,
    CloseReader,
    KillOwner,
    FreezeOwner,
}

#[test]
fn bytes_that_were_never_checked_are_cleared_however_the_read_ends() {
    on_every_path(|site| {
        for (ending, kind) in [
            (Ending::Cancel, ErrorKind::Cancelled),
            (Ending::CloseReader, ErrorKind::Closed),
            (Ending::KillOwner, ErrorKind::PeerLost),
            (Ending::FreezeOwner, ErrorKind::PeerLost),
        ] {
            until_caught(|key| {
                let key = &format!("{key}/{ending:?}");
                // On one machine, only the check of a send needs a running owner.
                let is_sent = matches!(ending, Ending::FreezeOwner);
                let mut owner = site.spawn_with((key.to_owned(), is_sent), |site, parent, (key, is_sent)| {
                    let (peer, buffer) = (site.peer(), site.buffer(LONG_READ));
                    buffer.write(0, &vec![REUSED; LONG_READ]);
                    match is_sent {
                        true => peer.send([(key, buffer.view())], FOREVER, &version(0)).unwrap().detach(),
                        false => peer.publish([(key, buffer.view())], &version(0)).unwrap(),
                    }
                    parent.say("published");
                    parent.expect("nothing: it is killed");
                });
                owner.expect("published");
                let reader =
                    if matches!(ending, Ending::FreezeOwner) { site.impatient_peer() } else { site.peer() };
                let (op, target) = begin_long_read(&reader, key, &waiting());
                owner.stop();
                match ending {
                    Ending::Cancel => op.cancel(),
                    Ending::CloseReader => reader.close(),
                    Ending::KillOwner => owner.kill(),
                    Ending::FreezeOwner => {}
                }
                let outcome = ended(&op);
                if !matches!(ending, Ending::KillOwner) {
                    owner.kill();
                }
                outcome.is_err_and(|error| {
                    assert_eq!(error.kind(), kind, "{error}");
                    assert_same(&target.bytes(), &vec![0; LONG_READ], format_args!("after {ending:?}"));
                    true
                })
            });
        }
    });
}

#[test]
fn memory_that_is_cleared_leaves_the_offer_of_its_key() {
    on_every_path(|site| {
        let [owner, replica] = site.peers();
        until_caught(|key| {
            let (_newer, held) = (site.publish(&owner, key, 1, LONG_READ), Buffer::ordinary(LONG_READ));
            replica.publish([(key, held.view())], &version(0)).unwrap();
            let op = replica.fetch_async([(key, held.view())], &waiting()).unwrap();
            eventually("bytes land", || held.has_begun_to_fill() || op.is_done());
            op.cancel();
            let was_caught = ended(&op).is_err();
            assert_eq!(replica.stats().unwrap().offers, u64::from(!was_caught));
            replica.withdraw([key], None, Duration::ZERO).unwrap();
            was_caught
        });
    });
}

#[test]
fn a_revoked_key_is_cleared_within_its_own_bytes_and_its_neighbour_lands() {
    on_every_path(|site| {
        const ROW: usize = 32 * KIB;
        const SIZE: usize = 15 * MIB;
        let owner = site.peer();
        until_caught(|key| {
            let keys = [format!("{key}/revoked"), format!("{key}/kept")];
            let [revoked, _kept] = keys.each_ref().map(|key| site.publish(&owner, key, 0, SIZE));
            let reader = site.spawn_with(keys.clone(), |site, parent, keys| {
                // The two destinations take turns, row by row.
                let (peer, target, shape) =
                    (site.peer(), Buffer::ordinary(2 * SIZE), [(SIZE / ROW) as u64, ROW as u64]);
                let rows = |at| {
                    target.strided(at, DType::U8, &shape, &[2 * ROW as i64, 1]).raw(0, None, None).unwrap()
                };
                let views = [rows(0), rows(ROW)];
                let op = peer.fetch_async(keys.iter().zip(views.clone()), &waiting()).unwrap();
                eventually("bytes land", || target.has_begun_to_fill());
                kill_process(getpid(), Signal::STOP).unwrap();
                parent.say(ended(&op).is_err());
                assert_unspoiled(&views[0].to_vec(), 0, &Payload::of(&keys[0], 0).bytes(SIZE));
                assert_eq!(op.receipt().keys[1].error, None);
                assert_same(&views[1].to_vec(), &Payload::of(&keys[1], 0).bytes(SIZE), "the neighbour");
            });
            reader.wait_until_stopped();
            owner.withdraw([&keys[0]], None, Duration::ZERO).unwrap();
            revoked.mark();
            reader.resume();
            let was_revoked = reader.hear();
            reader.join();
            was_revoked
        });
    });
}

#[test]
fn cancelling_a_read_that_has_barely_begun_leaves_the_rest_alone() {
    on_paths(&[Path::Readv, Path::Ring, Path::Tcp], |site| {
        const HUGE: usize = 4 << 30;
        let ([owner, reader], source) = (site.peers(), site.source("page", 0, MIB));
        let repeated = source.strided(0, DType::U8, &[(HUGE / MIB) as u64, MIB as u64], &[0, 1]);
        owner.publish([("huge", repeated.raw(0, None, None).unwrap())], &version(0)).unwrap();
        let target = Buffer::ordinary(HUGE);
        target.write(HUGE / 2, &[MARKER]);
        let op = reader.fetch_async([("huge", target.view())], &waiting()).unwrap();
        eventually("bytes land", || target.has_begun_to_fill());
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
        assert_eq!((target.read(0, KIB), target.read(HUGE / 2, 1)), (vec![0; KIB], vec![MARKER]));
    });
}

#[test]
fn a_failed_fetch_of_an_offer_into_itself_does_not_clear_the_offer() {
    on_every_path(|site| {
        let peer = site.peer();
        let buffer = site.publish(&peer, "own", 0, 16 * MIB);
        for micros in [0, 300, 1000, 3000, 10_000] {
            let op = peer.fetch_async([("own", buffer.view())], &waiting()).unwrap();
            op.wait(Duration::from_micros(micros));
        }
        buffer.assert_holds(Payload::of("own", 0));
    });
}

#[test]
fn a_key_that_got_one_shard_and_never_finds_the_other_is_not_merely_missing() {
    scenario(|site| {
        const WHOLE: [u64; 1] = [2 * SMALL as u64];
        let [reader, owner] = site.peers();
        until_caught(|key| {
            let other = site.spawn_with(key.to_owned(), |site, parent, key| {
                let (peer, shard) = (site.peer(), site.target(SMALL).view().shard(&[SMALL as u64], &WHOLE));
                peer.publish([(&key, shard.unwrap())], &version(0)).unwrap();
                kill_process(getpid(), Signal::STOP).unwrap();
                // This is sooner than the reader's link can open.
                peer.withdraw([&key], None, Duration::ZERO).unwrap();
                parent.expect("finish");
            });
            let (first, target) = (site.source(key, 0, SMALL), site.target(2 * SMALL));
            owner.publish([(key, first.view().shard(&[0], &WHOLE).unwrap())], &version(0)).unwrap();
            other.wait_until_stopped();
            let op = reader.fetch_async([(key, target.view())], &not_waiting()).unwrap();
            eventually("the first shard lands", || target.read(0, SMALL) == first.bytes());
            other.resume();
            let outcome = ended(&op);
            other.finish();
            outcome.is_err_and(|error| {
                assert_eq!(error.kind(), ErrorKind::Withdrawn, "{error}");
                true
            })
        });
    });
}

#[test]
fn a_reader_that_loses_a_send_after_writing_is_told_so_and_holds_nobody_up() {
    on_every_path(|site| {
        let sender = site.impatient_peer();
        until_caught(|key| {
            let source = site.source(key, 0, LONG_READ);
            let sent = sender.send([(key, source.view())], PATIENCE, &version(0)).unwrap();
            eventually("the send is listed", || exists(&sender, key));
            let slow = site.spawn_with(key.to_owned(), |site, parent, key| {
                let peer = site.peer();
                let (op, target) = begin_long_read(&peer, &key, &not_waiting());
                kill_process(getpid(), Signal::STOP).unwrap();
                if let Err(error) = ended(&op) {
                    assert_eq!(error.kind(), ErrorKind::Withdrawn, "{error}");
                    target.assert_unspoiled(0, Payload::of(&key, 0));
                }
                parent.say("ended");
            });
            slow.wait_until_stopped();
            let has_overtaken = site.fetch(&site.peer(), key, LONG_READ, &not_waiting()).is_ok();
            if has_overtaken {
                ended(&sent).unwrap();
                source.mark();
            }
            slow.resume();
            slow.expect("ended");
            slow.join();
            has_overtaken
        });
    });
}

#[test]
fn a_store_keeps_nothing_of_a_put_that_was_cancelled_while_it_read() {
    scenario(|site| {
        let node = Node::start(&NodeOptions::default().store_bytes(LONG_READ as u64)).unwrap();
        let site = site.at(node.address());
        let (far, near) = (Peer::connect(&site.options().transports([Transport::Tcp])).unwrap(), site.peer());
        let source = site.buffer(LONG_READ);
        source.write(0, &vec![REUSED; LONG_READ]);
        let reserve_all =
            || near.create([("all", LONG_READ as u64)], SHORT_TIMEOUT).map(|mut slots| slots.remove(0));
        until_caught(|key| {
            // A pin lies in the mapping of the whole store, which outlasts it.
            near.put([("all", Buffer::ordinary(LONG_READ).view())], &PutOptions::default()).unwrap();
            let first_byte = near.pin(["all"], &waiting()).unwrap()[0].as_ptr();
            near.delete(["all"], None).unwrap();
            let op = far.put_async([(key, source.view())], &PutOptions::default()).unwrap();
            // SAFETY: `near` keeps the store mapped. The read races with the transfer, and any value will do.
            eventually("bytes land", || unsafe { first_byte.read_volatile() } == REUSED);
            op.cancel();
            // A put that was cancelled too late keeps the room.
            let Ok(slot) = reserve_all() else { return near.delete([key], None).map(|()| false).unwrap() };
            assert!(!slot.view().to_vec().contains(&REUSED));
            true
        });
    });
}
