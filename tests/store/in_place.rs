//! `create`, `commit` and `pin`, which write and read the store's own memory.

use super::fixture::*;

/// The permissions of the mapping that holds a tensor, such as `r--s`.
fn protection(tensor: &Tensor) -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let holds = |line: &&str| {
        let mut bounds = line.split([' ', '-']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (bounds.next().unwrap()..bounds.next().unwrap()).contains(&tensor.as_ptr().addr())
    };
    maps.lines().find(holds).unwrap().split(' ').nth(1).unwrap().to_owned()
}

#[test]
fn a_slot_is_invisible_until_it_is_committed_and_then_needs_no_second_copy() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(unit);
            let [writer, reader] = site.peers();
            let slot = create(&writer, "key", 0, unit);
            assert!(slot.is_writable() && slot.dtype() == DType::U8 && slot.shape() == [unit as u64]);
            site.assert_missing(&reader, "key", unit);
            writer.commit([("key", slot.view())], &at_once().meta(*b"note")).unwrap();
            site.assert_stored(&reader, "key", 0, unit);
            drop((slot, writer));
            assert_usage(&reader, 1, unit);
            assert_eq!(stat(&reader, "key").meta, b"note");
            site.assert_stored(&reader, "key", 0, unit);
        }
    });
}

#[test]
fn a_slot_is_aborted_when_its_tensor_and_its_last_view_are_dropped() {
    scenario(|site| {
        let (_node, site) = site.store(UNITS[0]);
        let peer = site.peer();
        let view = create(&peer, "key", 0, UNITS[0]).view();
        assert_fails(peer.create([("more", 1)], MOMENT), ErrorKind::OutOfMemory, &["more"]);
        assert_same(&view.to_vec(), &Payload::of("key", 0).bytes(UNITS[0]), "the slot");
        drop(view);
        drop(peer.create([("more", 1), ("empty", 0)], Duration::ZERO).unwrap());
        assert_usage(&peer, 0, 0);
        assert_keys(&peer, &[]);
    });
}

#[test]
fn a_commit_obeys_if_exists_and_copies_whatever_is_not_one_fresh_slot() {
    near_and_far(|site| {
        let peer = site.peer();
        for unit in UNITS {
            site.put(&peer, "key", 0, unit);
            let slot = create(&peer, "key", 1, unit);
            let commit = |key, view, rule| peer.commit([(key, view)], &patient().if_exists(rule));
            assert_fails(commit("key", slot.view(), IfExists::Error), ErrorKind::AlreadyExists, &["key"]);
            assert_eq!(commit("key", slot.view(), IfExists::Keep).unwrap().keys[0].version, None);
            site.assert_stored(&peer, "key", 0, unit);

            commit("part", slot.view().raw(0, Some(64), None).unwrap(), IfExists::Replace).unwrap();
            commit("key", slot.view(), IfExists::Replace).unwrap();
            commit("again", slot.view(), IfExists::Replace).unwrap();
            drop(slot);
            assert_usage(&peer, 3, 2 * unit + 64);
            for (key, size) in [("key", unit), ("again", unit), ("part", 64)] {
                assert_tensor_holds(&pin(&peer, key), "key", 1, size);
                peer.delete([key], None).unwrap();
            }
            assert_usage(&peer, 0, 0);
        }
    });
}

#[test]
fn a_write_after_a_commit_changes_only_the_slots_tensor() {
    near_and_far(|site| {
        // These share pages.
        for size in [1000, 100_032] {
            let peer = site.peer();
            let [first, second] = ["first", "second"].map(|key| create(&peer, key, 0, size));
            peer.commit([("first", first.view())], &at_once()).unwrap();
            assert_tensor_holds(&first, "first", 0, size);
            first.view().copy_from(&vec![MARKER; size]).unwrap();
            second.view().copy_from(&Payload::of("second", 1).bytes(size)).unwrap();
            peer.commit([("second", second.view())], &at_once()).unwrap();
            peer.fetch([("first", second.view())], &waiting()).unwrap();
            assert_tensor_holds(&second, "first", 0, size);
            assert_eq!(first.view().to_vec(), vec![MARKER; size]);
            site.assert_stored(&peer, "first", 0, size);
            site.assert_stored(&peer, "second", 1, size);
        }
    });
}

