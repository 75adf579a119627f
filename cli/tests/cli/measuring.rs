//! `doctor` and `bench`.

use std::collections::BTreeSet;

use crate::processes::{Cluster, Running, run};

#[test]
fn doctor_tests_each_transport_and_the_node() {
    let cluster = Cluster::start();
    let report = cluster.run("doctor --json").json();
    assert_eq!(report["node"]["usable"], true, "{report}");
    let transports = report["transports"].as_array().unwrap();
    let find = |name| transports.iter().find(|finding| finding["name"] == name).unwrap();
    for name in ["shm", "tcp"] {
        assert_eq!(find(name)["usable"], true, "{report}");
        assert!(find(name)["detail"].as_str().unwrap().contains("two processes"), "{report}");
    }
    assert_eq!(find("hccl")["usable"], false);
    assert_ne!(find("hccl")["detail"], "");
}

#[test]
fn doctor_fails_for_a_named_transport_that_is_unusable_or_a_wrong_token() {
    let cluster = Cluster::start();
    let report = cluster.run("doctor --transports hccl").fails(1, "hccl").stdout;
    assert!(report.contains("FAILED") && report.contains("accepts the token"), "{report}");
    run(cluster.command("doctor --transports tcp").env("TENSORWIRE_TOKEN", "wrong")).fails(4, "node");
}

#[test]
fn bench_measures_every_combination() {
    let cluster = Cluster::start();
    let results = cluster.run("bench --transports shm,tcp --size 2MiB --repeats 1 --json").json();
    let mut combinations = BTreeSet::new();
    for result in results.as_array().unwrap() {
        let [transport, memory, workload, path] =
            ["transport", "memory", "workload", "path"].map(|name| result[name].as_str().unwrap());
        assert!(result["value"].as_f64().unwrap() > 0.0);
        assert_eq!(result["bytes"], if workload == "small" { 4096 } else { 2 << 20 });
        if workload != "small" {
            assert_eq!(path == "mapping", (transport, memory) == ("shm", "mapped"), "{result}");
        }
        combinations.insert((transport, memory, workload));
    }
    assert_eq!(combinations.len(), 16);
}

#[test]
fn bench_reads_from_another_bench_that_listens() {
    let cluster = Cluster::start();
    let mut serve = cluster.command("bench --listen 127.0.0.1:0 --size 8MiB --memory mapped");
    let (server, address) = Running::until_ready(&mut serve, "listening on ");
    let read = |memory| {
        cluster.run(&format!(
            "bench --connect {address} --transports tcp --memory {memory} --workloads kv32 --json"
        ))
    };
    let results = read("mapped").json();
    assert_eq!((&results[0]["bytes"], &results[0]["path"]), (&(8 << 20).into(), &"sockets".into()));
    read("ordinary").fails(1, "nobody offers ordinary/bulk");
    server.stop();
}

#[test]
fn bench_shows_the_ring_where_readv_is_turned_off() {
    let cluster = Cluster::start();
    let mut bench = cluster.command("bench --transports shm --memory ordinary --workloads bulk --size 2MiB");
    let table = run(bench.env("TENSORWIRE_SHM_READV", "0")).succeeds().stdout;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!([&row[..4], &row[5..]].concat(), ["shm", "ordinary", "bulk", "ring", "GB/s"]);
}
