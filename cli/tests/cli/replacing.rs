//! A second `put` of a checkpoint: the old one is whole until the new one is.

use std::{fs::File, net::TcpListener, thread};

use rustix::process::Signal;
use safetensors::Dtype;
use tensorwire::FetchOptions;

use crate::{
    files::{self, blocks},
    processes::{Cluster, Running, run, wait_until},
};

/// Both for the command and for a program that reads keys and names no version.
#[track_caller]
fn assert_holds(cluster: &Cluster, original: &str) {
    cluster.run("fetch m/ -o out --wait 0").succeeds();
    cluster.assert_same(original, "out");
    let (peer, expected) = (cluster.peer(), files::tensors(&cluster.read(original)));
    let keys: Vec<_> = peer.list("m/").unwrap().into_iter().map(|stat| stat.key).collect();
    assert!(keys.iter().map(|key| &key[2..]).eq(expected.keys()), "{keys:?}");
    let tensors = peer.get(&keys, &FetchOptions::default()).unwrap();
    assert!(tensors.iter().map(|tensor| tensor.view().to_vec()).eq(expected.into_values().map(|t| t.2)));
}

fn await_values(cluster: &Cluster, count: u64) {
    let peer = cluster.peer();
    wait_until("the stores hold no other values", || {
        peer.nodes().unwrap().iter().map(|node| node.values).sum::<u64>() == count
    });
}

/// A store that holds `old`, and has room for only two of the three tensors of `new`.
fn crowded() -> Cluster {
    let cluster = Cluster::serving("--store 2MiB");
    for (name, contents) in
        [("filler", blocks(1, "xy")), ("old", blocks(2, "abz")), ("new", blocks(3, "abc"))]
    {
        cluster.write(name, contents);
    }
    cluster.run("put filler --prefix f/").succeeds();
    cluster.run("put old --prefix m/").succeeds();
    cluster
}

fn stalled_put(cluster: &Cluster, options: &str) -> Running {
    let put = cluster.spawn(&format!("put new --prefix m/ --wait forever {options}"));
    cluster.await_pending(2);
    put
}

#[test]
fn a_put_that_ends_early_leaves_the_old_checkpoint_whole_and_nothing_of_its_own() {
    let cluster = crowded();
    for options in ["--transports shm", "--transports tcp", "--version 1"] {
        for signal in [Signal::INT, Signal::KILL] {
            let put = stalled_put(&cluster, options);
            assert_holds(&cluster, "old");
            assert_eq!(put.end(signal).code, 128 + signal.as_raw());
            cluster.await_pending(0);
            await_values(&cluster, 7);
            assert_holds(&cluster, "old");
        }
    }
    let put = stalled_put(&cluster, "--version 0");
    File::options().write(true).open(cluster.path("new")).unwrap();
    put.wait().fails(7, "opened for writing");
    cluster.run("put new --prefix m/ --wait 0.1").fails(1, "delete the old one first");
    await_values(&cluster, 7);
    assert_holds(&cluster, "old");
}

#[test]
fn a_put_that_ends_replaces_the_old_checkpoint_with_the_tensors_that_only_that_had() {
    let cluster = crowded();
    let put = stalled_put(&cluster, "--version 0");
    cluster.run("rm --prefix f/").succeeds();
    put.wait().succeeds();
    await_values(&cluster, 4);
    assert_holds(&cluster, "new");
}

#[test]
fn a_put_that_has_lost_a_pending_value_changes_nothing() {
    let cluster = crowded();
    let put = stalled_put(&cluster, "--version 0");
    let peer = cluster.peer();
    put.freeze();
    cluster.run("rm --prefix f/").succeeds();
    let pending = peer.list(".tensorwire/pending/").unwrap().remove(0);
    peer.delete([pending.key], None).unwrap();
    put.signal(Signal::CONT);
    put.wait().fails(1, "3 of 4 keys are left");
    assert_holds(&cluster, "old");
}

