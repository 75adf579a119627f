//! Device memory is offered or written only after the work on its stream.

use crate::fixture::*;

/// Has the library pin its staging memory, which on a GPU waits for a held stream.
fn prepared_peer(site: &Site) -> Peer {
    let mut options = site.options().device(device(0).to_string());
    options.transports = None;
    let peer = Peer::connect(&options).unwrap();
    eventually("staging is pinned", || counter("pinned") == 2);
    peer
}

/// Memory that will hold `key` once the stream is released.
fn filled_later(site: &Site, stream: &Stream, key: &str) -> Memory {
    let memory = Memory::target(site, device(0), LARGE);
    stream.write(memory.address(), &Payload::of(key, 0).bytes(LARGE));
    memory
}

#[test]
fn offers_and_puts_wait_for_their_stream_and_hold_up_nothing_else() {
    on_each_vendor(&[Path::Readv], |site| {
        let (peer, stream, free) = (prepared_peer(site), stream_on(device(0)), stream_on(device(0)));
        stream.hold();
        let view = |key| after(&filled_later(site, &stream, key).view(), &stream);
        let ops = [
            peer.publish_async([("published", view("published"))], &version(0)).unwrap(),
            peer.put_async([("put", view("put").raw(0, None, None).unwrap())], &PutOptions::default())
                .unwrap(),
        ];
        let sent = peer.send([("sent", view("sent"))], PATIENCE, &version(0)).unwrap();
        ops.iter().for_each(assert_running);
        assert!(["published", "put", "sent"].iter().all(|key| !exists(&peer, key)));

        peer.publish([("free", after(&filled_later(site, &free, "free").view(), &free))], &version(0))
            .unwrap();
        read(site, &peer, Device::Cpu, "free", LARGE);
        stream.release();
        for key in ["published", "put", "sent"] {
            read(site, &peer, Device::Cpu, key, LARGE);
        }
        ops.iter().chain([&sent]).for_each(|op| _ = ended(op).unwrap());
    });
}

#[test]
fn a_fetch_writes_only_after_the_work_on_its_destination() {
    on_each_vendor(&[Path::Readv], |site| {
        let (peer, stream) = (prepared_peer(site), stream_on(device(0)));
        for (key, place) in [("host", Device::Cpu), ("device", device(0))] {
            peer.publish([(key, Memory::source(site, place, key, LARGE).view())], &version(0)).unwrap();
            stream.hold();
            let target = filled_later(site, &stream, "the caller's own");
            let op = peer.fetch_async([(key, after(&target.view(), &stream))], &waiting()).unwrap();
            assert_running(&op);
            target.assert_untouched();
            stream.release();
            ended(&op).unwrap();
            target.assert_holds(key);
        }
    });
}

#[test]
fn a_view_without_a_stream_follows_the_default_one_unless_it_says_otherwise() {
    on_each_vendor(&[Path::Readv], |site| {
        let (peer, stream) = (prepared_peer(site), Stream::default_of(&device(0).to_string()));
        let ready = Memory::source(site, device(0), "ready", LARGE);
        stream.hold();
        let op = peer.publish_async([("w", filled_later(site, &stream, "w").view())], &version(0)).unwrap();
        // SAFETY: no stream is named.
        peer.publish([("ready", unsafe { ready.view().after(None) }.unwrap())], &version(0)).unwrap();
        read(site, &peer, Device::Cpu, "ready", LARGE);
        assert_running(&op);
        stream.release();
        read(site, &peer, Device::Cpu, "w", LARGE);
    });
}

#[test]
fn what_waits_for_a_stream_can_be_cancelled_or_withdrawn() {
    on_each_vendor(&[Path::Readv], |site| {
        let (peer, stream) = (prepared_peer(site), stream_on(device(0)));
        let (memory, _source) = (Memory::target(site, device(0), LARGE), site.publish(&peer, "w", 0, LARGE));
        stream.hold();
        let view = || after(&memory.view(), &stream);
        let published = peer.publish_async([("late", view())], &version(0)).unwrap();
        for op in [
            peer.fetch_async([("w", view())], &waiting()),
            peer.put_async([("p", view())], &PutOptions::default()),
        ] {
            let op = op.unwrap();
            assert_running(&op);
            op.cancel();
            assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
        }
        promptly(|| peer.withdraw(["late"], None, PATIENCE)).unwrap();
        assert_fails(ended(&published), ErrorKind::Withdrawn, &["late"]);
        assert!(!memory.is_in_use());
        stream.release();
        eventually("the events are gone", || counter("events") == 0);
        assert!(!exists(&peer, "late") && !exists(&peer, "p"));
        memory.assert_untouched();
    });
}

#[test]
fn a_group_message_is_lent_only_after_the_work_on_its_stream() {
    on_each_vendor(&[Path::Readv], |site| {
        let (peer, stream) = (prepared_peer(site), stream_on(device(0)));
        let (group, target) = (peer.group("alone", 0, 1, PATIENCE).unwrap(), site.target(LARGE));
        stream.hold();
        let sent = group.send_async(&after(&filled_later(site, &stream, "m").view(), &stream), 0, 0).unwrap();
        let received = group.recv_async(&target.view(), 0, 0).unwrap();
        assert_running(&received);
        stream.release();
        [sent, received].iter().for_each(|op| _ = ended(op).unwrap());
        target.assert_holds(Payload::of("m", 0));
    });
}
