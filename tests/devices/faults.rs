//! The promises, while a device is slow or fails, or a peer dies or freezes in mid-copy.

use crate::fixture::*;

pub const COPIES: &str = "cuMemcpyAsync|aclrtMemcpyAsync";

pub fn copies() -> u64 {
    COPIES.split('|').map(counter).sum()
}

/// Runs `start`, and returns once the first of its copies, which are slow, has been asked for.
fn in_mid_copy<T>(start: impl FnOnce() -> T) -> T {
    let before = copies();
    fault(&format!("{COPIES}=sleep:150"));
    let started = start();
    eventually("a copy begins", || copies() > before);
    started
}

#[test]
fn once_withdraw_returns_the_device_has_let_go_and_the_reader_fails() {
    on_each_vendor(&[Path::Readv, Path::Tcp], |site| {
        let mut ways = vec![(vec![site.path.transport()], Device::Cpu)];
        ways.extend((device(0) == Device::Cuda(0)).then(|| (vec![Transport::CudaIpc], device(1))));
        for (transports, place) in ways {
            let [owner, reader] = [(); 2].map(|()| peer_with(site, &transports));
            let (source, target) =
                (Memory::source(site, device(0), "w", 5 * MIB), Memory::target(site, place, 5 * MIB));
            owner.publish([("w", source.view())], &version(0)).unwrap();
            let op = in_mid_copy(|| reader.fetch_async([("w", target.view())], &waiting()).unwrap());
            owner.withdraw(["w"], None, Duration::ZERO).unwrap();
            assert!(!source.is_in_use());
            drop(source);
            assert_fails(ended(&op), ErrorKind::Withdrawn, &["w"]);
        }
    });
}

#[test]
fn a_revoked_read_is_cleared_on_the_device_and_between_its_rows_nothing_is() {
    on_each_vendor(&[Path::Readv, Path::Tcp], |site| {
        const ROW: usize = 2 * MIB;
        let ([owner, reader], target) = (site.peers(), Memory::target(site, device(0), 6 * ROW));
        let source = site.publish(&owner, "w", 0, 3 * ROW);
        let rows = |at| target.strided(at, DType::U8, &[3, ROW as u64], &[2 * ROW as i64, 1]);
        let op = in_mid_copy(|| {
            reader.fetch_async([("w", rows(0).raw(0, None, None).unwrap())], &waiting()).unwrap()
        });
        owner.withdraw(["w"], None, Duration::ZERO).unwrap();
        source.write(0, &vec![1; 3 * ROW]);
        assert_fails(ended(&op), ErrorKind::Withdrawn, &["w"]);
        let bytes = target.bytes();
        assert!(bytes[0] == 0 && bytes.iter().all(|byte| [0, MARKER].contains(byte)));
        assert!(bytes.chunks(ROW).skip(1).step_by(2).flatten().all(|&byte| byte == MARKER));
    });
}

#[test]
fn withdrawing_one_key_of_a_staged_read_fails_only_that_key() {
    on_gpus(|site| {
        for (from, to) in [(device(0), Device::Cpu), (Device::Cpu, device(0))] {
            let ([owner, reader], keys) = (site.peers(), ["gone", "kept"]);
            owner
                .publish(keys.map(|key| (key, Memory::source(site, from, key, 19 * MIB).view())), &version(0))
                .unwrap();
            let targets = keys.map(|_| Memory::target(site, to, 19 * MIB));
            let batch = keys.iter().zip(targets.iter().map(Memory::view));
            let op = in_mid_copy(|| reader.fetch_async(batch, &waiting()).unwrap());
            owner.withdraw(["gone"], None, Duration::ZERO).unwrap();
            fault("");
            assert_fails(ended(&op), ErrorKind::Withdrawn, &["gone"]);
            assert_eq!(op.receipt().keys[1].error, None);
            assert!(targets[0].bytes().iter().all(|byte| [0, MARKER].contains(byte)));
            targets[1].assert_holds("kept");
        }
    });
}

