//! Device memory over the host transports and the store.

use tensorwire::Pool;

use crate::fixture::*;

#[test]
fn tensors_move_between_host_and_device_memory_on_every_path() {
    on_each_vendor(Path::ALL, |site| {
        let reader = site.peer();
        let ways = [
            (device(0), Device::Cpu, LARGE),
            (Device::Cpu, device(1), LARGE),
            (device(0), device(1), MANY_CHUNKS),
        ];
        for (index, (from, to, len_bytes)) in ways.into_iter().enumerate() {
            let keys = [format!("small{index}"), format!("large{index}")];
            for (key, len_bytes) in keys.iter().zip([SMALL, len_bytes]) {
                let owner = spawn_owner(site, &[site.path.transport()], from, key, len_bytes);
                assert_eq!(read(site, &reader, to, key, len_bytes), [site.path.transport()]);
                owner.finish();
            }
        }
        assert_eq!(counter("h2d_bytes"), (2 * SMALL + LARGE + MANY_CHUNKS) as u64);
        assert_eq!(counter("pinned"), 1, "staging is one bounded buffer");
    });
}

#[test]
fn one_batch_mixes_devices_and_the_host_on_both_sides() {
    on_each_vendor(&[Path::Mapped, Path::Tcp], |site| {
        let ([owner, reader], places) = (site.peers(), [Device::Cpu, device(0), device(1)]);
        let keys: Vec<_> = (0..45)
            .map(|index| (format!("k{index}"), index, [1, 70_001, SMALL, 300_000, 9][index % 5]))
            .collect();
        let sources = keys
            .iter()
            .map(|(key, index, len)| (key, Memory::source(site, places[index % 3], key, *len).view()));
        let sent = owner.send(sources, PATIENCE, &version(0)).unwrap();
        let targets: Vec<_> =
            keys.iter().map(|(_, index, len)| Memory::target(site, places[index / 3 % 3], *len)).collect();
        reader
            .fetch(keys.iter().zip(&targets).map(|(key, target)| (&key.0, target.view())), &waiting())
            .unwrap();
        keys.iter().zip(&targets).for_each(|(key, target)| target.assert_holds(&key.0));
        assert_eq!(ended(&sent).unwrap().transports, [site.path.transport()]);
    });
}

