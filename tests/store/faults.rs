//! Writers, readers and nodes that die or freeze.

use rustix::process::{Signal, getpid, kill_process};

use super::fixture::*;

const UNIT: usize = UNITS[1];

/// A process that holds a slot and a pin of `pinned`, and commits the slot when it is told to.
fn spawn_holder(site: &Site) -> Process {
    let holder = site.spawn(|site, parent| {
        let peer = site.peer();
        let (slot, pinned) = (create(&peer, "slot", 0, UNIT), pin(&peer, "pinned"));
        parent.say("holding");
        parent.expect("finish");
        assert_tensor_holds(&slot, "slot", 0, UNIT);
        assert_tensor_holds(&pinned, "pinned", 0, UNIT);
        slot.view().copy_from(&Payload::of("slot", 1).bytes(UNIT)).unwrap();
        eventually("the commit succeeds", || peer.commit([("slot", slot.view())], &patient()).is_ok());
    });
    holder.expect("holding");
    holder
}

#[test]
fn the_slots_and_pins_of_a_killed_process_come_back() {
    scenario(|site| {
        let (_node, site) = site.store(2 * UNIT);
        let peer = site.peer();
        site.put_each(&peer, &["pinned"], UNIT, &evictable());
        let mut holder = spawn_holder(&site);
        let whole = site.start_put(&peer, "whole", 0, 2 * UNIT, &patient());
        assert_running(&whole);
        holder.kill();
        ended(&whole).unwrap();
        assert_keys(&peer, &["whole"]);
        site.assert_stored(&peer, "whole", 0, 2 * UNIT);
    });
}

#[test]
fn the_slots_and_pins_of_a_stopped_process_are_not_reused_even_after_its_lease() {
    scenario(|site| {
        let node = Node::start(&store_options(4 * UNIT, 0).lease(SHORT_TIMEOUT)).unwrap();
        let site = site.at(node.address());
        let peer = site.peer();
        site.put_each(&peer, &["pinned"], UNIT, &evictable());
        let holder = spawn_holder(&site);
        holder.stop();
        eventually("its lease lapses", || usage(&peer).peers == 1);
        peer.delete(["pinned"], None).unwrap();
        site.put_each(&peer, &["lasting", "spare"], UNIT, &patient());
        let refused = site.try_put(&peer, "more", 0, UNIT, &patient().wait(MOMENT));
        assert_fails(refused, ErrorKind::OutOfMemory, &[]);
        peer.delete(["spare"], None).unwrap();

        holder.resume();
        holder.finish();
        site.assert_stored(&peer, "slot", 1, UNIT);
        site.assert_stored(&peer, "lasting", 0, UNIT);
        assert_usage(&peer, 2, 2 * UNIT);
    });
}

#[test]
fn a_writer_killed_while_it_waits_for_room_leaves_the_line() {
    near_and_far(|site| {
        let (_node, site) = site.store(2 * UNIT);
        let peer = site.peer();
        site.put(&peer, "old", 0, UNIT);
        let mut writer = site.spawn(|site, parent| {
            let peer = site.peer();
            let wide = site.start_put(&peer, "wide", 0, 2 * UNIT, &patient());
            assert_running(&wide);
            parent.say("waiting");
            parent.expect("finish");
        });
        writer.expect("waiting");
        writer.kill();
        site.put(&peer, "narrow", 0, UNIT);
        assert_keys(&peer, &["narrow", "old"]);
    });
}

/// A process that replaces `key` with round 1, and stops itself once the store has given it room.
fn freeze_writer(site: &Site, key: &str) -> Process {
    let writer = site.spawn_with(key.to_owned(), |site, _, key| {
        let peer = site.peer();
        let before = usage(&peer).store_used_bytes;
        let op = site.start_put(&peer, &key, 1, LONG_READ, &patient());
        eventually("it has room", || usage(&peer).store_used_bytes > before);
        kill_process(getpid(), Signal::STOP).unwrap();
        ended(&op).unwrap();
    });
    writer.wait_until_stopped();
    writer
}