#[test]
fn nothing_is_written_after_a_fetch_has_been_cancelled_or_its_peer_closed() {
    on_each_vendor(&[Path::Readv], |site| {
        let owner = spawn_owner(site, &[], device(0), "w", 5 * MIB);
        let mut ways = vec![&[Transport::Shm]];
        ways.extend((device(0) == Device::Cuda(0)).then_some(&[Transport::CudaIpc]));
        for (transports, closes) in ways.into_iter().flat_map(|way| [(way, false), (way, true)]) {
            let (reader, target) = (peer_with(site, transports), Memory::target(site, device(1), 5 * MIB));
            let op = in_mid_copy(|| reader.fetch_async([("w", target.view())], &waiting()).unwrap());
            if closes {
                reader.close()
            } else {
                op.cancel()
            }
            assert_fails(ended(&op), if closes { ErrorKind::Closed } else { ErrorKind::Cancelled }, &[]);
            target.assert_cleared("w");
            target.write(&vec![MARKER; 5 * MIB]);
            assert_eq!(counter("events"), 0, "a copy is still in flight");
            std::thread::sleep(3 * MOMENT);
            target.assert_untouched();
        }
        owner.finish();
    });
}

#[test]
fn a_cancelled_put_ends_only_when_the_device_has_let_go() {
    on_each_vendor(&[Path::Readv, Path::Tcp], |site| {
        let (peer, source) = (site.peer(), Memory::source(site, device(0), "w", 5 * MIB));
        let op = in_mid_copy(|| peer.put_async([("w", source.view())], &PutOptions::default()).unwrap());
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &["w"]);
        assert!(!source.is_in_use() && counter("events") == 0);
    });
}

#[test]
fn a_failed_copy_is_a_device_error_of_its_key_and_the_next_one_works() {
    on_each_vendor(&[Path::Readv], |site| {
        let peer = peer_with(site, &[]);
        for (key, from, to) in [
            ("out", device(0), Device::Cpu),
            ("in", Device::Cpu, device(0)),
            ("across", device(0), device(0)),
        ] {
            peer.publish([(key, Memory::source(site, from, key, LARGE).view())], &version(0)).unwrap();
            fault(&format!("{COPIES}@1=1"));
            let failed = peer.fetch([(key, Memory::target(site, to, LARGE).view())], &waiting());
            assert_fails(failed, ErrorKind::Device, &[key, "MemcpyAsync", &device(0).to_string()]);
            read(site, &peer, to, key, LARGE);
        }
        fault(&format!("{COPIES}@1=1"));
        let failed =
            peer.put([("put", Memory::target(site, device(0), LARGE).view())], &PutOptions::default());
        assert_fails(failed, ErrorKind::Device, &["MemcpyAsync"]);
        assert!(!exists(&peer, "put"));
    });
}

#[test]
fn a_lost_context_fails_device_work_and_leaves_host_memory_working() {
    on_gpus(|site| {
        let (peer, target) = (site.peer(), Memory::target(site, device(0), LARGE));
        let (_source, view) = (site.publish(&peer, "w", 0, LARGE), target.view());
        fault("cuMemcpyAsync@1=lost");
        for _ in 0..2 {
            assert_fails(
                peer.fetch([("w", view.clone())], &waiting()),
                ErrorKind::Device,
                &["ILLEGAL_ADDRESS"],
            );
        }
        site.read(&peer, "w", LARGE);
    });
}

#[test]
fn an_owner_that_dies_freezes_or_stalls_in_a_copy_fails_only_its_own_transfer() {
    on_gpus(|site| {
        let (reader, healthy) = (site.impatient_peer(), spawn_owner(site, &[], device(1), "healthy", LARGE));
        for action in ["exit", "freeze", "stall"] {
            let mut owner = site.spawn_with(action.to_owned(), |site, parent, action| {
                let peer = site.impatient_peer();
                peer.publish(
                    [(&action, Memory::source(site, device(0), &action, 5 * MIB).view())],
                    &version(0),
                )
                .unwrap();
                fault(&format!("cuMemcpyAsync@2={action}:4096"));
                parent.expect("nothing: it is killed");
            });
            let target = Memory::target(site, device(2), 5 * MIB);
            let op = reader.fetch_async([(action, target.view())], &waiting()).unwrap();
            read(site, &reader, device(2), "healthy", LARGE);
            assert_fails(ended(&op), ErrorKind::PeerLost, &[action]);
            owner.kill();
        }
        healthy.finish();
    });
}

