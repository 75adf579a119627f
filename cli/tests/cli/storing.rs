//! `put`, and the store options of `serve`.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::json;
use tensorwire::{DType, PutOptions, View};

use crate::{
    files::{self, blocks},
    processes::{Cluster, Running, wait_until},
};

#[track_caller]
fn assert_fetches(cluster: &Cluster, prefix: &str, original: &str) {
    cluster.run(&format!("fetch {prefix} -o out --wait 0")).succeeds();
    cluster.assert_same(original, "out");
}

#[track_caller]
fn assert_not_whole(cluster: &Cluster, reason: &str) {
    for prefix in ["m/", "m"] {
        cluster.run(&format!("fetch {prefix} -o part --wait 0")).fails(5, reason);
    }
    assert!(!cluster.path("part").exists());
}

/// A put of `in` that has stored two of its three tensors, and waits for room for the last.
fn stalled_put() -> (Cluster, Running) {
    let cluster = Cluster::serving("--store 1MiB");
    cluster.write("filler", blocks(1, "x"));
    cluster.run("put filler --prefix f/").succeeds();
    cluster.write("in", blocks(2, "abc"));
    let put = cluster.spawn("put in --prefix m/ --wait forever");
    cluster.await_pending(2);
    (cluster, put)
}

const FILLER: [&str; 2] = [".tensorwire/manifest/f/", "f/x"];

#[test]
fn a_checkpoint_outlives_its_put_and_its_file_and_is_listed_and_removed() {
    let cluster = Cluster::serving("--store 4MiB");
    cluster.write("original", files::small(1));
    for (writer, reader) in [("shm", "tcp"), ("tcp", "shm")] {
        cluster.write("in", files::small(1));
        let put = cluster.run(&format!("put in --prefix m/ --version 7 --transports {writer}")).succeeds();
        assert_eq!(put.stdout, "stored 3 tensors (301.72 KiB) under \"m/\", version 7\n");
        fs::remove_file(cluster.path("in")).unwrap();
        assert_fetches(&cluster, &format!("m/ --transports {reader}"), "original");

        assert_eq!(cluster.run("ls m/head --json").json()[0]["stored"], true);
        let listing = cluster.run("ls").succeeds();
        assert!(listing.stdout.ends_with("stored\n") && listing.stderr == "stored: 3 keys, 301.72 KiB\n");
        let node = &cluster.run("nodes --json").json()[0];
        assert_eq!(json!([node["values"], node["store_bytes"], node["spill_bytes"]]), json!([4, 4 << 20, 0]));
        assert!((308_962..320_000).contains(&node["store_used_bytes"].as_u64().unwrap()), "{node}");

        assert_eq!(cluster.run("rm --prefix m/").succeeds().stdout, "deleted 3 keys\n");
        wait_until("the store is empty", || {
            cluster.run("nodes").succeeds().stdout.contains(" 0 B of 4.00 MiB")
        });
    }
}

#[test]
fn a_folder_larger_than_memory_spills_and_comes_back_whole() {
    let cluster = Cluster::serving("--store 1MiB --spill disk --spill-size 4MiB");
    let contents = [
        ("1.safetensors", blocks(1, "abcde")),
        ("2.safetensors", blocks(2, "fghi")),
        ("config.json", b"{}".into()),
    ];
    contents.iter().for_each(|(name, bytes)| cluster.write(&format!("in/{name}"), bytes));
    cluster.run("put in --prefix m/").succeeds();
    assert!(cluster.run("nodes --json").json()[0]["spill_used_bytes"].as_u64().unwrap() > 1 << 20);
    cluster.run("fetch m/ -o out").succeeds();
    assert!(contents.iter().all(|(name, bytes)| cluster.read(&format!("out/{name}")) == *bytes));
    assert_eq!(cluster.names("disk"), [""; 0]);
}

