//! Values that go to disk and come back.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::fixture::*;

/// The spill file of the node in this process: the one nameless file in the working folder.
fn spill_file() -> File {
    let folder = std::env::current_dir().unwrap();
    let mut links = procfs::descriptors().into_iter().map(|fd| format!("/proc/self/fd/{fd}"));
    let link = links.find(|link| fs::read_link(link).is_ok_and(|file| file.starts_with(&folder)));
    File::options().read(true).write(true).open(link.expect("there is a spill file")).unwrap()
}

#[test]
fn cold_values_go_to_disk_and_come_back_by_fetch_and_by_pin() {
    near_and_far(|site| {
        for unit in [UNITS[0], UNITS[1], 2 * MIB + 64] {
            let (_node, site) = site.spilling_store(2 * unit, 8 * unit);
            let (peer, keys) = (site.peer(), names("", 6));
            site.put_each(&peer, &keys[..3], unit, &evictable());
            site.put_each(&peer, &keys[3..], unit, &at_once());
            assert_usage(&peer, 6, 6 * unit);
            let node = usage(&peer);
            assert!(node.spill_bytes == 8 * unit as u64 && node.spill_used_bytes >= 4 * unit as u64);
            keys.iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
            keys.iter().for_each(|key| assert_tensor_holds(&pin(&peer, key), key, 0, unit));

            site.put(&peer, "0", 1, unit);
            site.assert_stored(&peer, "0", 1, unit);
            peer.delete(&keys, None).unwrap();
            assert_usage(&peer, 0, 0);
        }
    });
}

#[test]
fn a_batch_larger_than_memory_is_put_and_fetched_in_one_call() {
    near_and_far(|site| {
        for (unit, count) in [(SMALL, 1500), (UNITS[1], 30)] {
            let (_node, site) = site.spilling_store(unit * count / 8, 2 * unit * count);
            let (peer, keys) = (site.peer(), names("", count));
            peer.put(keys.iter().map(|key| (key, site.source(key, 0, unit).view())), &patient()).unwrap();
            for (key, tensor) in keys.iter().zip(promptly(|| peer.get(&keys, &not_waiting())).unwrap()) {
                assert_tensor_holds(&tensor, key, 0, unit);
            }
        }
    });
}

#[test]
fn a_tensor_whose_shards_together_exceed_memory_is_fetched_whole() {
    use crate::verbs::shards::Part;
    near_and_far(|site| {
        let (_node, site) = site.spilling_store(512 * KIB, 4 * MIB);
        let peer = site.peer();
        for first in (0..300).step_by(50) {
            peer.put(Part::rows(first..first + 50).source(&site), &patient()).unwrap();
        }
        Part::WHOLE.start_fetch(&site, &peer, &not_waiting()).assert_lands();
        Part::columns(3..5).start_fetch(&site, &peer, &not_waiting()).assert_lands();
    });
}

#[test]
fn with_both_tiers_full_a_put_fails_and_every_value_can_still_be_read() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.spilling_store(2 * unit, 3 * unit);
            let (peer, keys) = (site.peer(), names("", 5));
            site.put_each(&peer, &keys, unit, &patient());
            for _ in 0..3 {
                assert_fails(
                    site.try_put(&peer, "more", 0, unit, &at_once()),
                    ErrorKind::OutOfMemory,
                    &["more"],
                );
                keys.iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
            }
            peer.delete(["0"], None).unwrap();
            site.put(&peer, "more", 0, unit);
            assert_usage(&peer, 5, 5 * unit);
        }
    });
}

#[test]
fn with_both_tiers_full_only_evictable_values_are_dropped_the_coldest_first() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.spilling_store(2 * unit, 3 * unit);
            let peer = site.peer();
            site.put(&peer, "lasting", 0, unit);
            site.put_each(&peer, &names("", 10), unit, &evictable());
            let left = ["6", "7", "8", "9", "lasting"];
            assert_keys(&peer, &left);
            left.iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
        }
    });
}

#[test]
fn a_value_expires_on_disk_too() {
    scenario(|site| {
        let (_node, site) = site.spilling_store(UNITS[0], MIB);
        let peer = site.peer();
        site.put_each(&peer, &["brief"], UNITS[0], &patient().ttl(5 * MOMENT));
        site.put(&peer, "lasting", 0, UNITS[0]);
        assert_keys(&peer, &["lasting"]);
        assert_usage(&peer, 1, UNITS[0]);
    });
}

#[test]
fn a_held_value_does_not_keep_others_on_disk_from_being_read() {
    near_and_far(|site| {
        let (_node, site) = site.spilling_store(2 * UNITS[0], MIB);
        let (peer, keys) = (site.peer(), names("", 6));
        site.put_each(&peer, &keys, UNITS[0], &evictable());
        assert_eq!(peer.exists(&keys, None, PATIENCE).unwrap(), [true; 6]);
        keys.iter().for_each(|key| site.assert_stored(&peer, key, 0, UNITS[0]));
    });
}