#[test]
fn a_write_to_the_twin_of_a_pin_shows_in_no_other_tensor() {
    scenario(|site| {
        for size in [1000, 100_032] {
            let (_node, site) = site.store(3 * size);
            let peer = site.peer();
            site.put(&peer, "key", 0, size);
            let twin = pin(&peer, "key").copy_on_write().unwrap();
            assert_eq!(protection(&twin), "rw-p");
            assert_tensor_holds(&twin, "key", 0, size);
            twin.view().copy_from(&vec![MARKER; size]).unwrap();
            site.put(&peer, "later", 0, size);
            for key in ["key", "later"] {
                assert_tensor_holds(&pin(&peer, key).copy_on_write().unwrap(), key, 0, size);
            }
            assert_eq!(twin.view().to_vec(), vec![MARKER; size]);
            assert_fails(twin.copy_on_write(), ErrorKind::InvalidArgument, &["no pinned value"]);
        }
    });
}

#[test]
fn past_the_limit_of_mappings_twins_and_slots_are_copies() {
    scenario(|site| {
        let (peer, size) = (site.peer(), 65 * KIB);
        site.put(&peer, "key", 0, size);
        let pinned = pin(&peer, "key");
        let twins: Vec<_> = (0..8200).map(|_| pinned.copy_on_write().unwrap()).collect();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps.matches("memfd:tensorwire").count() > 8000 && maps.lines().count() < 26_000);
        let slot = create(&peer, "slot", 0, size);
        peer.commit([("slot", slot.view())], &at_once()).unwrap();
        site.assert_stored(&peer, "slot", 0, size);
        assert_tensor_holds(&twins[8199], "key", 0, size);
    });
}

#[test]
fn a_put_of_a_slot_copies_it() {
    near_and_far(|site| {
        let peer = site.peer();
        let slot = create(&peer, "key", 0, LARGE);
        peer.put([("key", slot.view())], &patient()).unwrap();
        slot.view().copy_from(&vec![MARKER; LARGE]).unwrap();
        site.assert_stored(&peer, "key", 0, LARGE);
    });
}

#[test]
fn a_value_is_not_evicted_while_it_is_pinned_or_its_slot_lives() {
    scenario(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(2 * unit);
            let [user, writer] = site.peers();
            let slot = create(&user, "committed", 0, unit);
            user.commit([("committed", slot.view())], &evictable()).unwrap();
            site.put_each(&writer, &["pinned"], unit, &evictable());
            let pins = [pin(&user, "pinned"), pin(&user, "pinned")];
            let [first, second] = pins;
            drop(first);
            let put = site.start_put(&writer, "next", 0, unit, &patient());
            assert_running(&put);
            assert_tensor_holds(&second, "pinned", 0, unit);
            drop(second);
            ended(&put).unwrap();
            assert_keys(&writer, &["committed", "next"]);
            assert_tensor_holds(&slot, "committed", 0, unit);
            drop(slot);
            site.put(&writer, "last", 0, unit);
            assert_keys(&writer, &["last", "next"]);
        }
    });
}

#[test]
fn a_pin_is_the_stored_memory_mapped_read_only() {
    scenario(|site| {
        let peer = site.peer();
        let view = site.source("key", 0, 1000).shaped(DType::F32, &[10, 25]);
        peer.put([("key", view)], &patient()).unwrap();
        let (first, second) = (pin(&peer, "key"), pin(&peer, "key"));
        assert_eq!(
            (first.dtype(), first.shape(), first.as_ptr()),
            (DType::F32, &[10, 25][..], second.as_ptr())
        );
        assert_eq!((first.is_writable(), &*protection(&first)), (false, "r--s"));
        assert_fails(first.view().copy_from(&[0; 1000]), ErrorKind::InvalidArgument, &[]);
        assert_fails(peer.fetch([("key", first.view())], &waiting()), ErrorKind::InvalidArgument, &[]);
        assert_fails(peer.pin(["absent"], &not_waiting()), ErrorKind::NotFound, &["absent"]);
        assert_tensor_holds(&first, "key", 0, 1000);
    });
}

