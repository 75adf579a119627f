//! Bytes arrive over both rails, with as few requests and registrations as the views allow.

use std::os::unix::fs::FileExt;

use rustix::mm::{self, MapFlags, ProtFlags};
use tensorwire::PutOptions;

use super::fabric::*;
use super::shim::{self, with_shim};
use crate::harness::*;

guest_tests! {
    a_shuffled_paged_cache_takes_one_request_for_each_run_and_no_registration,
    a_tensor_above_the_message_limit_is_split_over_both_rails,
    no_request_is_longer_than_a_short_message_limit,
    short_runs_on_either_side_are_packed,
    new_memory_at_an_old_address_is_read_and_written_afresh,
    the_store_takes_and_gives_values,
    four_ranks_exchange_all_to_all_on_every_rail,
    a_channel_sleeps_when_idle_even_with_a_rail_down,
    it_is_chosen_between_machines_without_being_named,
    a_fork_after_registration_disturbs_neither_side,
    ; full:
    memory_that_is_used_once_is_copied_and_memory_that_is_reused_is_registered,
    a_mapping_that_cannot_be_pinned_is_read_all_the_same,
}

const LAYERS: usize = 2;
const LAYER_BYTES: usize = 2 * MIB;

/// A permutation in which no block follows its neighbour in memory. `count` is a power of two.
fn shuffled(count: usize, step: usize) -> Vec<i64> {
    (0..count).map(|at| ((at * step + 1) % count) as i64).collect()
}

fn paged(peer: &Peer, layers: &[Buffer], block_bytes: usize) -> View {
    let shape = [(LAYER_BYTES / block_bytes) as u64, block_bytes as u64];
    peer.register(&layers.iter().map(|layer| layer.shaped(DType::U8, &shape)).collect::<Vec<_>>()).unwrap()
}

fn a_shuffled_paged_cache_takes_one_request_for_each_run_and_no_registration(site: &Site) {
    let owner = site.spawn(|site, parent| {
        let peer = owner(site);
        site.publish(&peer, "small", 0, LARGE);
        let layers: Vec<_> = (0..LAYERS as u64).map(|layer| site.source("kv", layer, LAYER_BYTES)).collect();
        for block_bytes in [32 * KIB, 4 * KIB] {
            let cache = paged(&peer, &layers, block_bytes);
            parent.expect("offer");
            let registrations = total(&peer, |nic| nic.registrations);
            let blocks = cache.blocks(&shuffled(LAYER_BYTES / block_bytes, 5), 1).unwrap();
            ended(&peer.send([("kv", blocks)], PATIENCE, &version(0)).unwrap()).unwrap();
            assert_eq!(total(&peer, |nic| nic.registrations), registrations);
        }
        parent.expect("finish");
    });
    let reader = reader(site);
    use_both_rails(site, &reader);
    for block_bytes in [32 * KIB, 4 * KIB] {
        let (count, layers) = (LAYER_BYTES / block_bytes, [(); LAYERS].map(|()| site.target(LAYER_BYTES)));
        let (cache, ids) = (paged(&reader, &layers, block_bytes), shuffled(count, 11));
        let counters: [fn(&_) -> _; 4] = [
            |nic: &tensorwire::NicStats| nic.requests,
            |nic| nic.doorbells,
            |nic| nic.registrations,
            |nic| nic.packed_bytes,
        ];
        let (before, packets) = (counters.map(|counter| total(&reader, counter)), packets());
        owner.say("offer");
        let receipt = reader.fetch([("kv", cache.blocks(&ids, 1).unwrap())], &waiting()).unwrap();
        assert_eq!(receipt.transports, [Transport::Rdma]);
        for (layer, buffer) in (0..).zip(&layers) {
            for (&source, &target) in shuffled(count, 5).iter().zip(&ids) {
                let expected = Payload::of("kv", layer).range(source as usize * block_bytes, block_bytes);
                assert_same(&buffer.read(target as usize * block_bytes, block_bytes), &expected, target);
            }
        }
        assert_striped(packets, LAYERS * LAYER_BYTES);
        let [requests, doorbells, registrations, packed_bytes] =
            std::array::from_fn(|at| total(&reader, counters[at]) - before[at]);
        assert_eq!((requests as usize, registrations, packed_bytes), (LAYERS * count, 0, 0));
        assert!(requests >= 16 * doorbells, "{requests} requests took {doorbells} doorbells");
    }
    owner.finish();
}