#[test]
fn a_read_from_disk_is_not_stuck_behind_a_put_that_waits_for_room() {
    near_and_far(|site| {
        let unit = UNITS[0];
        let (_node, site) = site.spilling_store(unit, unit);
        let peer = site.peer();
        site.put_each(&peer, &["cold", "warm"], unit, &patient());
        let more = site.start_put(&peer, "more", 0, unit, &patient());
        assert_running(&more);
        let start = Instant::now();
        site.assert_stored(&peer, "cold", 0, unit);
        assert!(start.elapsed() < PROMPTLY / 4, "it took {:?}", start.elapsed());
        peer.delete(["warm"], None).unwrap();
        ended(&more).unwrap();
    });
}

#[test]
fn a_damaged_or_shortened_spill_file_fails_only_the_keys_that_it_touches() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.spilling_store(unit, 8 * unit);
            let (peer, keys) = (site.peer(), ["flipped", "pinned", "sound", "cut", "warm"]);
            site.put_each(&peer, &keys, unit, &patient());
            let (file, mut bytes) = (spill_file(), vec![0; 4 * unit]);
            file.read_exact_at(&mut bytes, 0).unwrap();
            let offset_of = |key| {
                let value = Payload::of(key, 0).bytes(unit);
                unit * bytes.chunks(unit).position(|chunk| chunk == value).unwrap()
            };
            for at in [offset_of("flipped") + unit - 1, offset_of("pinned")] {
                file.write_all_at(&[bytes[at] ^ 1], at as u64).unwrap();
            }
            assert_eq!(offset_of("cut"), 3 * unit);
            file.set_len(4 * unit as u64 - 1).unwrap();
            // With memory free, nothing is written behind the cut.
            peer.delete(["warm"], None).unwrap();

            assert_fails(
                site.fetch(&peer, "cut", unit, &not_waiting()),
                ErrorKind::Io,
                &["cut", "spill file"],
            );
            assert_fails(peer.pin(["pinned"], &not_waiting()), ErrorKind::Io, &["pinned", "damaged"]);
            let op = peer.get_async(["flipped", "sound"], &not_waiting()).unwrap();
            assert_fails(ended(&op), ErrorKind::Io, &["flipped", "damaged"]);
            assert_tensor_holds(op.receipt().keys[1].tensor.as_ref().unwrap(), "sound", 0, unit);
            assert_keys(&peer, &["sound"]);
            assert_usage(&peer, 1, unit);
            site.put(&peer, "flipped", 1, unit);
            site.assert_stored(&peer, "flipped", 1, unit);
        }
    });
}

#[test]
fn a_full_disk_fails_the_put_that_needs_it_and_loses_nothing() {
    near_and_far(|site| {
        for unit in UNITS {
            let node = site.spawn_with(unit, |_, parent, unit| {
                // SAFETY: ignoring a signal installs no handler. Writes past the limit then fail.
                unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
                let node = Node::start(&store_options(2 * unit, 100 * unit)).unwrap();
                parent.say(node.address());
                let unlimited = getrlimit(Resource::Fsize);
                for current in [Some(5 * unit as u64 / 2), unlimited.current] {
                    parent.expect("change the limit");
                    setrlimit(Resource::Fsize, Rlimit { current, ..unlimited }).unwrap();
                    parent.say("changed");
                }
                parent.expect("finish");
            });
            let site = site.at(&node.hear::<String>());
            let change_the_limit = || {
                node.say("change the limit");
                node.expect("changed");
            };
            let (peer, keys) = (site.peer(), names("", 4));
            site.put_each(&peer, &keys[..2], unit, &patient());
            change_the_limit();
            site.put_each(&peer, &keys[2..], unit, &patient());
            assert_fails(
                site.try_put(&peer, "more", 0, unit, &patient()),
                ErrorKind::Io,
                &["more", "spill file"],
            );
            keys[2..].iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
            assert_fails(site.fetch(&peer, "0", unit, &not_waiting()), ErrorKind::Io, &["spill file"]);

            change_the_limit();
            site.put(&peer, "more", 0, unit);
            keys.iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
            assert_usage(&peer, 5, 5 * unit);
            node.finish();
        }
    });
}

#[test]
fn spill_settings_that_cannot_work_are_refused_at_the_start() {
    scenario(|_| {
        let start = |options: NodeOptions| Node::start(&options.store_bytes(MIB as u64));
        assert_fails(start(NodeOptions::default().spill_dir(".")), ErrorKind::InvalidArgument, &["spill"]);
        assert_fails(start(NodeOptions::default().spill_bytes(1)), ErrorKind::InvalidArgument, &["spill"]);
        let file = tempfile::NamedTempFile::new().unwrap();
        let refused = start(NodeOptions::default().spill_dir(file.path()).spill_bytes(1));
        assert_fails(refused, ErrorKind::Io, &[file.path().to_str().unwrap()]);
    });
}
