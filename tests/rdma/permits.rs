//! An unlisted offer that has been read is read again by the NICs alone, and every promise holds.

use std::sync::atomic::{AtomicBool, Ordering};

use super::fabric::*;
use crate::harness::*;

guest_tests! {
    repeated_reads_need_no_answer_from_their_owner,
    a_permit_whose_recall_is_late_gives_no_old_answer,
    ; full:
    a_new_version_is_seen_and_then_needs_no_answer_either,
    listed_offers_sends_and_short_runs_are_asked_for_each_time,
    a_grace_waits_for_the_reader_in_flight_and_for_no_idle_or_dead_one,
    without_a_grace_the_read_in_flight_is_withdrawn_and_cleared,
    reads_that_race_with_withdrawing_and_overwriting_never_give_wrong_bytes,
    a_killed_owner_fails_the_read_in_flight_and_the_next,
    with_its_rails_cut_a_reader_asks_over_tcp,
    a_reader_that_cannot_pin_its_target_asks,
}

fn publish(site: &Site, owner: &Peer, key: &str, number: u64, len_bytes: usize) -> Buffer {
    let source = site.source(key, number, len_bytes);
    owner.publish([(key, source.view())], &version(number).listed(false)).unwrap();
    source
}

fn from(owner: &Peer) -> FetchOptions {
    not_waiting().source(owner.contact())
}

/// Only reads by a permit count as mapped, in host memory.
fn permitted_bytes(site: &Site, reader: &Peer) -> u64 {
    site.stats(reader).mapped_bytes
}

/// Reads a key until that goes by a permit, which takes the owner a registration.
fn get_permit(site: &Site, reader: &Peer, key: &str, len_bytes: usize, options: &FetchOptions) {
    let before = permitted_bytes(site, reader);
    eventually("a read goes by its permit", || {
        site.fetch(reader, key, len_bytes, options).unwrap();
        permitted_bytes(site, reader) > before
    });
}

/// A process that offers "key", and how to name it.
fn spawn_source(site: &Site, len_bytes: usize) -> (Process, FetchOptions) {
    let source = site.spawn_with(len_bytes, |site, parent, len_bytes| {
        let options = site.options().nics(OWNER_NICS).transports([Transport::Rdma, Transport::Tcp]);
        let peer = Peer::connect(&options).unwrap();
        publish(site, &peer, "key", 0, len_bytes);
        parent.say(peer.contact());
        parent.expect("finish");
    });
    let options = not_waiting().source(source.hear::<String>());
    (source, options)
}

/// A read of "key" by its permit that has begun on slow wires, and cannot end for seconds.
fn start_reading(site: &Site, reader: &Peer, options: &FetchOptions) -> ([Wire; 2], Buffer, Op) {
    get_permit(site, reader, "key", LARGE, options);
    let (wires, target) = ([0, 1].map(Wire::slow), Buffer::ordinary(LARGE));
    let op = reader.fetch_async([("key", target.view())], options).unwrap();
    eventually("bytes land", || target.has_begun_to_fill());
    (wires, target, op)
}

fn repeated_reads_need_no_answer_from_their_owner(site: &Site) {
    const KEYS: [(&str, usize); 3] = [("byte", 1), ("short", 40 * KIB), ("large", LARGE)];
    const BLOCK_BYTES: usize = 4 * KIB;
    const IDS: [i64; 3] = [6, 1, 3];
    let owner = site.spawn(|site, parent| {
        let peer = owner(site);
        KEYS.iter().for_each(|&(key, len_bytes)| _ = publish(site, &peer, key, 0, len_bytes));
        let cache = site.source("blocks", 0, 8 * BLOCK_BYTES).shaped(DType::U8, &[8, BLOCK_BYTES as u64]);
        peer.publish([("blocks", cache.blocks(&IDS, 0).unwrap())], &version(0).listed(false)).unwrap();
        parent.say(peer.contact());
        parent.expect("finish");
    });
    let (reader, options) = (reader(site), not_waiting().source(owner.hear::<String>()));
    let read_all = || {
        let (targets, blocks) = (KEYS.map(|key| site.target(key.1)), site.target(3 * BLOCK_BYTES));
        let batch = KEYS.iter().zip(&targets).map(|(key, target)| (key.0, target.view()));
        let batch = batch.chain([("blocks", blocks.shaped(DType::U8, &[3, BLOCK_BYTES as u64]))]);
        let before = permitted_bytes(site, &reader);
        let receipt = reader.fetch(batch, &options).unwrap();
        KEYS.iter().zip(&targets).for_each(|(key, target)| target.assert_holds(Payload::of(key.0, 0)));
        let block = |id| Payload::of("blocks", 0).range(id as usize * BLOCK_BYTES, BLOCK_BYTES);
        assert_same(&blocks.bytes(), &IDS.map(block).concat(), "the blocks");
        permitted_bytes(site, &reader) - before == receipt.bytes
    };
    eventually("every key has its permit", read_all);

    owner.stop();
    assert!(read_all());
    for (key, len_bytes) in KEYS {
        site.fetch(&reader, key, len_bytes, &options.clone().version(0)).unwrap();
    }
    let part = site.target(100);
    reader.fetch([("large", part.view().raw(0, None, Some(77)).unwrap())], &options).unwrap();
    assert_same(&part.bytes(), &Payload::of("large", 0).range(77, 100), "the part");
    let tensors = reader.get(["short"], &options).unwrap();
    assert_same(&tensors[0].view().to_vec(), &Payload::of("short", 0).bytes(40 * KIB), "the tensor");
    owner.resume();
    owner.finish();
}

