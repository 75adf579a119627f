//! What is left when a fetch, its publisher, its disk or the published file fails in mid-transfer.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use rustix::process::Signal;
use safetensors::Dtype;

use crate::{
    files,
    processes::{BINARY, Cluster, Running, run, wait_until},
};

/// Returns a frozen publisher, and a fetch that has begun its output and waits for that publisher.
fn stalled_fetch(cluster: &Cluster, stall_seconds: u32) -> (Running, Running) {
    cluster.write("in", files::small(1));
    cluster.write("folder/out", "old");
    let publisher = cluster.publish("in --prefix m/");
    publisher.freeze();
    // A narrower prefix needs nothing from the publisher before the tensors themselves.
    let fetch = cluster.spawn(&format!("fetch m/h. -o folder/out --stall-timeout {stall_seconds}"));
    let folder = fs::canonicalize(cluster.path("folder")).unwrap();
    wait_until("the output is open", || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", fetch.id())).unwrap().flatten();
        descriptors.flat_map(|fd| fs::read_link(fd.path())).any(|file| file.starts_with(&folder))
    });
    (publisher, fetch)
}

#[track_caller]
fn assert_untouched(cluster: &Cluster) {
    assert_eq!(cluster.names("folder"), ["out"]);
    assert_eq!(cluster.read("folder/out"), b"old");
}

#[test]
fn an_interrupted_or_killed_fetch_leaves_the_old_output_and_nothing_else() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let cluster = Cluster::start();
        let (publisher, fetch) = stalled_fetch(&cluster, 100);
        assert_eq!(fetch.end(signal).code, 128 + signal.as_raw());
        assert_untouched(&cluster);
        publisher.signal(Signal::CONT);
        publisher.stop();
    }
}

#[test]
fn a_killed_publisher_fails_the_fetch_and_leaves_the_old_output() {
    let cluster = Cluster::start();
    let (publisher, fetch) = stalled_fetch(&cluster, 1000);
    assert_eq!(publisher.end(Signal::KILL).code, 137);
    fetch.wait().fails(7, "m/h");
    assert_untouched(&cluster);
}

#[test]
fn a_frozen_publisher_fails_the_fetch_after_the_stall_timeout() {
    let cluster = Cluster::start();
    let (publisher, fetch) = stalled_fetch(&cluster, 2);
    fetch.wait().fails(7, "m/h");
    assert_untouched(&cluster);
    publisher.signal(Signal::CONT);
    publisher.stop();
}

#[test]
fn keys_that_appear_during_the_transfer_make_it_start_afresh() {
    let cluster = Cluster::start();
    let (publisher, fetch) = stalled_fetch(&cluster, 100);
    cluster.write("more", files::checkpoint(2, &[("x", Dtype::U8, &[1])]));
    let latecomer = cluster.publish("more --prefix m/h.1.");
    publisher.signal(Signal::CONT);
    assert!(fetch.wait().succeeds().stderr.contains("changed during the transfer"));
    let (original, fetched) = (files::tensors(&files::small(1)), files::tensors(&cluster.read("folder/out")));
    assert!(fetched.keys().eq(["0.bias", "0.weight", "1.x"]));
    assert!(fetched["0.weight"] == original["h.0.weight"]);
    publisher.stop();
    latecomer.stop();
}

#[test]
fn a_checkpoint_that_is_put_over_during_the_transfer_is_fetched_afresh() {
    let cluster = Cluster::start();
    let (publisher, fetch) = stalled_fetch(&cluster, 100);
    let new = files::checkpoint(2, &[("h.0.bias", Dtype::U8, &[7])]);
    cluster.write("new", &new);
    cluster.run("put new --prefix m/").succeeds();
    publisher.signal(Signal::CONT);
    assert!(fetch.wait().succeeds().stderr.contains("changed during the transfer"));
    assert!(files::tensors(&cluster.read("folder/out")).into_values().eq(files::tensors(&new).into_values()));
    publisher.stop();
}

#[test]
fn an_output_that_does_not_fit_leaves_the_old_one() {
    let cluster = Cluster::start();
    cluster.write("in", files::checkpoint(1, &[("w", Dtype::U8, &[40 << 20])]));
    cluster.write("folder/out", "old");
    let publisher = cluster.publish("in --prefix m/");
    let script = r#"ulimit -f 32768 && exec "$0" fetch m/ -o folder/out"#;
    run(cluster.program("sh").args(["-c", script, BINARY])).fails(1, "cannot write folder/out");
    assert_untouched(&cluster);
    publisher.stop();
}

#[test]
fn a_writer_of_the_published_file_is_held_back_until_the_keys_are_withdrawn() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/");
    cluster.write("in", "truncated and rewritten");
    cluster.run("fetch m/ -o out --wait 0").fails_with_any(&[5, 7]);
    publisher.wait().fails(7, "in was opened for writing");
    assert_eq!(cluster.names("."), ["in"]);
}

#[test]
fn a_file_that_is_open_for_writing_is_served_from_a_private_copy() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let writer = File::options().write(true).open(cluster.path("in")).unwrap();
    let publisher = cluster.publish("in --prefix m/");
    writer.write_all_at(b"changed", 1000).unwrap();
    writer.set_len(2000).unwrap();
    cluster.run("fetch m/ -o out").succeeds();
    assert!(cluster.read("out") == files::small(1));
    assert_eq!(cluster.names("."), ["in", "out"]);
    assert!(publisher.stop().stderr.contains("private copy"));
}

#[test]
fn a_broken_promise_of_no_change_ends_the_publisher_with_an_explanation() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let writer = File::options().write(true).open(cluster.path("in")).unwrap();
    let publisher = cluster.publish("in --prefix m/ --assume-unchanged");
    writer.set_len(0).unwrap();
    cluster.run("fetch m/ -o out --wait 0").fails_with_any(&[1, 5, 7]);
    publisher.wait().fails(7, "its tensors are withdrawn");
    assert_eq!(cluster.names("."), ["in"]);
}

#[test]
fn a_file_that_is_renamed_over_is_still_served_as_published() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/");
    cluster.write("next", files::small(2));
    fs::rename(cluster.path("next"), cluster.path("in")).unwrap();
    cluster.run("fetch m/ -o out").succeeds();
    assert!(cluster.read("out") == files::small(1));
    publisher.end(Signal::TERM).succeeds();
    cluster.await_no_keys();
}