#[test]
fn if_exists_applies_to_the_checkpoint_as_a_whole() {
    let cluster = Cluster::start();
    cluster.write("old", blocks(1, "ab"));
    cluster.write("new", blocks(2, "bc"));
    cluster.run("put old --prefix m/nested/ --if-exists error").succeeds();
    cluster.run("put old --prefix m/ --if-exists keep").succeeds();
    cluster.run("put new --prefix m/ --if-exists error").fails(1, "already in use");
    assert!(cluster.run("put new --prefix m/ --if-exists keep").succeeds().stdout.starts_with("kept "));
    assert_fetches(&cluster, "m/", "old");

    cluster.run("put new --prefix m/").succeeds();
    assert_fetches(&cluster, "m/", "new");
    assert_eq!(cluster.keys()[2..], ["m/b", "m/c", "m/nested/a", "m/nested/b"]);

    cluster.run("rm m/c").succeeds();
    assert!(cluster.run("put old --prefix m/ --if-exists keep").succeeds().stdout.starts_with("stored "));
    assert_fetches(&cluster, "m/", "old");

    let view = View::from_bytes([1], DType::U8, &[1]).unwrap();
    cluster.peer().put([("program/b", view)], &PutOptions::default()).unwrap();
    cluster.run("put old --prefix program/ --if-exists keep").fails(1, "\"program/b\" exists");
}

#[test]
fn a_checkpoint_that_can_never_fit_is_refused_and_spares_the_old_one() {
    let cluster = Cluster::serving("--store 1MiB");
    cluster.write("old", blocks(1, "a"));
    cluster.write("new", blocks(2, "abcde"));
    cluster.run("put old --prefix m/").succeeds();
    cluster.run("put new --prefix m/ --wait forever").fails(1, "larger --store");
    assert_fetches(&cluster, "m/", "old");
}

#[test]
fn a_put_goes_on_when_room_comes_free() {
    let (cluster, put) = stalled_put();
    assert_not_whole(&cluster, "nothing is published");
    cluster.run("rm --prefix f/").succeeds();
    put.wait().succeeds();
    assert_fetches(&cluster, "m/", "in");
}

#[test]
fn a_put_that_is_interrupted_or_finds_no_room_takes_its_keys_back() {
    let (cluster, put) = stalled_put();
    assert_eq!(put.end(Signal::INT).code, 130);
    assert_eq!(cluster.keys(), FILLER);
    cluster.run("put in --prefix m/ --wait 0.1").fails(1, "largest hole");
    assert_eq!(cluster.keys(), FILLER);
}

#[test]
fn a_put_whose_file_is_opened_for_writing_takes_its_keys_back() {
    let (cluster, put) = stalled_put();
    File::options().write(true).open(cluster.path("in")).unwrap();
    put.wait().fails(7, "opened for writing");
    assert_eq!(cluster.keys(), FILLER);
}

#[test]
fn a_killed_put_leaves_nothing() {
    let (cluster, put) = stalled_put();
    assert_eq!(put.end(Signal::KILL).code, 137);
    cluster.await_pending(0);
    assert_eq!(cluster.keys(), FILLER);
    cluster.run("rm --prefix f/").succeeds();
    cluster.run("put in --prefix m/").succeeds();
    assert_fetches(&cluster, "m/", "in");
}

#[test]
fn a_checkpoint_that_has_lost_a_tensor_to_eviction_is_never_fetched() {
    let cluster = Cluster::serving("--store 1MiB");
    cluster.write("cached", blocks(1, "abc"));
    cluster.write("lasting", blocks(2, "x"));
    cluster.run("put cached --prefix m/ --evictable").succeeds();
    cluster.run("put lasting --prefix f/").succeeds();
    assert_not_whole(&cluster, "evicted");
    assert_fetches(&cluster, "f/", "lasting");
}

#[test]
fn a_checkpoint_expires_and_one_that_expires_during_its_put_is_a_failure() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    cluster.run("put in --prefix m/ --ttl 3").succeeds();
    cluster.await_no_keys();
    cluster.run("put in --prefix m/ --ttl 0.000001").fails(1, "expiry");
}

#[test]
fn wrong_store_options_and_inputs_are_refused() {
    let cluster = Cluster::serving("--store 0");
    cluster.write("in", files::small(1));
    cluster.write("file", "not a checkpoint");
    let serve = |options| cluster.run(&format!("serve --listen 127.0.0.1:0 {options}"));
    serve("--store lots").fails(2, "512MiB");
    serve("--spill disk").fails(2, "--spill-size");
    serve("--spill-size 1GiB").fails(2, "--spill");
    serve("--spill file --spill-size 1GiB").fails(1, "spill file");
    cluster.run("put in --if-exists maybe").fails(2, "keep");
    cluster.run("put file").fails(6, "file");
    cluster.run("put in").fails(1, "--store");
    assert!(cluster.run("nodes").succeeds().stdout.contains("  none   none  "));
}