fn a_permit_whose_recall_is_late_gives_no_old_answer(site: &Site) {
    let (owner, reader) = (owner(site), reader(site));
    let keys = ["withdrawn", "replaced", "resized", "kept"];
    let sources = keys.map(|key| publish(site, &owner, key, 0, SMALL));
    keys.iter().for_each(|key| get_permit(site, &reader, key, SMALL, &from(&owner)));

    // The links run over loopback, and the rails do not.
    let _late = Changed::new("tc qdisc add dev lo root netem delay 1s", "tc qdisc del dev lo root");
    owner.withdraw(["withdrawn"], None, Duration::ZERO).unwrap();
    sources[0].fill(Payload::of("secret", 0));
    publish(site, &owner, "replaced", 1, SMALL);
    publish(site, &owner, "resized", 1, 2 * SMALL);
    let (before, targets) = (packets(), [1, 1, 2, 1].map(|times| site.target(times * SMALL)));
    let batch = keys.iter().zip(&targets).map(|(key, target)| (key, target.view()));
    let op = reader.fetch_async(batch, &from(&owner)).unwrap();
    assert_fails(ended(&op), ErrorKind::NotFound, &["withdrawn"]);
    assert_ne!(packets(), before, "the recall was not late");
    targets[0].assert_untouched();
    for (index, number) in [(1, 1), (2, 1), (3, 0)] {
        assert_eq!(op.receipt().keys[index].version, Some(number));
        targets[index].assert_holds(Payload::of(keys[index], number));
    }
}

fn a_new_version_is_seen_and_then_needs_no_answer_either(site: &Site) {
    let (owner, reader) = (owner(site), reader(site));
    let read = |options: FetchOptions| site.fetch(&reader, "key", SMALL, &options).unwrap();
    for number in 0..3 {
        publish(site, &owner, "key", number, SMALL);
        assert_eq!((read(from(&owner)), read(from(&owner).version(0))), (number, 0));
        get_permit(site, &reader, "key", SMALL, &from(&owner));
    }
    owner.withdraw(["key"], Some(2), Duration::ZERO).unwrap();
    assert_eq!(read(from(&owner)), 1);
    get_permit(site, &reader, "key", SMALL, &from(&owner));

    let batch = [("key", site.source("key", 3, SMALL).view())];
    let send = owner.send(batch, PATIENCE, &version(3).listed(false)).unwrap();
    assert_eq!(read(from(&owner)), 3);
    ended(&send).unwrap();
}

fn listed_offers_sends_and_short_runs_are_asked_for_each_time(site: &Site) {
    let (owner, reader) = (owner(site), reader(site));
    site.publish(&owner, "listed", 0, LARGE);
    let square = site.source("square", 0, 10_000).shaped(DType::U8, &[100, 100]);
    owner.publish([("square", square.clone())], &version(0).listed(false)).unwrap();
    let batch = [("sent", site.source("sent", 0, LARGE).view())];
    let send = owner.send(batch, PATIENCE, &version(0).listed(false)).unwrap();
    for _ in 0..3 {
        site.fetch(&reader, "listed", LARGE, &from(&owner)).unwrap();
        site.fetch(&reader, "sent", LARGE, &from(&owner).readers(3)).unwrap();
        let target = site.target(10_000).strided(0, DType::U8, &[100, 100], &[1, 100]);
        reader.fetch([("square", target.clone())], &from(&owner)).unwrap();
        assert_same(&target.to_vec(), &square.to_vec(), "the square");
    }
    ended(&send).unwrap();
    assert_eq!(permitted_bytes(site, &reader), 0);
}

fn a_grace_waits_for_the_reader_in_flight_and_for_no_idle_or_dead_one(site: &Site) {
    let (owner, idle, reader) = (owner(site), reader(site), reader(site));
    let source = publish(site, &owner, "key", 0, LARGE);
    get_permit(site, &idle, "key", LARGE, &from(&owner));
    let mut frozen = site.spawn_with(owner.contact().to_owned(), |site, parent, contact| {
        let reader = self::reader(site);
        get_permit(site, &reader, "key", LARGE, &not_waiting().source(contact));
        parent.say("ready");
        parent.expect("finish");
    });
    frozen.expect("ready");
    frozen.stop();
    let (wires, target, op) = start_reading(site, &reader, &from(&owner));
    let withdrawal = owner.withdraw_async(["key"], None, 10 * PATIENCE).unwrap();
    assert_fails(site.fetch(&idle, "key", LARGE, &from(&owner)), ErrorKind::NotFound, &["key"]);
    frozen.kill();
    assert_running(&withdrawal);
    assert!(!op.is_done());
    drop(wires);
    ended(&op).unwrap();
    target.assert_holds(Payload::of("key", 0));
    promptly(|| ended(&withdrawal).unwrap());
    assert!(!source.is_in_use());
}

