//! Keyed transfers from one device to another.

use super::*;

/// HCCL's pairs exchange one byte each way when they are made.
fn greetings(pairs: u64) -> u64 {
    if vendor() == Transport::Hccl { 2 * pairs } else { 0 }
}

#[test]
fn blocks_and_keys_are_packed_into_one_call() {
    on_both(|site| {
        let (owner, reader, block) = (peer(site), peer(site), 1000);
        let (source, target) = (of_key(0, "kv", 64 * block), marked(1, 64 * block));
        let blocks = |memory: &Memory, ids: &[i64]| memory.rows(block).blocks(ids, 0).unwrap();
        let (theirs, ours): (Vec<_>, Vec<_>) = (0..20).map(|index| (index * 7 % 64, 63 - index * 3)).unzip();
        owner.publish([("kv", blocks(&source, &theirs))], &version(0)).unwrap();
        publish(&owner, 0, "byte", 1);
        let byte = marked(1, 1);
        let receipt =
            reader.fetch([("kv", blocks(&target, &ours)), ("byte", byte.view())], &waiting()).unwrap();

        let (sent, mut expected) = (source.bytes(), vec![MARKER; 64 * block]);
        for (from, to) in theirs.iter().zip(&ours) {
            expected[*to as usize * block..][..block]
                .copy_from_slice(&sent[*from as usize * block..][..block]);
        }
        assert_same(&target.bytes(), &expected, "the blocks");
        byte.assert_holds("byte");
        assert_eq!(receipt.transports, [vendor()]);
        assert_eq!(counter(&call("Send")), 1 + greetings(1));
        assert_eq!(counter("received_bytes"), receipt.bytes + greetings(1));
    });
}

#[test]
fn a_large_key_takes_several_steps() {
    on_both(|site| {
        let (owner, reader) = (peer(site), peer(site));
        publish(&owner, 0, "k", 2 * STEP + 13);
        fetch(&reader, 1, "k", 2 * STEP + 13).unwrap();
        assert_eq!(counter(&call("Recv")), 3 + greetings(1));
    });
}

#[test]
fn peers_that_share_a_device_share_its_queue_and_communicators() {
    on_both(|site| {
        let peers: Vec<_> = (0..4).map(|_| peer(site)).collect();
        (0..4).for_each(|index| publish(&peers[index], index as u32 % 2, &format!("k{index}"), SMALL));
        std::thread::scope(|scope| {
            for (index, reader) in (0..).zip(&peers) {
                scope.spawn(move || {
                    (0..4).for_each(|key| _ = fetch(reader, index % 2, &format!("k{key}"), SMALL).unwrap())
                });
            }
        });
        assert_eq!(counter("comms_made"), 2);
        assert_eq!(counter("received_bytes"), 8 * SMALL as u64 + greetings(1));
        peers[..2].iter().for_each(Peer::close);
        fetch(&peers[2], 0, "k3", SMALL).unwrap();
        assert_eq!(counter("comms_made"), 2);
        drop(peers);
        assert_eq!((counter("comms"), counter("allocations")), (0, 0));
    });
}

#[test]
fn a_device_keeps_no_more_communicators_than_it_may() {
    on_both_with(
        || Machine::new().set("TENSORWIRE_COMMUNICATORS", "2"),
        |site| {
            let owners = site.spawn(|site, parent| {
                let owner = peer(site);
                (1..5).for_each(|ordinal| publish(&owner, ordinal, &format!("k{ordinal}"), SMALL));
                parent.expect("finish");
            });
            let reader = peer(site);
            for ordinal in [1, 2, 1, 3, 1, 4, 2] {
                fetch(&reader, 0, &format!("k{ordinal}"), SMALL).unwrap();
                assert!(counter("comms") <= 2);
            }
            assert_eq!(counter("comms_made"), 5, "the least recently used goes");
            owners.finish();
        },
    );
}