#[test]
fn a_writer_killed_in_the_middle_of_a_replacement_leaves_the_old_value_and_no_slot() {
    near_and_far(|site| {
        let peer = site.peer();
        until_caught(|key| {
            site.put(&peer, key, 0, UNIT);
            assert_usage(&peer, 1, UNIT);
            freeze_writer(site, key).kill();
            eventually("one value is left", || usage(&peer).store_used_bytes <= LONG_READ as u64);
            let value = peer.get([key], &not_waiting()).unwrap().remove(0);
            let caught = value.len_bytes() == UNIT as u64;
            let (round, len_bytes) = if caught { (0, UNIT) } else { (1, LONG_READ) };
            assert_tensor_holds(&value, key, round, len_bytes);
            peer.delete([key], None).unwrap();
            assert_usage(&peer, 0, 0);
            caught
        });
    });
}

#[test]
fn a_writer_stopped_in_the_middle_of_a_put_delays_nobody_and_finishes_later() {
    near_and_far(|site| {
        let peer = site.peer();
        until_caught(|key| {
            let writer = freeze_writer(site, key);
            site.put(&peer, "other", 0, LARGE);
            let caught = !exists(&peer, key);
            writer.resume();
            writer.join();
            site.assert_stored(&peer, key, 1, LONG_READ);
            site.assert_stored(&peer, "other", 0, LARGE);
            peer.delete([key, "other"], None).unwrap();
            assert_usage(&peer, 0, 0);
            caught
        });
    });
}

#[test]
fn a_reader_in_flight_finishes_on_the_old_value_and_a_killed_one_gives_it_back() {
    on_paths_or_rdma(&[Path::Mapped, Path::Tcp], |site| {
        let peer = site.peer();
        until_caught(|key| {
            site.put(&peer, key, 0, LONG_READ);
            let (stopped, killed) = (FrozenRead::start(site, key), FrozenRead::start(site, key));
            site.put(&peer, key, 1, UNIT);
            site.put(&peer, "filler", 0, 4 * MIB);
            site.assert_stored(&peer, key, 1, UNIT);
            let caught = usage(&peer).store_used_bytes > LONG_READ as u64;
            assert_eq!(stopped.resume().unwrap(), 0);
            killed.kill();
            peer.delete([key, "filler"], None).unwrap();
            assert_usage(&peer, 0, 0);
            caught
        });
    });
}

#[test]
fn the_death_of_a_node_fails_waiting_puts_and_spares_slots_and_pins() {
    near_and_far(|site| {
        let (mut node, site) = site.spawn_store(&private_address(), 2 * UNIT, 0);
        let peer = site.impatient_peer();
        site.put(&peer, "pinned", 0, UNIT);
        let (pinned, slot) = (pin(&peer, "pinned"), create(&peer, "slot", 0, UNIT));
        let waiting = site.start_put(&peer, "wide", 0, 2 * UNIT, &patient());
        assert_running(&waiting);
        node.kill();
        assert_fails(ended(&waiting), ErrorKind::Unavailable, &[]);
        let commit = peer.commit_async([("slot", slot.view())], &patient()).unwrap();
        assert_fails(site.try_put(&peer, "late", 0, SMALL, &patient()), ErrorKind::Unavailable, &[]);
        assert_fails(ended(&commit), ErrorKind::Unavailable, &[]);
        assert_tensor_holds(&pinned, "pinned", 0, UNIT);
        assert_tensor_holds(&slot, "slot", 0, UNIT);
    });
}