/// Shuffled blocks of layers that lie back to back, a transposed view, a reversed one, and shards.
pub fn move_every_layout(site: &Site, reader: &Peer, transports: &[Transport]) {
    const LAYERS: usize = 3;
    const BLOCK: usize = 4 * KIB;
    const BLOCKS: usize = 256;
    fn shuffled(factor: usize) -> Vec<i64> {
        (0..BLOCKS - 56).map(|index| (index * factor % BLOCKS) as i64).collect()
    }
    fn stacked(layers: &[Memory]) -> View {
        View::stack(&layers.iter().map(|layer| layer.rows(BLOCK)).collect::<Vec<_>>()).unwrap()
    }

    let owner = site.spawn_with(transports.to_vec(), |site, parent, transports| {
        let peer = peer_with(site, &transports);
        let layer = |index: usize| Memory::source(site, device(0), &index.to_string(), BLOCKS * BLOCK);
        let layers: Vec<_> = (0..LAYERS).map(layer).collect();
        let square = Memory::source(site, device(0), "square", 64 * 64 * 4);
        let half = |index: u64| {
            square
                .strided(128 * index as usize, DType::F32, &[64, 32], &[256, 4])
                .shard(&[0, 32 * index], &[64, 64])
        };
        let offers = [
            ("blocks", stacked(&layers).blocks(&shuffled(37), 1).unwrap()),
            ("layers", stacked(&layers)),
            ("square", half(0).unwrap()),
            ("square", half(1).unwrap()),
            ("empty", square.strided(0, DType::U8, &[0], &[1])),
        ];
        peer.publish(offers, &version(0)).unwrap();
        parent.expect("finish");
    });
    let layers = || (0..LAYERS).map(|_| Memory::target(site, device(1), BLOCKS * BLOCK)).collect::<Vec<_>>();
    let (paged, whole) = (layers(), layers());
    let [transposed, reversed] = [(); 2].map(|()| Memory::target(site, device(1), 64 * 64 * 4));
    let batch = [
        ("blocks", stacked(&paged).blocks(&shuffled(101), 1).unwrap()),
        ("layers", stacked(&whole)),
        ("square", transposed.strided(0, DType::F32, &[64, 64], &[4, 256])),
        ("square", reversed.strided(63 * 256, DType::F32, &[64, 64], &[-256, 4])),
        ("empty", reversed.strided(0, DType::U8, &[0], &[1])),
    ];
    reader.fetch(batch, &waiting()).unwrap();
    owner.finish();

    for (index, (paged, whole)) in paged.iter().zip(&whole).enumerate() {
        whole.assert_holds(&index.to_string());
        let (source, mut expected) = (whole.bytes(), vec![MARKER; BLOCKS * BLOCK]);
        for (from, to) in shuffled(37).into_iter().zip(shuffled(101)) {
            expected[to as usize * BLOCK..][..BLOCK]
                .copy_from_slice(&source[from as usize * BLOCK..][..BLOCK]);
        }
        assert_same(&paged.bytes(), &expected, "the blocks");
    }
    let square = Payload::of("square", 0).bytes(64 * 64 * 4);
    let element = |index: usize| &square[(index % 64 * 64 + index / 64) * 4..][..4];
    assert_same(
        &transposed.bytes(),
        &(0..64 * 64).flat_map(element).copied().collect::<Vec<_>>(),
        "the transpose",
    );
    assert_same(
        &reversed.bytes(),
        &square.chunks(256).rev().flatten().copied().collect::<Vec<_>>(),
        "the reverse",
    );
}

#[test]
fn every_layout_is_staged_and_blocks_go_in_batches() {
    on_each_vendor(&[Path::Readv], |site| {
        move_every_layout(site, &site.peer(), &[Transport::Shm]);
        assert!(counter("cuMemcpyBatchAsync_v2") + counter("aclrtMemcpyBatchAsync") > 0);
        let singles = counter("cuMemcpyAsync") + counter("aclrtMemcpyAsync");
        assert!(singles < 20, "600 blocks took {singles} copies of their own");
    });
}

#[test]
fn the_oldest_runtimes_move_every_layout_too() {
    for vendor in ["cuda", "npu"] {
        on_machine(&Machine::new().old(), vendor, &[Path::Tcp], |site| {
            move_every_layout(site, &site.peer(), &[Transport::Tcp]);
        });
    }
}

#[test]
fn device_memory_goes_to_the_store_and_comes_back() {
    on_each_vendor(&[Path::Readv, Path::Tcp], |site| {
        let (peer, values) = (
            site.peer(),
            [("small", device(0), SMALL), ("host", Device::Cpu, LARGE), ("large", device(1), MANY_CHUNKS)],
        );
        for batch in [&values[..1], &values[1..]] {
            let sources: Vec<_> =
                batch.iter().map(|&(key, place, len)| (key, Memory::source(site, place, key, len))).collect();
            let receipt =
                peer.put(sources.iter().map(|(key, source)| (key, source.view())), &PutOptions::default());
            assert_eq!(receipt.unwrap().transports, [site.path.transport()]);
            assert!(sources.iter().all(|(_, source)| !source.is_in_use()));
        }
        assert_eq!(counter("d2h_bytes"), (SMALL + MANY_CHUNKS) as u64);
        for (key, _, len_bytes) in values {
            assert_eq!(read(site, &peer, device(2), key, len_bytes), [site.path.transport()]);
        }
        let pinned = peer.pin(["small"], &waiting()).unwrap();
        assert_same(&pinned[0].view().to_vec(), &Payload::of("small", 0).bytes(SMALL), "the pin");
        assert_fails(
            peer.pin(["small"], &waiting().device(device(0))),
            ErrorKind::InvalidArgument,
            &["host memory"],
        );
    });
}

