//! What owners, readers and writers do. Memory is reused the moment that a promise allows it.

use std::sync::atomic::Ordering::SeqCst;

use tensorwire::{OfferOptions, PutOptions};

use super::TIMEOUT;
use super::cast::*;
use super::ledger::Verb;
use super::worker::Worker;
use crate::harness::*;

const BLOCK_BYTES: usize = 4 * KIB;

/// Its pages are there from the start, so that they do not count as growth.
fn buffer(len_bytes: usize, mappable: bool) -> Buffer {
    let buffer = if mappable { Buffer::mappable(len_bytes) } else { Buffer::ordinary(len_bytes) };
    buffer.mark();
    buffer
}

fn front(buffer: &Buffer, len_bytes: usize) -> View {
    buffer.strided(0, DType::U8, &[len_bytes as u64], &[1])
}

fn offer_options(stamp: u64) -> OfferOptions {
    version(stamp).listed(is_listed(stamp))
}

/// Publishes, withdraws and sends, listed or not.
pub fn own(worker: &mut Worker) {
    let (number, calls, ledger) = (worker.part.number, worker.calls, worker.calls.ledger);
    let buffers = |parity| -> Vec<_> {
        (0..SIZES.len()).map(|size| buffer(SIZES[size], (size + number) % 2 == parity)).collect()
    };
    let (published, sent) = (buffers(0), buffers(1));
    let (mut versions, mut sends) = ([0; SIZES.len()], SIZES.map(|_| None::<(Op, Instant)>));
    post_contact(number, worker.peer.contact());
    if worker.part.lasts() {
        let anchor = View::from_bytes(contents(ANCHORS[0], 0, LARGE), DType::U8, &[LARGE as u64]).unwrap();
        let publish = || worker.peer.publish([(ANCHORS[0], anchor.clone())], &version(0));
        while calls.make(Verb::Publish, publish).is_none() {}
    }
    while worker.goes_on() {
        let Worker { peer, dice, .. } = worker;
        let size = dice.below(SIZES.len());
        let (name, grace) = (key("published", number, size), dice.millis(0..2) * 5);
        calls.make(Verb::Withdraw, || peer.withdraw([&name], None, grace));
        ledger.withdrawn[number][size].fetch_max(versions[size], SeqCst);
        versions[size] = ledger.stamp();
        published[size].mark();
        published[size].write(0, &contents(&name, versions[size], SIZES[size]));
        let batch = [(&name, published[size].view())];
        let verb = if is_listed(versions[size]) { Verb::Publish } else { Verb::Unlisted };
        calls.make(verb, || peer.publish(batch, &offer_options(versions[size])));

        let size = dice.below(SIZES.len());
        if let Some((op, _)) = sends[size].as_ref().filter(|_| dice.one_in(16)) {
            op.cancel();
        }
        if let Some((op, _)) =
            sends[size].take_if(|(op, since)| op.is_done() || since.elapsed() > TIMEOUT * 2)
        {
            calls.make(Verb::Send, || op.result());
        }
        if sends[size].is_none() {
            let (name, stamp) = (key("sent", number, size), ledger.stamp());
            sent[size].write(0, &contents(&name, stamp, SIZES[size]));
            let op = peer.send([(name, sent[size].view())], TIMEOUT * 2, &offer_options(stamp)).unwrap();
            sends[size] = Some((op, Instant::now()));
        }
    }
}