fn without_a_grace_the_read_in_flight_is_withdrawn_and_cleared(site: &Site) {
    let (owner, reader) = (owner(site), reader(site));
    for keeps_registration in [true, false] {
        let source = site.source("key", 0, LARGE);
        let mut view = Some(source.view());
        owner.publish([("key", view.clone().unwrap())], &version(0).listed(false)).unwrap();
        view.take_if(|_| !keeps_registration);
        let (wires, target, op) = start_reading(site, &reader, &from(&owner));
        owner.withdraw(["key"], None, Duration::ZERO).unwrap();
        source.fill(Payload::of("secret", 0));
        drop(wires);
        assert_fails(ended(&op), ErrorKind::Withdrawn, &["key"]);
        target.assert_unspoiled(0, Payload::of("key", 0));
    }
}

fn reads_that_race_with_withdrawing_and_overwriting_never_give_wrong_bytes(site: &Site) {
    const LEN_BYTES: usize = 48 * KIB;
    let (owner, reader, source) = (owner(site), reader(site), site.source("key", 0, LEN_BYTES));
    let (view, is_over) =
        (owner.register(&[source.view()]).unwrap().layer(0).unwrap(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let target = site.target(LEN_BYTES);
                match reader.fetch([("key", target.view())], &from(&owner)) {
                    Ok(receipt) => target.assert_holds(Payload::of("key", receipt.keys[0].version.unwrap())),
                    Err(error) if error.kind() == ErrorKind::NotFound => target.assert_untouched(),
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::Withdrawn, "{error}");
                        assert!(target.bytes().iter().all(|&byte| byte == 0));
                    }
                }
            }
        });
        for number in 0..100 {
            source.fill(Payload::of("key", number));
            let before = permitted_bytes(site, &reader);
            owner.publish([("key", view.clone())], &version(number).listed(false)).unwrap();
            if !happens_within(PATIENCE, || permitted_bytes(site, &reader) > before || reading.is_finished())
            {
                break;
            }
            std::thread::sleep(Duration::from_micros(100 * number));
            owner.withdraw(["key"], None, Duration::ZERO).unwrap();
        }
        is_over.store(true, Ordering::Relaxed);
    });
    assert!(permitted_bytes(site, &reader) >= 100 * LEN_BYTES as u64);
}

fn a_killed_owner_fails_the_read_in_flight_and_the_next(site: &Site) {
    let ((mut owner, options), reader) = (spawn_source(site, LARGE), reader(site));
    let (_wires, target, op) = start_reading(site, &reader, &options);
    owner.kill();
    assert_fails(promptly(|| ended(&op)), ErrorKind::PeerLost, &["key"]);
    target.assert_unspoiled(0, Payload::of("key", 0));
    assert_fails(site.fetch(&reader, "key", LARGE, &options), ErrorKind::PeerLost, &["key"]);
}

fn with_its_rails_cut_a_reader_asks_over_tcp(site: &Site) {
    let (owner, options) = spawn_source(site, SMALL);
    let reader = impatient_reader(site, &[Transport::Rdma, Transport::Tcp]);
    get_permit(site, &reader, "key", SMALL, &options);
    let (_cut, before) = ([0, 1].map(Wire::cut), permitted_bytes(site, &reader));
    (0..2).for_each(|_| _ = site.fetch(&reader, "key", SMALL, &options).unwrap());
    assert_eq!(permitted_bytes(site, &reader), before);
    owner.finish();
}

fn a_reader_that_cannot_pin_its_target_asks(site: &Site) {
    const LEN_BYTES: usize = 8 * KIB;
    let owner = owner(site);
    let view = owner.register(&[site.source("key", 0, LEN_BYTES).view()]).unwrap().layer(0).unwrap();
    owner.publish([("key", view)], &version(0).listed(false)).unwrap();
    site.spawn_with(owner.contact().to_owned(), |site, _, contact| {
        // It has room for the slots, and not for the target's segment as well.
        limit_locked_memory(3 * MIB);
        let (reader, options) =
            (Peer::connect(&site.options().nics(["rxe2"])).unwrap(), not_waiting().source(contact));
        get_permit(site, &reader, "key", LEN_BYTES, &options);
        let (target, before) = (Buffer::mappable(4 * MIB), permitted_bytes(site, &reader));
        reader.fetch([("key", target.strided(0, DType::U8, &[LEN_BYTES as u64], &[1]))], &options).unwrap();
        assert_same(&target.read(0, LEN_BYTES), &Payload::of("key", 0).bytes(LEN_BYTES), "the target");
        assert_eq!(permitted_bytes(site, &reader), before);
    })
    .join();
}
