//! `cuda_ipc`, and what happens where it cannot be used.

use crate::fixture::*;
use crate::staging::move_every_layout;

const IPC: &[Transport] = &[Transport::CudaIpc];

#[test]
fn gpus_of_one_machine_take_cuda_ipc_by_default_and_the_host_sees_no_byte() {
    on_gpus(|site| {
        let reader = peer_with(site, &[]);
        for (key, to, len_bytes) in [("same", device(0), SMALL), ("other", device(1), LARGE)] {
            let owner = spawn_owner(site, &[], device(0), key, len_bytes);
            assert_eq!(read(site, &reader, to, key, len_bytes), IPC);
            assert_eq!(read(site, &reader, Device::Cpu, key, len_bytes), [Transport::Shm]);
            owner.finish();
        }
        assert_eq!((counter("ipc_bytes"), counter("h2d_bytes")), ((SMALL + LARGE) as u64, 0));
        let stats = reader.stats().unwrap().transports;
        let stats = stats.iter().find(|stats| stats.transport == Transport::CudaIpc).unwrap();
        assert_eq!(stats.received_bytes, (SMALL + LARGE) as u64);
        eventually("the lost owners' handles are closed", || counter("ipc_mappings") == 0);
    });
}

#[test]
fn every_layout_goes_over_cuda_ipc_with_one_open_for_each_allocation() {
    on_gpus(|site| {
        move_every_layout(site, &peer_with(site, IPC), IPC);
        assert_eq!((counter("ipc_opens"), counter("h2d_bytes")), (4, 0));
    });
}

#[test]
fn a_handle_stays_open_while_its_memory_is_in_use_and_a_reused_address_is_opened_anew() {
    on_gpus(|site| {
        let owner = site.spawn(|site, parent| {
            let (peer, mut addresses) = (peer_with(site, IPC), Vec::new());
            for key in ["first", "second"] {
                let memory = Memory::target(site, device(0), 3 * LARGE);
                memory.write(&[vec![0; LARGE], Payload::of(key, 0).bytes(LARGE)].concat());
                let slice = memory.strided(LARGE, DType::U8, &[LARGE as u64], &[1]);
                for _ in 0..3 {
                    let sent = peer.send([(key, slice.clone())], PATIENCE, &version(0)).unwrap();
                    assert_eq!(sent.result().unwrap().transports, IPC);
                }
                addresses.push(memory.address());
                drop(slice);
                parent.expect("closed");
            }
            assert_eq!(addresses[0], addresses[1]);
        });
        let reader = peer_with(site, IPC);
        for (opens, key) in (1..).zip(["first", "second"]) {
            (0..3).for_each(|_| assert_eq!(read(site, &reader, device(0), key, LARGE), IPC));
            assert_eq!(counter("ipc_opens"), opens);
            eventually("the handle is closed", || counter("ipc_mappings") == 0);
            owner.say("closed");
        }
        owner.join();
    });
}

#[test]
fn our_own_memory_is_freed_only_after_its_reader_has_closed_it() {
    on_gpus(|site| {
        let (owner, tensor) =
            (peer_with(site, IPC), Tensor::empty_on(device(0), DType::U8, &[LARGE as u64]).unwrap());
        doubles::write(tensor.as_ptr() as usize, &Payload::of("w", 0).bytes(LARGE));
        owner.publish([("w", tensor.view())], &version(0)).unwrap();
        let reader = site.spawn(|site, parent| {
            let peer = peer_with(site, IPC);
            read(site, &peer, device(1), "w", LARGE);
            parent.say("read");
            parent.expect("finish");
        });
        reader.expect("read");
        reader.stop();
        promptly(|| owner.withdraw(["w"], None, Duration::ZERO)).unwrap();
        drop(tensor);
        assert!(!happens_within(MOMENT, || counter("allocations") == 0));
        reader.resume();
        eventually("it is freed", || counter("allocations") == 0);
        reader.finish();
    });
}

#[test]
fn peers_of_one_process_copy_without_a_handle() {
    on_gpus(|site| {
        let [owner, reader] = [(); 2].map(|()| peer_with(site, IPC));
        owner.publish([("w", Memory::unexportable(device(0), "w", LARGE).view())], &version(0)).unwrap();
        assert_eq!(read(site, &reader, device(1), "w", LARGE), IPC);
        assert_eq!(read(site, &owner, device(0), "w", LARGE), IPC);
        assert_eq!((counter("ipc_opens"), counter("d2d_bytes")), (0, 2 * LARGE as u64));
    });
}

