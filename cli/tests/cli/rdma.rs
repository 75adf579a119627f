//! The command over `rdma`. These tests need the guest of `ci/rxe-vm`, and run one at a time.

use std::{env, fs};

use crate::{
    model,
    processes::{Cluster, Running, run},
};

fn packets(nic: &str, way: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{nic}/ports/1/hw_counters/{way}_pkts");
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

fn shell(cluster: &Cluster, script: &str) {
    run(cluster.program("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin; {script}")])).succeeds();
}

#[test]
#[ignore = "needs Soft-RoCE and a download: run `make test-rdma`"]
fn a_real_model_is_identical_and_crosses_both_rails() {
    let (cluster, path) = (Cluster::start(), env::var("TEST_MODEL").unwrap());
    std::os::unix::fs::symlink(&path, cluster.path("model.safetensors")).unwrap();
    let counts = || {
        [("rxe0", "sent"), ("rxe1", "sent"), ("rxe2", "rcvd"), ("rxe3", "rcvd")]
            .map(|(nic, way)| packets(nic, way))
    };
    let (before, options) = (counts(), "--transports rdma --stall-timeout 60 --nics");
    let publisher = cluster.publish(&format!("model.safetensors --prefix m/ {options} rxe0,rxe1"));
    let summary = cluster.run(&format!("fetch m/ -o copy.safetensors --json {options} rxe2,rxe3")).json();
    model::assert_identical(&cluster, &summary, "rdma");
    let share = fs::metadata(path).unwrap().len() / 4096 / 4;
    assert!(
        counts().iter().zip(before).all(|(now, before)| now - before > share),
        "{before:?} {:?}",
        counts()
    );
    publisher.stop();
}

#[test]
#[ignore = "needs Soft-RoCE: run `make test-rdma`"]
fn bench_between_two_machines_counts_requests_and_doorbells() {
    let cluster = Cluster::start();
    let mut serve =
        cluster.command("bench --listen 192.0.2.1:0 --size 4MiB --memory ordinary --nics rxe0,rxe1");
    let (server, address) = Running::until_ready(&mut serve, "listening on ");
    let options =
        "--transports rdma --nics rxe2,rxe3 --memory ordinary --workloads bulk,kv32,kv4 --repeats 1";
    let results = cluster.run(&format!("bench --connect {address} {options} --json")).json();
    let figures =
        |row: usize| ["bytes", "requests", "doorbells"].map(|name| results[row][name].as_u64().unwrap());
    assert_eq!(figures(0), [4 << 20, 4, 4]);
    // Two shuffles may leave a pair of neighbours together, which is then one run.
    for (row, blocks, doorbells) in [(1, 128, 4), (2, 1024, 16)] {
        let [_, requests, rung] = figures(row);
        assert!((blocks - 2..=blocks).contains(&requests) && rung == doorbells, "{results}");
        assert_eq!(results[row]["path"], "read");
    }
    server.stop();
}

#[test]
#[ignore = "needs Soft-RoCE: run `make test-rdma`"]
fn doctor_lists_each_nic_and_says_what_it_does_not_reach() {
    let cluster = Cluster::serving("--nics rxe1");
    shell(&cluster, "ip link set port3 down; tc qdisc add dev rail1 root netem loss 100%");
    let ended = cluster.run("doctor --transports rdma --nics rxe0,rxe2,rxe3 --stall-timeout 4 --json");
    // A transport that is absent spares it a second self-test.
    let cut = cluster.run("doctor --transports hccl --nics rxe0,rxe1");
    let refused = cluster.run("doctor --transports rdma --nics rxe3");
    shell(&cluster, "ip link set port3 up; tc qdisc del dev rail1 root");

    let report = ended.json();
    let text = |value: &serde_json::Value| value.as_str().unwrap_or_else(|| panic!("{report}")).to_owned();
    assert!(text(&report["transports"][0]["detail"]).contains("two processes exchanged"), "{report}");
    assert!(text(&report["nics"][0]["detail"]).contains("RoCE v2, 192.0.2.1"), "{report}");
    assert_eq!(report["nics"][1]["notes"], serde_json::json!([]), "{report}");
    assert!(text(&report["nics"][2]["detail"]).contains("port is down"), "{report}");
    assert!(text(&report["node"]["notes"][0]).contains("no rdma rail reaches it: rxe0 to rxe1"), "{report}");
    let listing = cut.fails(1, "hccl").stdout;
    assert!(listing.contains("it does not reach rxe1") && listing.contains("rxe0 to rxe1"), "{listing}");
    assert!(refused.fails(1, "rdma").stdout.contains("port is down"));
}