fn a_tensor_above_the_message_limit_is_split_over_both_rails(site: &Site) {
    /// Soft-RoCE's limit is 8 MiB.
    const LEN_BYTES: usize = 9 * MIB + 13;
    let (owner, reader) = (spawn_owner(site, LEN_BYTES), reader(site));
    use_both_rails(site, &reader);
    let (packets, requests) = (packets(), total(&reader, |nic| nic.requests));
    site.read(&reader, "large", LEN_BYTES);
    assert_striped(packets, LEN_BYTES);
    assert_eq!(total(&reader, |nic| nic.requests) - requests, 10);
    assert_eq!(total(&reader, |nic| nic.packed_bytes), 0);
    site.assert_path_taken(&reader);
    owner.finish();
}

fn no_request_is_longer_than_a_short_message_limit(site: &Site) {
    with_shim(site, |site, _| {
        shim::set(c"message_bytes_max", 128 * KIB as i32);
        let (owner, reader) = (owner(site), reader(site));
        site.publish(&owner, "key", 0, MIB);
        site.read(&reader, "key", MIB);
        assert_eq!((total(&reader, |nic| nic.requests), total(&reader, |nic| nic.packed_bytes)), (8, 0));
    });
}

fn short_runs_on_either_side_are_packed(site: &Site) {
    const SHAPE: [u64; 2] = [3000, 200];
    const LEN_BYTES: usize = 600_000;
    let (owner, reader) = (owner(site), reader(site));
    let layout = |buffer: &Buffer, rows: bool| {
        buffer.strided(0, DType::U8, &SHAPE, &[if rows { 256 } else { 200 }, 1])
    };
    for (number, (short_source, short_target)) in (0..).zip([(true, false), (false, true), (true, true)]) {
        let source = layout(&site.source("rows", number, MIB), short_source);
        let target = layout(&site.target(MIB), short_target);
        owner.publish([("rows", source.clone())], &version(number)).unwrap();
        reader.fetch([("rows", target.clone())], &waiting()).unwrap();
        assert_same(&target.to_vec(), &source.to_vec(), "the rows");
        assert_eq!(total(&reader, |nic| nic.packed_bytes), (number + 1) * LEN_BYTES as u64);
        assert_eq!(total(&reader, |nic| nic.requests), (number + 1) * 3, "one for each slot");
    }
}

fn memory_that_is_used_once_is_copied_and_memory_that_is_reused_is_registered(site: &Site) {
    /// Two NICs would register it at once from 512 KiB on.
    const LEN_BYTES: usize = 400 * KIB;
    let (owner, reader, target) = (owner(site), reader(site), site.target(LEN_BYTES));
    site.publish(&owner, "key", 0, LEN_BYTES);
    let view = target.view();
    for _ in 0..3 {
        target.mark();
        reader.fetch([("key", view.clone())], &waiting()).unwrap();
        target.assert_holds(Payload::of("key", 0));
        assert_eq!(total(&reader, |nic| nic.packed_bytes), LEN_BYTES as u64);
    }
}

