//! Which values a full store drops.

use super::fixture::*;

#[test]
fn the_least_recently_used_evictable_value_goes_first_and_a_lookup_is_no_use() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(4 * unit);
            let peer = site.peer();
            site.put(&peer, "lasting", 0, unit);
            site.put_each(&peer, &["a", "b", "c"], unit, &evictable());
            site.assert_stored(&peer, "a", 0, unit);
            assert!(exists(&peer, "b") && stat(&peer, "b").stored);
            for (key, left) in [("d", ["a", "c", "d"]), ("e", ["a", "d", "e"]), ("f", ["d", "e", "f"])] {
                site.put_each(&peer, &[key], unit, &evictable());
                assert_keys(&peer, &[&left[..], &["lasting"]].concat());
            }
            site.assert_missing(&peer, "a", unit);
            ["d", "e", "f", "lasting"].iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
        }
    });
}

#[test]
fn three_times_the_capacity_passes_through_a_store_whose_keys_were_all_looked_up() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(9 * unit);
            let (peer, old, new) = (site.peer(), names("old/", 8), names("new/", 27));
            site.put(&peer, "lasting", 0, unit);
            site.put_each(&peer, &old, unit, &evictable());
            assert_eq!(peer.exists(&old, None, Duration::ZERO).unwrap(), [true; 8]);
            peer.put(new.iter().map(|key| (key, site.source(key, 0, unit).view())), &evictable()).unwrap();
            assert_usage(&peer, 9, 9 * unit);
            eventually("the evicted keys go", || peer.list("").unwrap().len() == 9);
            assert!(exists(&peer, "lasting") && peer.list("old/").unwrap().is_empty());
            peer.list("").unwrap().iter().for_each(|stat| site.assert_stored(&peer, &stat.key, 0, unit));
        }
    });
}

#[test]
fn nothing_is_evicted_for_a_value_that_would_not_fit_even_then() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(3 * unit);
            let peer = site.peer();
            site.put(&peer, "lasting", 0, 2 * unit);
            site.put_each(&peer, &["cached"], unit, &evictable());
            assert_fails(site.try_put(&peer, "wide", 0, 2 * unit, &at_once()), ErrorKind::OutOfMemory, &[]);
            site.assert_stored(&peer, "cached", 0, unit);
            site.assert_stored(&peer, "lasting", 0, 2 * unit);
        }
    });
}

#[test]
fn a_held_value_is_passed_over_but_can_be_deleted() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(2 * unit);
            let [writer, holder] = site.peers();
            site.put_each(&writer, &["held", "other"], unit, &evictable());
            assert_eq!(holder.exists(["held", "absent"], None, FOREVER).unwrap(), [true, false]);
            assert_eq!(holder.exists(["held"], None, Duration::from_nanos(1)).unwrap(), [true]);
            site.put_each(&writer, &["a", "b", "c"], unit, &evictable());
            assert_keys(&writer, &["c", "held"]);
            site.assert_stored(&holder, "held", 0, unit);
            writer.delete(["held"], None).unwrap();
            assert_usage(&writer, 1, unit);
        }
    });
}

#[test]
fn a_put_waits_for_a_hold_to_run_out() {
    const HOLD: Duration = Duration::from_millis(200);
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(unit);
            let peer = site.peer();
            site.put_each(&peer, &["held"], unit, &evictable());
            let start = Instant::now();
            assert_eq!(peer.exists(["held"], None, HOLD).unwrap(), [true]);
            site.put(&peer, "next", 0, unit);
            assert!(start.elapsed() >= HOLD, "it was evicted after {:?}", start.elapsed());
            assert_keys(&peer, &["next"]);
        }
    });
}

#[test]
fn a_value_that_exists_with_a_hold_can_be_read_while_a_writer_floods_the_store() {
    const UNIT: usize = UNITS[0];
    near_and_far(|site| {
        let (_node, site) = site.store(2 * UNIT);
        let writer = site.spawn(|site, _| {
            site.put_each(&site.peer(), &names("", 300), UNIT, &evictable());
        });
        let (reader, keys) = (site.peer(), names("", 300));
        let mut done = false;
        while !done {
            let found = reader.exists(&keys, None, PATIENCE).unwrap();
            done = found[299];
            for (key, _) in keys.iter().zip(found).filter(|(_, found)| *found) {
                site.assert_stored(&reader, key, 0, UNIT);
                reader.delete([key], None).unwrap();
            }
        }
        writer.join();
    });
}
