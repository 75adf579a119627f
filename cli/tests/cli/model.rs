//! A real model, on one machine and between two network namespaces. `make test-model` downloads it
//! and runs these tests; it reports those under `namespaces` as skipped where none can be made.

use std::{env, fs};

use crate::{
    files,
    processes::{BINARY, Cluster, run},
};

fn model_path() -> String {
    env::var("TEST_MODEL").expect("TEST_MODEL names a safetensors file")
}

pub fn assert_identical(cluster: &Cluster, summary: &serde_json::Value, transport: &str) {
    let (original, copy) = (fs::read(model_path()).unwrap(), cluster.read("copy.safetensors"));
    assert!(original == copy, "the files differ");
    let tensors = files::tensors(&copy);
    assert!(!tensors.is_empty());
    assert_eq!(summary["tensors"], tensors.len());
    assert_eq!(summary["transports"], serde_json::json!([transport]));
}

#[test]
#[ignore = "needs a download: run `make test-model`"]
fn a_real_model_is_identical_over_shm() {
    let cluster = Cluster::start();
    std::os::unix::fs::symlink(model_path(), cluster.path("model.safetensors")).unwrap();
    let publisher = cluster.publish("model.safetensors --prefix m/");
    let summary = cluster.run("fetch m/ -o copy.safetensors --json").json();
    assert_identical(&cluster, &summary, "shm");
    publisher.stop();
}

mod namespaces {
    use std::process::Command;

    use super::*;
    use crate::processes::Running;

    /// A network namespace, which lasts as long as the process that holds it.
    struct Machine(Running);

    impl Machine {
        /// `unshare` is that program with all its arguments but the command.
        fn hold(unshare: &mut Command) -> Machine {
            Machine(Running::until_ready(unshare.args(["sh", "-c", "echo up; exec cat"]), "up").0)
        }

        fn command(&self, cluster: &Cluster, program: &str, arguments: &str) -> Command {
            let mut command = cluster.program("nsenter");
            command.args(["--user", "--net", "--preserve-credentials", "--target"]);
            command.args([&self.0.id().to_string(), program]).args(arguments.split(' '));
            command
        }

        fn ip(&self, cluster: &Cluster, arguments: &str) {
            run(&mut self.command(cluster, "ip", arguments)).succeeds();
        }
    }

    /// Two machines, at 192.0.2.1 and 192.0.2.2.
    fn wired_pair(cluster: &Cluster) -> (Machine, Machine) {
        let left = Machine::hold(cluster.program("unshare").args(["--map-root-user", "--net"]));
        let right = Machine::hold(&mut left.command(cluster, "unshare", "--net"));
        left.ip(cluster, &format!("link add wire type veth peer name wire netns {}", right.0.id()));
        for (machine, address) in [(&left, "192.0.2.1/24"), (&right, "192.0.2.2/24")] {
            machine.ip(cluster, &format!("address add {address} dev wire"));
            machine.ip(cluster, "link set wire up");
            machine.ip(cluster, "link set lo up");
        }
        (left, right)
    }

    #[test]
    #[ignore = "needs namespaces: run `make test-model`"]
    fn each_machine_stores_through_its_own_node_and_reads_from_the_others() {
        let cluster = Cluster::start();
        let (left, right) = wired_pair(&cluster);
        let serve = |machine: &Machine, options: &str| {
            let mut serve = machine.command(&cluster, BINARY, &format!("serve {options}"));
            let (node, address) = Running::until_ready(&mut serve, "listening on ");
            (node, address.rsplit_once(':').unwrap().1.to_owned())
        };
        let (leader, port) = serve(&left, "--listen 0.0.0.0:0 --label at=leader");
        // One knows its leader only by loopback, and the other takes clients only there.
        let (beside, open) =
            serve(&left, &format!("--listen 0.0.0.0:0 --label at=beside --join 127.0.0.1:{port}"));
        let (far, closed) =
            serve(&right, &format!("--listen 127.0.0.1:0 --label at=far --join 192.0.2.1:{open}"));
        let doors = [
            (&left, format!("127.0.0.1:{port}")),
            (&right, format!("127.0.0.1:{closed}")),
            (&right, format!("192.0.2.1:{open}")),
        ];
        let client = |(machine, address): &(&Machine, String), arguments: &str| {
            run(&mut machine.command(&cluster, BINARY, &format!("{arguments} --address {address}")))
                .succeeds()
        };

        let placements = ["--wait 60", "--require at=leader", "--require at=beside", "--require at=far"];
        cluster.write("in", crate::files::small(1));
        for (version, (writer, placement)) in
            doors.iter().flat_map(|door| placements.map(|placement| (door, placement))).enumerate()
        {
            client(writer, &format!("put in --prefix m/ --version {version} {placement}"));
            for reader in &doors[..2] {
                client(reader, &format!("fetch m/ -o out --version {version}"));
                cluster.assert_same("in", "out");
            }
        }
        let values = || {
            client(&doors[1], "nodes --json")
                .json()
                .as_array()
                .unwrap()
                .iter()
                .map(|node| node["values"].clone())
                .collect::<Vec<_>>()
        };
        crate::processes::wait_until("each node has a third of the values", || values() == [16, 16, 16]);
        for node in [far, beside, leader] {
            node.stop();
        }
    }

    #[test]
    #[ignore = "needs a download and namespaces: run `make test-model`"]
    fn a_real_model_is_identical_over_tcp_between_two_machines() {
        let cluster = Cluster::start();
        let (left, right) = wired_pair(&cluster);

        // The node is on the reader's side, so the publisher must work out its own address.
        let mut serve = right.command(&cluster, BINARY, "serve --listen 192.0.2.2:0");
        let (node, address) = Running::until_ready(&mut serve, "listening on ");
        let client = |machine: &Machine, arguments: &str| {
            machine.command(&cluster, BINARY, &format!("{arguments} --address {address}"))
        };
        let mut publish = client(&left, "publish --prefix m/");
        let (publisher, _) = Running::until_ready(publish.arg(model_path()), "published ");
        run(&mut client(&right, "fetch m/ -o copy.safetensors --transports shm"))
            .fails(7, "another network namespace");
        let summary = run(&mut client(&right, "fetch m/ -o copy.safetensors --json")).json();
        assert_identical(&cluster, &summary, "tcp");
        publisher.stop();
        node.stop();
    }

    #[test]
    #[ignore = "needs a download and namespaces: run `make test-model`"]
    fn a_full_disk_leaves_the_old_output() {
        let cluster = Cluster::start();
        let mut publish = cluster.command("publish --prefix m/");
        let (publisher, _) = Running::until_ready(publish.arg(model_path()), "published ");
        let script = r#"mkdir disk && mount -t tmpfs -o size=1m tmpfs disk && echo old >disk/out &&
            { "$0" fetch m/ -o disk/out; code=$?; ls -A disk; cat disk/out; exit $code; }"#;
        let mut fetch = cluster.program("unshare");
        fetch.args(["--map-root-user", "--mount", "sh", "-c", script, BINARY]);
        assert_eq!(run(&mut fetch).fails(1, "No space left").stdout, "out\nold\n");
        publisher.stop();
    }
}