#[test]
fn a_pin_stays_unchanged_across_replace_delete_close_and_the_end_of_its_node() {
    near_and_far(|site| {
        for unit in UNITS {
            let (node, site) = site.store(4 * unit);
            let [writer, reader] = site.peers();
            site.put_each(&writer, &["replaced", "deleted"], unit, &patient());
            let pins = reader.pin(["replaced", "deleted"], &not_waiting()).unwrap();
            let churn = || {
                (1..5).for_each(|round| site.put(&writer, "replaced", round, unit));
                assert_tensor_holds(&pins[0], "replaced", 0, unit);
                assert_tensor_holds(&pins[1], "deleted", 0, unit);
            };
            writer.delete(["deleted"], None).unwrap();
            churn();
            site.assert_missing(&reader, "deleted", unit);
            assert_tensor_holds(&pin(&reader, "replaced"), "replaced", 4, unit);
            promptly(|| reader.close());
            eventually("the node has seen it go", || usage(&writer).peers == 1);
            churn();
            drop(pins);
            assert_usage(&writer, 1, unit);

            let last = pin(&writer, "replaced");
            promptly(|| node.close());
            assert_tensor_holds(&last, "replaced", 4, unit);
        }
    });
}

#[test]
fn a_pin_outlasts_the_expiry_of_its_value() {
    scenario(|site| {
        let (_node, site) = site.store(2 * UNITS[0]);
        let peer = site.peer();
        let waiter = peer.pin_async(["brief"], &waiting()).unwrap();
        site.put_each(&peer, &["brief"], UNITS[0], &patient().ttl(SHORT_TIMEOUT));
        let pinned = ended(&waiter).unwrap().keys[0].tensor.clone().unwrap();
        assert_keys(&peer, &[]);
        site.put_each(&peer, &["a", "b", "c"], UNITS[0], &evictable());
        assert_tensor_holds(&pinned, "brief", 0, UNITS[0]);
        drop((pinned, waiter));
        assert_usage(&peer, 1, UNITS[0]);
    });
}

#[test]
fn a_pinned_value_can_be_published_and_put_under_other_keys() {
    on_every_path(|site| {
        let peer = site.peer();
        site.put(&peer, "key", 0, LARGE);
        let pinned = pin(&peer, "key");
        peer.publish([("published", pinned.view())], &version(0)).unwrap();
        peer.put([("copied", pinned.view())], &patient()).unwrap();
        drop(pinned);
        peer.delete(["key"], None).unwrap();
        site.put(&peer, "filler", 0, LARGE);
        for tensor in site.peer().get(["published", "copied"], &not_waiting()).unwrap() {
            assert_tensor_holds(&tensor, "key", 0, LARGE);
        }
    });
}

#[test]
fn cancelled_creates_and_pins_keep_nothing() {
    scenario(|site| {
        let peer = site.peer();
        site.put(&peer, "key", 0, LARGE);
        for step in 0..40 {
            let create = peer.create_async([("slot", LARGE as u64)], PATIENCE).unwrap();
            let ops = [create, peer.pin_async(["key"], &waiting()).unwrap()];
            ops[0].wait(Duration::from_micros(5 * step));
            ops.iter().for_each(Op::cancel);
            assert!(ops.iter().all(|op| ended(op).err().is_none_or(|e| e.kind() == ErrorKind::Cancelled)));
        }
        peer.delete(["key"], None).unwrap();
        assert_usage(&peer, 0, 0);
    });
}

#[test]
fn a_forked_child_neither_releases_nor_prolongs_its_parents_small_pins() {
    scenario(|site| {
        let (_node, site) = site.spawn_store("127.0.0.1:0", UNITS[0], 0);
        let [admin, peer] = site.peers();
        site.put_each(&peer, &["key"], UNITS[0], &evictable());
        let mut pinned = Some(pin(&peer, "key"));
        join_fork(fork(|| drop(pinned.take())));
        let refused = site.try_put(&admin, "next", 0, UNITS[0], &patient().wait(MOMENT));
        assert_fails(refused, ErrorKind::OutOfMemory, &[]);

        let (mut from_parent, mut to_child) = std::io::pipe().unwrap();
        let child = fork(|| std::io::Read::read_exact(&mut from_parent, &mut [0]).unwrap());
        peer.close();
        drop(pinned);
        let outcome = site.try_put(&admin, "next", 0, UNITS[0], &patient().wait(PROMPTLY / 2));
        std::io::Write::write_all(&mut to_child, &[0]).unwrap();
        join_fork(child);
        outcome.unwrap();
    });
}