#[test]
fn memory_that_cannot_be_exported_is_staged_and_both_receipts_say_so() {
    on_gpus(|site| {
        let owner = site.spawn(|site, _| {
            let (expandable, plain) = (
                Memory::unexportable(device(0), "expandable", LARGE),
                Memory::source(site, device(0), "plain", LARGE),
            );
            let (peer, batch) =
                (peer_with(site, IPC), [("expandable", expandable.view()), ("plain", plain.view())]);
            let receipt = peer.send(batch, PATIENCE, &version(0)).unwrap().result().unwrap();
            assert_eq!(receipt.transports, [Transport::Shm, Transport::CudaIpc]);
        });
        let reader = peer_with(site, IPC);
        assert_eq!(read(site, &reader, device(1), "expandable", LARGE), [Transport::Shm]);
        assert_eq!(read(site, &reader, device(1), "plain", LARGE), IPC);
        owner.join();
    });
}

#[test]
fn gpus_without_peer_access_are_staged_unless_only_cuda_ipc_was_asked_for() {
    on_machine(&Machine::new().set("DOUBLES_PEER_ACCESS", "0"), "cuda", &[Path::Readv], |site| {
        let (owner, insistent) = (spawn_owner(site, &[], device(0), "w", LARGE), peer_with(site, IPC));
        assert_eq!(read(site, &peer_with(site, &[]), device(1), "w", LARGE), [Transport::Shm]);
        assert_eq!(read(site, &insistent, device(0), "w", LARGE), IPC);
        let refused = insistent.fetch([("w", Memory::target(site, device(1), LARGE).view())], &waiting());
        assert_fails(refused, ErrorKind::Unsupported, &["cuda_ipc", "peer access"]);
        owner.finish();
    });
}

#[test]
fn a_handle_that_does_not_open_falls_back_to_staging() {
    on_gpus(|site| {
        let (owner, reader) = (spawn_owner(site, &[], device(0), "w", LARGE), peer_with(site, &[]));
        fault("cuIpcOpenMemHandle_v2=400");
        assert_eq!(read(site, &reader, device(0), "w", LARGE), [Transport::Shm]);
        owner.finish();
    });
}

#[test]
fn gpus_are_told_apart_by_uuid_and_not_by_ordinal() {
    on_machine(&Machine::new().set("DOUBLES_PEER_ACCESS", "0"), "cuda", &[Path::Readv], |site| {
        let owner = site.spawn(|site, parent| {
            // SAFETY: this process has no other thread yet.
            unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "5") };
            let peer = peer_with(site, &[]);
            peer.publish([("w", Memory::source(site, device(0), "w", LARGE).view())], &version(0)).unwrap();
            parent.expect("finish");
        });
        let reader = peer_with(site, &[]);
        assert_eq!(read(site, &reader, device(0), "w", LARGE), [Transport::Shm]);
        assert_eq!(read(site, &reader, device(5), "w", LARGE), IPC);
        assert_eq!(counter("cuIpcOpenMemHandle_v2"), 1);
        owner.finish();
    });
}

#[test]
fn our_own_memory_outlasts_its_peer_until_a_frozen_reader_has_closed_it_or_has_died() {
    on_gpus(|site| {
        for dies in [false, true] {
            let (owner, tensor) =
                (peer_with(site, IPC), Tensor::empty_on(device(0), DType::U8, &[LARGE as u64]).unwrap());
            doubles::write(tensor.as_ptr() as usize, &Payload::of("w", 0).bytes(LARGE));
            owner.publish([("w", tensor.view())], &version(0)).unwrap();
            let mut reader = site.spawn(|site, parent| {
                let peer = peer_with(site, IPC);
                read(site, &peer, device(1), "w", LARGE);
                parent.say("read");
                parent.expect("finish");
            });
            reader.expect("read");
            reader.stop();
            promptly(|| owner.close());
            drop(tensor);
            assert!(!happens_within(3 * MOMENT, || counter("allocations") == 0));
            if dies {
                reader.kill()
            } else {
                reader.resume()
            }
            eventually("it is freed", || counter("allocations") == 0);
            if !dies {
                reader.finish();
            }
        }
    });
}