#[test]
fn get_allocates_on_the_device_and_relays_from_it() {
    on_each_vendor(&[Path::Readv], |site| {
        let ([relay, reader], (owner, _)) = (site.peers(), site.spawn_owner(&[("w", LARGE)]));
        let tensor = relay.get(["w"], &waiting().device(device(3)).relay(true)).unwrap().remove(0);
        assert_eq!(tensor.device(), device(3));
        assert_same(&doubles::read(tensor.as_ptr() as usize, LARGE), &Payload::of("w", 0).bytes(LARGE), "w");
        owner.finish();
        drop(tensor);
        read(site, &reader, Device::Cpu, "w", LARGE);
        relay.withdraw(["w"], None, Duration::ZERO).unwrap();
        eventually("the tensor is freed", || counter("allocations") == 0 && counter("events") == 0);
    });
}

#[test]
fn a_pool_hands_out_device_memory_that_views_can_fill_and_read() {
    on_each_vendor(&[Path::Readv], |_| {
        let (pool, len) = (Pool::on(device(0), 5 * MIB as u64).unwrap(), 3 * MIB + 1);
        let take = || pool.empty(DType::U8, &[len as u64], Duration::ZERO);
        let (tensor, bytes) = (take().unwrap(), Payload::of("pool", 0).bytes(len));
        assert_fails(take(), ErrorKind::OutOfMemory, &["pool"]);
        tensor.view().copy_from(&bytes).unwrap();
        assert_same(&doubles::read(tensor.as_ptr() as usize, len), &bytes, "the piece");
        assert_same(&tensor.view().to_vec(), &bytes, "the copy");
        drop(tensor);
        assert_eq!((take().unwrap().device(), counter("allocations")), (device(0), 1));
        drop(pool);
        eventually("the region is freed", || counter("allocations") == 0);
    });
}

#[test]
fn more_transfers_than_slots_cross_without_deadlock() {
    on_gpus(|site| {
        const LEN: usize = 5 * MIB;
        let peers: [Peer; 6] = site.peers();
        for (index, peer) in peers.iter().enumerate() {
            let key = index.to_string();
            peer.publish([(&key, Memory::source(site, device(0), &key, LEN).view())], &version(0)).unwrap();
        }
        let start = |(index, peer): (usize, &Peer)| {
            let key = ((index / 6 + index + 1) % 6).to_string();
            let target = Memory::target(site, device(0), LEN);
            (peer.fetch_async([(&key, target.view())], &waiting()).unwrap(), target, key)
        };
        for (op, target, key) in peers.iter().cycle().take(18).enumerate().map(start).collect::<Vec<_>>() {
            assert!(op.wait(PATIENCE) && op.result().is_ok());
            target.assert_holds(&key);
        }
        assert_eq!(counter("pinned"), 2);
    });
}

#[test]
fn chunks_cut_joined_parts_and_a_box_of_raw_bytes_anywhere() {
    on_gpus(|site| {
        const ROWS: u64 = 1500;
        let ([owner, reader], source) =
            (site.peers(), Memory::source(site, device(0), "w", ROWS as usize * 4096));
        let narrow = source.strided(0, DType::U8, &[ROWS, 3000], &[4096, 1]);
        let rows: Vec<_> = (0..ROWS).map(|row| narrow.layer(row).unwrap()).collect();
        let offers = [("raw", narrow.raw(0, None, None).unwrap()), ("parts", View::concat(&rows).unwrap())];
        owner.publish(offers, &version(0)).unwrap();
        let expected: Vec<_> = source.bytes().chunks(4096).flat_map(|row| &row[700..2700]).copied().collect();
        for key in ["raw", "parts"] {
            let target = Memory::target(site, device(1), expected.len());
            reader
                .fetch([(key, target.rows(2000).shard(&[0, 700], &[ROWS, 3000]).unwrap())], &waiting())
                .unwrap();
            assert_same(&target.bytes(), &expected, key);
        }
    });
}