fn a_mapping_that_cannot_be_pinned_is_read_all_the_same(site: &Site) {
    let (owner, reader, file) = (owner(site), reader(site), tempfile::tempfile().unwrap());
    file.write_all_at(&Payload::of("file", 0).bytes(LARGE), 0).unwrap();
    // SAFETY: the kernel chooses the address, and the mapping is never removed.
    let view = unsafe {
        let data =
            mm::mmap(std::ptr::null_mut(), LARGE, ProtFlags::READ, MapFlags::SHARED, &file, 0).unwrap();
        View::from_raw(data.cast(), DType::U8, &[LARGE as u64], None, false, None).unwrap()
    };
    owner.publish([("file", view)], &version(0)).unwrap();
    site.read(&reader, "file", LARGE);
    assert_eq!(total(&reader, |nic| nic.packed_bytes), LARGE as u64, "this kernel has pinned it");
}

fn new_memory_at_an_old_address_is_read_and_written_afresh(site: &Site) {
    let (owner, reader) = (owner(site), reader(site));
    let (source, target) = (Buffer::ordinary(MIB), Buffer::ordinary(MIB));
    for number in 0..2 {
        for buffer in [&source, &target] {
            eventually("its views have gone", || !buffer.is_in_use());
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: it replaces the buffer's own pages, which nothing uses.
            unsafe { mm::mmap_anonymous(buffer.as_ptr().cast(), MIB, access, flags) }.unwrap();
        }
        source.fill(Payload::of("key", number));
        owner.publish([("key", source.view())], &version(number)).unwrap();
        reader.fetch([("key", target.view())], &waiting()).unwrap();
        target.assert_holds(Payload::of("key", number));
        owner.withdraw(["key"], None, Duration::ZERO).unwrap();
    }
    assert_eq!(total(&reader, |nic| nic.packed_bytes), 0);
}

fn the_store_takes_and_gives_values(site: &Site) {
    let node = Node::start(&NodeOptions::default().lease(PATIENCE).nics(OWNER_NICS)).unwrap();
    let site = site.at(node.address());
    let (writer, reader) = (reader(&site), reader(&site));
    let batch = [("small", site.source("small", 0, LARGE).view())];
    assert_eq!(writer.put(batch, &PutOptions::default()).unwrap().transports, [Transport::Rdma]);
    writer.close();
    // `smaps_rollup` of Linux 6.1 can skip a mapping while another thread maps or unmaps.
    assert!(own_bytes("smaps", "ShmemPmdMapped") >= 64 * MIB, "the slice was pinned on small pages");
    use_both_rails(&site, &reader);
    site.assert_path_taken(&reader);
    assert_eq!(total(&reader, |nic| nic.packed_bytes), 0);
}

fn four_ranks_exchange_all_to_all_on_every_rail(site: &Site) {
    const RANKS: usize = 4;
    const SHARE_BYTES: usize = MIB + 64 * KIB;
    let rank = |site: &Site, parent: &Pipe, rank: usize| {
        let peer = if rank < 2 { owner(site) } else { reader(site) };
        let group = peer.group("all", rank as u32, RANKS as u32, PATIENCE).unwrap();
        let (input, output) =
            (site.source("rank", rank as u64, RANKS * SHARE_BYTES), site.target(RANKS * SHARE_BYTES));
        let receipt = group.all_to_all(&output.view(), &input.view(), None, None).unwrap();
        assert!(receipt.transports.contains(&Transport::Rdma), "{receipt:?}");
        for from in 0..RANKS {
            let expected = Payload::of("rank", from as u64).range(rank * SHARE_BYTES, SHARE_BYTES);
            assert_same(&output.read(from * SHARE_BYTES, SHARE_BYTES), &expected, from);
        }
        assert!(total(&peer, |nic| nic.read_bytes) as usize >= (RANKS - 1) * SHARE_BYTES);
        parent.say("done");
        parent.expect("finish");
    };
    let (before, ranks) = (packets(), [0, 1, 2, 3].map(|number| site.spawn_with(number, rank)));
    ranks.iter().for_each(|rank| rank.expect("done"));
    assert_striped(before, 4 * SHARE_BYTES);
    ranks.into_iter().for_each(Process::finish);
}