#[test]
fn a_frozen_reader_keeps_no_staging_from_the_others() {
    on_gpus(|site| {
        let owner = site.peer();
        owner
            .publish([("w", Memory::source(site, device(0), "w", MANY_CHUNKS).view())], &version(0))
            .unwrap();
        let freeze = |_| {
            let reader = site.spawn(|site, _| {
                fault("cuMemHostRegister_v2=sleep:600000");
                read(site, &site.peer(), device(1), "w", MANY_CHUNKS);
            });
            let links = owner.stats().unwrap().links;
            eventually("it asks", || owner.stats().unwrap().links > links && counter("d2h_bytes") > 0);
            reader.stop();
            reader
        };
        let mut frozen: Vec<_> = (0..3).map(freeze).collect();
        read(site, &site.peer(), Device::Cpu, "w", MANY_CHUNKS);
        promptly(|| owner.withdraw(["w"], None, Duration::ZERO)).unwrap();
        frozen.iter_mut().for_each(Process::kill);
    });
}

#[test]
fn a_forked_child_is_refused_the_device_and_leaves_its_parent_alone() {
    on_each_vendor(&[Path::Readv], |site| {
        let mut tensor = Tensor::empty_on(device(0), DType::U8, &[SMALL as u64]).ok();
        let (peer, view) = (site.peer(), tensor.as_ref().unwrap().view());
        view.copy_from(&Payload::of("w", 0).bytes(SMALL)).unwrap();
        peer.publish([("w", view.clone())], &version(0)).unwrap();
        join_fork(fork(|| {
            assert_fails(Tensor::empty_on(device(1), DType::U8, &[1]), ErrorKind::Unsupported, &["forked"]);
            assert_fails(view.try_to_vec(), ErrorKind::Unsupported, &["forked"]);
            assert_fails(
                site.peer().publish([("x", view.clone())], &version(0)),
                ErrorKind::Unsupported,
                &["forked"],
            );
            drop(tensor.take());
            site.read(&site.peer(), "w", SMALL);
        }));
        read(site, &peer, device(0), "w", SMALL);
    });
}

#[test]
fn a_copy_over_cuda_ipc_fails_if_its_owner_withdraws_freezes_or_dies_meanwhile() {
    on_gpus(|site| {
        let reader =
            Peer::connect(&site.options().transports([Transport::CudaIpc]).stall_timeout(SHORT_TIMEOUT))
                .unwrap();
        for (fate, kind) in [
            ("withdraws", ErrorKind::Withdrawn),
            ("freezes", ErrorKind::PeerLost),
            ("dies", ErrorKind::PeerLost),
        ] {
            let mut owner = site.spawn_with(fate.to_owned(), |site, parent, key| {
                let (peer, source) = (peer_with(site, &[]), Memory::source(site, device(0), &key, LARGE));
                peer.publish([(&key, source.view())], &version(0)).unwrap();
                parent.expect("withdraw");
                peer.withdraw([&key], None, Duration::ZERO).unwrap();
                source.write(&vec![1; LARGE]);
                parent.expect("finish");
            });
            let (target, before) = (Memory::target(site, device(1), LARGE), copies());
            fault("cuMemcpyAsync@1=sleep:1000");
            let op = reader.fetch_async([(fate, target.view())], &waiting()).unwrap();
            eventually("the copy begins", || copies() > before);
            match fate {
                "withdraws" => owner.say("withdraw"),
                "freezes" => owner.stop(),
                _ => owner.kill(),
            }
            assert_fails(ended(&op), kind, &[fate]);
            target.assert_cleared(fate);
            eventually("the handle is closed", || counter("ipc_mappings") == 0);
            match fate {
                "withdraws" => owner.finish(),
                "freezes" => owner.kill(),
                _ => {}
            }
        }
    });
}