#[test]
fn a_checkpoint_that_cannot_fit_beside_the_old_one_is_refused_unless_that_may_be_evicted() {
    let cluster = Cluster::serving("--store 1MiB");
    cluster.write("old", blocks(1, "abc"));
    cluster.write("new", blocks(2, "abc"));
    cluster.run("put old --prefix m/ --evictable").succeeds();
    cluster.run("put new --prefix m/").succeeds();
    cluster.run("put old --prefix m/ --wait forever").fails(1, "delete the old one first");
    assert_holds(&cluster, "new");
}

#[test]
fn puts_that_race_leave_one_checkpoint_whole() {
    let cluster = Cluster::start();
    let inputs = ["abcd", "bcde", "defg"];
    inputs.iter().zip(1..).for_each(|(names, seed)| cluster.write(names, blocks(seed, names)));
    for (rule, winners) in [("error", 1), ("keep", 1), ("replace", 3), ("replace", 3)] {
        let puts = inputs.map(|input| cluster.spawn(&format!("put {input} --prefix m/ --if-exists {rule}")));
        let ended = puts.map(Running::wait);
        assert!(ended.iter().all(|put| put.code == 0 || (rule == "error" && put.code == 1)), "{ended:?}");
        assert_eq!(ended.iter().filter(|put| put.stdout.starts_with("stored")).count(), winners, "{ended:?}");
        let names: String = cluster.peer().list("m/").unwrap().iter().map(|stat| &stat.key[2..]).collect();
        assert!(inputs.contains(&&*names), "{names}");
        assert_holds(&cluster, &names);
        await_values(&cluster, 5);
        cluster.run("rm --prefix m/").succeeds();
    }
}

#[test]
fn a_fetch_gets_one_whole_checkpoint_or_fails_while_it_is_put_again_and_again() {
    let cluster = Cluster::start();
    let inputs =
        [1, 2].map(|seed| files::checkpoint(seed, &[("a", Dtype::U8, &[17 << 20]), ("b", Dtype::U8, &[9])]));
    inputs.iter().enumerate().for_each(|(name, contents)| cluster.write(&name.to_string(), contents));
    cluster.run("put 0 --prefix m/").succeeds();
    let mut puts = [1, 0, 1, 0, 1, 0].map(|name| cluster.command(&format!("put {name} --prefix m/")));
    thread::scope(|scope| {
        let writer = scope.spawn(|| puts.iter_mut().for_each(|put| drop(run(put).succeeds())));
        while !writer.is_finished() {
            match cluster.run("fetch m/ -o out") {
                fetch if fetch.code == 0 => assert!(inputs.contains(&cluster.read("out"))),
                fetch => drop(fetch.fails(7, "keep changing")),
            }
        }
    });
    assert_holds(&cluster, "0");
}

#[test]
fn a_replacement_in_two_copies_outlives_its_leader() {
    let mut cluster = Cluster::start();
    // No other test listens on this address, so the port stays free.
    cluster.address = TcpListener::bind("127.74.70.2:0").unwrap().local_addr().unwrap().to_string();
    let serve = |options: String| Running::until_ready(&mut cluster.command(&options), "listening").0;
    let lead = || serve(format!("serve --store 0 --listen {}", cluster.address));
    let leader = lead();
    let stores = [(); 2].map(|()| serve(format!("serve --listen 127.0.0.1:0 --join {}", cluster.address)));
    for (name, contents) in [("old", blocks(1, "ab")), ("new", blocks(2, "bc"))] {
        cluster.write(name, contents);
        cluster.run(&format!("put {name} --prefix m/ --copies 2")).succeeds();
    }
    assert_eq!(leader.end(Signal::KILL).code, 137);
    let leader = lead();
    let peer = cluster.peer();
    wait_until("both stores are back", || {
        peer.list("m/").unwrap().iter().map(|stat| stat.sources).eq([2; 2])
    });
    assert_holds(&cluster, "new");
    for node in stores.into_iter().chain([leader]) {
        node.stop();
    }
}