fn a_channel_sleeps_when_idle_even_with_a_rail_down(site: &Site) {
    let (_cut, owner, reader) = (Wire::cut(0), owner(site), impatient_reader(site, &[Transport::Rdma]));
    site.publish(&owner, "key", 0, LARGE);
    site.read(&reader, "key", LARGE);
    eventually("the rail fails", || total(&reader, |nic| nic.failures) > 0);
    let wakings = || -> u64 {
        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let statuses =
            threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
        let switches = |status: String| -> u64 {
            assert!(status.contains("State:\tS"), "{status}");
            status
                .lines()
                .filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok())
                .sum()
        };
        statuses.filter(|status| status.contains("tw-copy")).map(switches).sum()
    };
    std::thread::sleep(Duration::from_millis(500));
    let before = wakings();
    std::thread::sleep(Duration::from_secs(1));
    assert!(before > 0 && wakings() == before);
}

fn it_is_chosen_between_machines_without_being_named(site: &Site) {
    let options = |site: &Site| PeerOptions::default().address(&site.address).stall_timeout(PATIENCE);
    let owner = Peer::connect(&options(site).listen("192.0.2.1")).unwrap();
    site.publish(&owner, "key", 0, LARGE);
    let transports =
        |peer: &Peer| peer.get_async(["key"], &waiting()).unwrap().result().unwrap().transports.clone();
    assert_eq!(transports(&Peer::connect(&options(site)).unwrap()), [Transport::Shm]);
    site.spawn(|site, _| {
        // A machine is known by its boot id, which only this process sees replaced.
        // SAFETY: the paths are C strings, and this process has one thread.
        unsafe {
            assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
            let (null, private) = (std::ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
            assert_eq!(libc::mount(null, c"/".as_ptr(), null, private, null.cast()), 0);
            let boot_id = c"/proc/sys/kernel/random/boot_id".as_ptr();
            assert_eq!(libc::mount(c"/dev/null".as_ptr(), boot_id, null, libc::MS_BIND, null.cast()), 0);
        }
        let reader =
            Peer::connect(&PeerOptions::default().address(&site.address).stall_timeout(PATIENCE)).unwrap();
        site.read(&reader, "key", LARGE);
        site.assert_path_taken(&reader);
    })
    .join();
}

fn a_fork_after_registration_disturbs_neither_side(site: &Site) {
    let (owner, reader, target) = (owner(site), reader(site), site.target(LARGE));
    let source = site.source("key", 0, LARGE);
    let mut views = Some([source.view(), target.view()]);
    let exchange = |owner: &Peer, reader: &Peer, [offered, filled]: [View; 2], number| {
        source.fill(Payload::of("key", number));
        owner.publish([("key", offered)], &version(number)).unwrap();
        reader.fetch([("key", filled)], &waiting().version(number)).unwrap();
        target.assert_holds(Payload::of("key", number));
        owner.withdraw(["key"], None, Duration::ZERO).unwrap();
    };
    exchange(&owner, &reader, views.clone().unwrap(), 0);
    let registrations = total(&reader, |nic| nic.registrations);
    let child = fork(|| {
        let descriptors =
            std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.unwrap().path().read_link().ok());
        let kept: Vec<_> = descriptors.filter(|path| path.to_string_lossy().contains("infiniband")).collect();
        assert!(kept.is_empty(), "{kept:?}");
        let (owner, reader) = (self::owner(site), self::reader(site));
        exchange(&owner, &reader, views.take().unwrap(), 1);
        exchange(&owner, &reader, [source.view(), target.view()], 2);
    });
    // These writes would move the parent to new pages, if the fork had shared the pinned ones.
    exchange(&owner, &reader, views.clone().unwrap(), 3);
    join_fork(child);
    exchange(&owner, &reader, views.take().unwrap(), 4);
    assert_eq!(total(&reader, |nic| nic.registrations), registrations);
}