/// Fetches, relays, skips, gets and pins. A third of its calls for an owner's keys name that as their source.
pub fn read(worker: &mut Worker) {
    let (calls, ledger) = (worker.calls, worker.calls.ledger);
    let (mut targets, relayed) =
        ([true, false].map(|mappable| buffer(LARGEST, mappable)), buffer(LARGE, false));
    // Whether the other target has been marked after a failed fetch, which must not write it any more.
    let mut is_watching = false;
    while worker.goes_on() {
        let Worker { peer, dice, .. } = worker;
        let (size, owner) = (dice.below(SIZES.len()), dice.below(OWNERS));
        let (len_bytes, options) = (SIZES[size], FetchOptions::default().wait(dice.millis(0..30)));
        let mut of_owner = options.clone();
        of_owner.source = dice.one_in(3).then(|| contact_of(owner)).flatten();
        let (is_direct, withdrawn) = (of_owner.source.is_some(), ledger.withdrawn[owner][size].load(SeqCst));
        match dice.below(16) {
            0 if is_direct => {
                let name = key("published", owner, size);
                let get = || peer.get_async([&name], &of_owner)?.result();
                let Some(receipt) = calls.make(Verb::DirectGet, get) else { continue };
                let bytes = receipt.keys[0].tensor.as_ref().unwrap().view().to_vec();
                let stamp = stamp_of(&name, &bytes, len_bytes);
                assert!(stamp > withdrawn, "version {stamp} of {name} was read after its withdrawal");
                calls.count_checked(&receipt.transports, len_bytes);
            }
            choice @ 0..10 => {
                let is_sent = choice >= 6;
                let name = key(if is_sent { "sent" } else { "published" }, owner, size);
                let mut ids: Vec<i64> = (0..(len_bytes / BLOCK_BYTES) as i64).collect();
                let in_blocks = len_bytes % BLOCK_BYTES == 0 && dice.one_in(2);
                dice.shuffle(&mut ids);
                let view = if in_blocks {
                    let shape = [LARGEST / BLOCK_BYTES, BLOCK_BYTES].map(|extent| extent as u64);
                    let blocks = targets[0].shaped(DType::U8, &shape).blocks(&ids, 0).unwrap();
                    blocks.raw(0, None, None).unwrap()
                } else {
                    front(&targets[0], len_bytes)
                };
                let patience = (!is_sent && dice.one_in(8)).then(|| dice.millis(0..800) / 1000);
                let verb = match (is_direct, is_sent) {
                    (false, false) => Verb::Fetch,
                    (false, true) => Verb::Take,
                    (true, false) => Verb::DirectFetch,
                    (true, true) => Verb::DirectTake,
                };
                // Only a blocking fetch tries to do without an op.
                let is_blocking = patience.is_none() && dice.one_in(2);
                let receipt = calls.make(verb, || {
                    if is_blocking {
                        return peer.fetch([(&name, view)], &of_owner);
                    }
                    let op = peer.fetch_async([(&name, view)], &of_owner)?;
                    if patience.is_some_and(|patience| !op.wait(patience)) {
                        op.cancel();
                    }
                    op.result()
                });
                if std::mem::take(&mut is_watching) {
                    targets[1].assert_untouched();
                }
                let Some(receipt) = receipt else {
                    targets[0].mark();
                    targets.swap(0, 1);
                    is_watching = true;
                    continue;
                };
                let block = |&id: &i64| targets[0].read(id as usize * BLOCK_BYTES, BLOCK_BYTES);
                let bytes = match in_blocks {
                    true => ids.iter().map(block).collect::<Vec<_>>().concat(),
                    false => targets[0].read(0, len_bytes),
                };
                let stamp = stamp_of(&name, &bytes, len_bytes);
                assert_eq!(receipt.keys[0].version, Some(stamp), "the version of {name}");
                assert!(is_direct || is_listed(stamp), "the directory gave version {stamp} of {name}");
                if is_sent {
                    assert!(ledger.take(stamp), "two readers got version {stamp} of {name}");
                } else {
                    assert!(stamp > withdrawn, "version {stamp} of {name} was read after its withdrawal");
                }
                calls.count_checked(&receipt.transports, len_bytes);
            }
            10 => {
                let verb = if is_direct { Verb::DirectSkip } else { Verb::Skip };
                calls.make(verb, || peer.skip([key("sent", owner, size)], &of_owner));
            }
            11 => {
                // Only its withdrawal allows a relay's memory to change.
                calls.make(Verb::Withdraw, || peer.withdraw([ANCHORS[0]], None, Duration::ZERO));
                relayed.mark();
                let batch = [(ANCHORS[0], relayed.view())];
                if let Some(receipt) = calls.make(Verb::Relay, || peer.fetch(batch, &options.relay(true))) {
                    assert_eq!(stamp_of(ANCHORS[0], &relayed.bytes(), LARGE), 0);
                    calls.count_checked(&receipt.transports, LARGE);
                }
            }
            choice => {
                let name = key("stored", dice.below(WRITERS), size);
                let receipt = match choice % 2 {
                    0 => calls.make(Verb::Get, || peer.get_async([&name], &options)?.result()),
                    _ => calls.make(Verb::Pin, || peer.pin_async([&name], &options)?.result()),
                };
                if let Some(receipt) = receipt {
                    stamp_of(&name, &receipt.keys[0].tensor.as_ref().unwrap().view().to_vec(), len_bytes);
                    calls.count_checked(&receipt.transports, len_bytes);
                }
            }
        }
    }
}

/// Puts, fills slots in place, and deletes. All values have one version, so each replaces the last.
pub fn write(worker: &mut Worker) {
    let (number, calls, source) = (worker.part.number, worker.calls, buffer(LARGEST, false));
    if worker.part.lasts() {
        source.write(0, &contents(ANCHORS[1], 0, LARGE));
        let put = || worker.peer.put([(ANCHORS[1], front(&source, LARGE))], &PutOptions::default());
        while calls.make(Verb::Put, put).is_none() {}
    }
    while worker.goes_on() {
        let Worker { peer, dice, .. } = worker;
        let size = dice.below(SIZES.len());
        let (name, len_bytes) = (key("stored", number, size), SIZES[size]);
        let bytes = contents(&name, calls.ledger.stamp(), len_bytes);
        let mut options = PutOptions::default().wait(TIMEOUT / 4).evictable(dice.one_in(2));
        options.ttl = dice.one_in(8).then(|| dice.millis(1..1000));
        match dice.below(8) {
            0 => _ = calls.make(Verb::Delete, || peer.delete([&name], None)),
            1 | 2 => {
                let create = || peer.create([(&name, len_bytes as u64)], options.wait);
                let Some(slots) = calls.make(Verb::Create, create) else { continue };
                // SAFETY: the slot is as long as the bytes, and this process's own until it is committed.
                unsafe { slots[0].as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), len_bytes) };
                calls.make(Verb::Put, || peer.commit([(&name, slots[0].view())], &options));
            }
            choice => {
                if choice == 3 {
                    options.prefer = format!("number={}", dice.below(NODES.len())).parse().unwrap();
                }
                options.copies = if choice == 4 { 2 } else { 1 };
                source.write(0, &bytes);
                calls.make(Verb::Put, || peer.put([(&name, front(&source, len_bytes))], &options));
                source.write(0, &[MARKER; SMALL]);
            }
        }
    }
}
