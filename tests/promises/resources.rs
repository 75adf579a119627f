//! Memory, threads and descriptors follow live work, and return to their baseline.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

const EXTRA_BYTES_MAX: usize = 64 * MIB;

fn limit_descriptors(count: u64) {
    let limit = Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

/// Moves `len_bytes` once whole and once in short runs, and checks both processes' peak memory.
fn move_within_bounded_memory(site: &Site, len_bytes: usize) {
    const RUN: u64 = 256;
    /// Two interleaved halves, so that no run is longer than `RUN`.
    fn in_short_runs(buffer: &Buffer) -> View {
        let shape = [2, buffer.view().len_bytes() / RUN / 2, RUN];
        buffer.strided(0, DType::U8, &shape, &[RUN as i64, 2 * RUN as i64, 1])
    }
    fn assert_peak_below(limit: usize, side: &str) {
        let peak = procfs::memory_bytes("VmHWM");
        assert!(peak < limit, "the {side} peaked {} MiB too high", (peak - limit) / MIB);
    }

    let owner = site.spawn_with(len_bytes, |site, parent, len_bytes| {
        let source = site.source("weights", 0, len_bytes);
        let baseline = procfs::memory_bytes("VmRSS");
        let peer = site.peer();
        let batch = [("whole", source.view()), ("runs", in_short_runs(&source))];
        peer.publish(batch, &version(0)).unwrap();
        parent.expect("finish");
        assert_peak_below(baseline + EXTRA_BYTES_MAX, "owner");
    });
    let target = site.target(len_bytes);
    let baseline = procfs::memory_bytes("VmRSS");
    let reader = site.peer();
    reader.fetch([("whole", target.view())], &waiting()).unwrap();
    target.assert_holds(Payload::of("weights", 0));
    site.assert_path_taken(&reader);
    target.mark();
    reader.fetch([("runs", in_short_runs(&target))], &waiting()).unwrap();
    target.assert_holds(Payload::of("weights", 0));

    // The owner's pages count as resident in a reader that maps them, though they exist once.
    let shared = if site.path == Path::Mapped { len_bytes } else { 0 };
    assert_peak_below(baseline + shared + EXTRA_BYTES_MAX, "reader");
    owner.finish();
}

#[test]
fn a_transfer_needs_under_64_mib_of_extra_memory_on_either_side() {
    on_every_path(|site| move_within_bounded_memory(site, 128 * MIB));
}

#[test]
#[ignore = "full size: make test-full"]
fn a_transfer_of_2_gib_needs_under_64_mib_of_extra_memory_on_either_side() {
    at_full_size(|site| move_within_bounded_memory(site, 2048 * MIB));
}

#[test]
fn a_batch_of_many_small_keys_needs_under_64_mib_of_extra_memory() {
    const KEYS: usize = 3000;
    const SIZE: usize = 32 * KIB;
    fn pieces(buffer: &Buffer) -> impl Iterator<Item = (String, View)> {
        let piece = |index| buffer.strided(index * SIZE, DType::U8, &[SIZE as u64], &[1]);
        (0..KEYS).map(move |index| (index.to_string(), piece(index)))
    }

    on_paths(&[Path::Ring, Path::Tcp], |site| {
        let owner = site.spawn(|site, parent| {
            let source = site.source("pieces", 0, KEYS * SIZE);
            let limit = procfs::memory_bytes("VmRSS") + EXTRA_BYTES_MAX;
            let peer = site.peer();
            peer.publish(pieces(&source), &version(0)).unwrap();
            parent.say("published");
            parent.expect("finish");
            assert!(procfs::memory_bytes("VmHWM") < limit);
        });
        let target = site.target(KEYS * SIZE);
        let limit = procfs::memory_bytes("VmRSS") + EXTRA_BYTES_MAX;
        owner.expect("published");
        site.peer().fetch(pieces(&target), &waiting()).unwrap();
        target.assert_holds(Payload::of("pieces", 0));
        assert!(procfs::memory_bytes("VmHWM") < limit);
        owner.finish();
    });
}

#[test]
fn closing_nodes_and_peers_returns_every_thread_and_descriptor() {
    on_every_path(|site| {
        let child = site.spawn(|site, _| {
            let cycle = |size| {
                let node = Node::start(&NodeOptions::default()).unwrap();
                let [owner, reader, _unused] = site.at(node.address()).peers();
                site.publish(&owner, "weights", 0, size);
                site.read(&reader, "weights", size);
            };
            // The first round may create what lasts as long as the process, such as a tensor slab.
            cycle(16 * MIB);
            cycle(LARGE);
            let descriptors = procfs::descriptors().len();
            (0..15).for_each(|_| promptly(|| cycle(LARGE)));
            assert_eq!(procfs::descriptors().len(), descriptors);
            // A joined thread stays listed for an instant.
            eventually("one thread is left", || procfs::threads().len() == 1);
        });
        child.join();
    });
}

#[test]
fn a_peer_and_its_node_forget_the_peers_that_have_gone() {
    on_every_path(|site| {
        let resident = site.peer();
        site.publish(&resident, "resident", 0, LARGE);
        let visit = |number: usize| {
            let mut visitor = site.spawn(|site, parent| {
                let peer = site.peer();
                site.read(&peer, "resident", LARGE);
                ended(&site.send(&peer, "visitor", LARGE)).unwrap();
                parent.say("done");
                parent.expect("finish");
            });
            site.read(&resident, "visitor", LARGE);
            visitor.expect("done");
            if number.is_multiple_of(2) {
                visitor.kill();
            } else {
                visitor.finish();
            }
        };
        let usage = || (procfs::descriptors().len(), procfs::threads().len());
        visit(0);
        let baseline = usage();
        (1..9).for_each(visit);
        eventually("the links go", || resident.stats().unwrap().links == 0);
        eventually("the node forgets", || resident.nodes().unwrap()[0].peers == 1);
        eventually("usage is back", || usage().0 <= baseline.0 && usage().1 <= baseline.1);
    });
}

#[test]
fn a_reader_does_not_keep_the_tensors_that_their_owner_has_freed() {
    const ROUNDS: usize = 16;
    const SIZE: usize = 16 * MIB;
    on_paths(&[Path::Mapped], |site| {
        let sender = site.spawn(|site, parent| {
            let peer = site.peer();
            for round in 0..ROUNDS {
                ended(&site.send(&peer, &round.to_string(), SIZE + round * MIB)).unwrap();
            }
            parent.expect("finish");
        });
        let reader = site.peer();
        for round in 0..ROUNDS {
            let (key, target) = (round.to_string(), Buffer::ordinary(SIZE + round * MIB));
            reader.fetch([(&key, target.view())], &waiting()).unwrap();
            target.assert_holds(Payload::of(&key, 0));
        }
        let mapped = || procfs::memory_bytes("RssShmem");
        eventually("freed tensors are unmapped", || mapped() < ROUNDS * SIZE / 2);
        sender.finish();
        eventually("a gone owner is unmapped", || mapped() < SIZE);
    });
}

fn fetch_under_256_descriptors(site: &Site, fetches: usize) {
    limit_descriptors(256);
    let (owner, _) = site.spawn_owner(&[("small", SMALL), ("medium", 80 * KIB)]);
    let reader = site.peer();
    let run = |count: usize| {
        for _ in 0..count / 10 {
            site.read(&reader, "medium", 80 * KIB);
            (0..9).for_each(|_| assert_eq!(site.read(&reader, "small", SMALL), 0));
        }
        (procfs::descriptors().len(), procfs::threads().len())
    };
    let baseline = run(100);
    let after = run(fetches);
    assert!(after.0 <= baseline.0 && after.1 <= baseline.1, "{baseline:?} grew to {after:?}");
    assert_eq!(reader.stats().unwrap().ops, 0);
    owner.finish();
}

#[test]
fn descriptors_and_threads_stay_flat_over_many_fetches() {
    on_every_path(|site| fetch_under_256_descriptors(site, 500));
}

#[test]
#[ignore = "full size: make test-full"]
fn descriptors_and_threads_stay_flat_over_50_000_fetches() {
    at_full_size(|site| fetch_under_256_descriptors(site, 50_000));
}

#[test]
fn a_thousand_small_tensors_fit_under_256_descriptors() {
    on_paths(&[Path::Mapped], |site| {
        limit_descriptors(256);
        let [owner, reader] = site.peers();
        let keys: Vec<_> = (0..1000).map(|index| index.to_string()).collect();
        let batch = keys.iter().map(|key| (key, site.source(key, 0, 16 * KIB).view()));
        owner.publish(batch, &version(0)).unwrap();
        for (key, tensor) in keys.iter().zip(reader.get(&keys, &waiting()).unwrap()) {
            assert_same(&tensor.view().to_vec(), &Payload::of(key, 0).bytes(16 * KIB), key);
        }
    });
}

#[test]
fn a_reader_out_of_descriptors_gets_bytes_or_an_error_and_recovers() {
    on_every_path(|site| {
        let (owner, _) = site.spawn_owner(&[("weights", LARGE)]);
        for spare in 0..4 {
            let reader = site.spawn_with(spare, |site, _, spare| {
                limit_descriptors(64);
                let (peer, target) = (site.peer(), site.target(LARGE));
                let open = || std::fs::File::open("/dev/null").ok();
                let mut hoard: Vec<_> = std::iter::from_fn(open).collect();
                hoard.truncate(hoard.len() - spare);
                match promptly(|| peer.fetch([("weights", target.view())], &waiting())) {
                    Ok(_) => target.assert_holds(Payload::of("weights", 0)),
                    Err(error) => {
                        let causes = ["descriptor", "open files"];
                        assert!(causes.iter().any(|c| error.message().contains(c)), "{error}");
                    }
                }
                drop(hoard);
                site.read(&peer, "weights", LARGE);
            });
            reader.join();
        }
        owner.finish();
    });
}