#[test]
fn a_frozen_node_fails_puts_after_the_stall_timeout_and_keeps_its_values() {
    near_and_far(|site| {
        let (node, site) = site.spawn_store("127.0.0.1:0", 8 * UNIT, 0);
        let peer = site.impatient_peer();
        site.put(&peer, "before", 0, UNIT);
        let pinned = pin(&peer, "before");
        node.stop();
        let ops = UNITS.map(|size| site.start_put(&peer, &size.to_string(), 0, size, &patient()));
        ops.iter().for_each(|op| assert_fails(ended(op), ErrorKind::Unavailable, &[]));
        node.resume();
        eventually("puts work again", || site.try_put(&peer, "after", 0, UNIT, &patient()).is_ok());
        site.assert_stored(&peer, "before", 0, UNIT);
        (1..4).for_each(|round| site.put(&peer, "before", round, UNIT));
        assert_tensor_holds(&pinned, "before", 0, UNIT);
        drop(pinned);
        peer.delete(["before", "after", &UNITS[0].to_string(), &UNITS[1].to_string()], None).unwrap();
        assert_usage(&peer, 0, 0);
        node.finish();
    });
}

#[test]
fn a_restarted_node_is_empty_and_takes_the_puts_and_old_slots_of_the_same_peers() {
    near_and_far(|site| {
        let (mut node, site) = site.spawn_store(&private_address(), 4 * UNIT, 0);
        let [writer, reader] = site.peers();
        site.put_each(&writer, &["lost", "rewritten"], UNIT, &patient());
        site.assert_stored(&reader, "rewritten", 0, UNIT);
        let (pinned, slot) = (pin(&reader, "lost"), create(&writer, "slot", 0, UNIT));
        node.kill();
        let (node, site) = site.spawn_store(&site.address, 4 * UNIT, 0);
        eventually("both are back", || writer.nodes().is_ok() && reader.nodes().is_ok());

        site.put(&writer, "rewritten", 1, UNIT);
        writer.commit([("slot", slot.view())], &patient()).unwrap();
        site.assert_missing(&reader, "lost", UNIT);
        site.assert_stored(&reader, "rewritten", 1, UNIT);
        assert_tensor_holds(&pin(&reader, "slot"), "slot", 0, UNIT);
        assert_tensor_holds(&pinned, "lost", 0, UNIT);
        drop((pinned, slot));
        assert_usage(&writer, 2, 2 * UNIT);
        node.finish();
    });
}

#[test]
fn twenty_starts_and_kills_leave_no_file_mapping_or_descriptor() {
    scenario(|site| {
        let mut listen = private_address();
        let mut baseline = None;
        for life in 0..20 {
            let (mut node, site) = site.spawn_store(&listen, 2 * UNIT, 2 * UNIT);
            let peer = site.peer();
            assert_keys(&peer, &[]);
            ["a", "b", "c"].iter().for_each(|key| site.put(&peer, key, life, UNIT));
            assert_tensor_holds(&pin(&peer, "a"), "a", life, UNIT);
            assert_eq!(procfs::named_files(node.id()), [""; 0]);
            node.kill();
            drop((node, peer));
            listen = site.address;
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let held = (procfs::descriptors().len(), maps.matches("memfd:").count());
            assert_eq!(held, *baseline.get_or_insert(held));
        }
    });
}

#[test]
fn an_arena_takes_memory_only_as_it_fills() {
    scenario(|site| {
        let (node, site) = site.spawn_store("127.0.0.1:0", 16 << 30, 0);
        let peer = site.peer();
        site.put(&peer, "key", 0, LARGE);
        site.assert_stored(&peer, "key", 0, LARGE);
        let files = std::fs::read_dir(format!("/proc/{}/fd", node.id())).unwrap().flatten();
        let blocks = files.filter_map(|link| std::fs::metadata(link.path()).ok());
        let taken: u64 = blocks.map(|file| 512 * std::os::unix::fs::MetadataExt::blocks(&file)).sum();
        assert!((LARGE..64 * MIB).contains(&(taken as usize)), "the node's files take {taken} bytes");
        node.finish();
    });
}