#[test]
fn keyed_transfers_use_hccl_by_default_and_nccl_only_if_both_peers_name_it() {
    on_both(|site| {
        let (owner, reader) = (default_peer(site), default_peer(site));
        publish(&owner, 0, "k", SMALL);
        let used = fetch(&reader, 1, "k", SMALL).unwrap().transports.clone();
        if vendor() == Transport::Hccl {
            return assert_eq!(used, [Transport::Hccl]);
        }
        assert_eq!(used, [Transport::CudaIpc]);
        assert_fails(
            fetch(&peer(site), 1, "k", SMALL),
            ErrorKind::Unsupported,
            &["the owner has not named it"],
        );
        assert_eq!(counter("comms_made"), 0);
    });
}

#[test]
fn two_processes_on_one_device_take_another_way_or_say_why_not() {
    on_both(|site| {
        let owner = site.spawn(|site, parent| {
            let owner = peer_with(site, &[Transport::Shm, vendor()]);
            publish(&owner, 0, "k", SMALL);
            parent.expect("finish");
        });
        assert_fails(fetch(&peer(site), 0, "k", SMALL), ErrorKind::Unsupported, &["share one device"]);
        let reader = peer_with(site, &[Transport::Shm, vendor()]);
        assert_eq!(fetch(&reader, 0, "k", SMALL).unwrap().transports, [Transport::Shm]);
        owner.finish();
    });
}

#[test]
fn a_library_that_cannot_be_used_is_an_error_that_says_why() {
    for (vendor, variable, value) in [
        ("cuda", "NCCL_COMM_ID", "127.0.0.1:1"),
        ("cuda", "NCCL_COMM_BLOCKING", "1"),
        ("cuda", "TENSORWIRE_NCCL_LIBRARY", "./missing.so"),
        ("npu", "TENSORWIRE_HCCL_LIBRARY", "./missing.so"),
    ] {
        on_vendor(vendor, Machine::new().set(variable, value).set("BLACK_BOX_CULPRIT", variable), |site| {
            let refused = Peer::connect(&site.options().transports([self::vendor()]));
            assert_fails(refused, ErrorKind::Unsupported, &[&std::env::var("BLACK_BOX_CULPRIT").unwrap()]);
        });
    }
    on_vendor("cuda", Machine::new().set("DOUBLES_NCCL_VERSION", "2708"), |site| {
        let refused = Peer::connect(&site.options().transports([Transport::Nccl]));
        assert_fails(refused, ErrorKind::Unsupported, &["2.7.8", "2.18.0"]);
    });
}

#[test]
fn hccl_does_without_a_configuration_that_is_missing_or_refused() {
    let body = |site: &Site| {
        let (owner, reader) = (peer(site), peer(site));
        publish(&owner, 0, "k", SMALL);
        fetch(&reader, 1, "k", SMALL).unwrap();
        assert_eq!(counter("HcclCommInitRootInfo"), 2);
    };
    on_vendor("npu", Machine::new().old(), body);
    on_vendor("npu", Machine::new().set("DOUBLES_FAULTS", "HcclCommInitRootInfoConfig@1+=1"), body);
}

#[test]
fn a_transfer_whose_stream_is_busy_holds_up_no_other() {
    on_both(|site| {
        let (owner, reader) = (peer(site), peer(site));
        publish(&owner, 0, "k", SMALL);
        fetch(&reader, 1, "k", SMALL).unwrap();
        let (stream, late) = (stream_on(device(1)), marked(1, SMALL));
        stream.hold();
        stream.write(late.address(), &[0; SMALL]);
        let view = after(&late.view(), &stream);
        let op = reader.fetch_async([("k", view)], &waiting()).unwrap();
        fetch(&reader, 1, "k", SMALL).unwrap();
        assert_running(&op);
        stream.release();
        ended(&op).unwrap();
        late.assert_holds("k");
    });
}

#[test]
fn hccl_is_loaded_by_the_verb_and_not_when_a_reader_asks() {
    on_vendor("npu", Machine::new(), |site| {
        let is_loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libhccl.so");
        publish(&site.peer(), 0, "staged", SMALL);
        assert!(!is_loaded());
        publish(&default_peer(site), 0, "k", SMALL);
        assert!(is_loaded());
    });
}
