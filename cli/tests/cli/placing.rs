//! `serve --join`, `nodes --select`, `put --require` and `reserve`.

use std::{fs, net::TcpListener, process::Command};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    files,
    processes::{Cluster, Running, run, wait_until},
};

fn join(leader: &Cluster, options: &str) -> Cluster {
    Cluster::serving(&format!("--join {} {options}", leader.address))
}

fn column(cluster: &Cluster, options: &str, pointer: &str) -> Value {
    let nodes = cluster.run(format!("nodes --json {options}").trim_end()).json();
    nodes.as_array().unwrap().iter().map(|node| node.pointer(pointer).cloned()).collect()
}

fn reserve(cluster: &Cluster, options: &str, script: &str) -> Command {
    let mut command = cluster.command(&format!("reserve {options} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn nodes_shows_labels_and_resources_and_selects_by_label() {
    let leader = Cluster::serving("--label gpu=A100 --label zone=a,rack=1 --resource cpu=3");
    let joined = join(&leader, "--label gpu=T100 --resource cpu=1 --resource fpga=0.5");
    assert_eq!(column(&joined, "", "/address"), json!([leader.address, joined.address]));
    assert_eq!(column(&leader, "", "/resources/fpga"), json!([null, 0.5]));
    assert_eq!(column(&leader, "--select !zone", "/labels/gpu"), json!(["T100"]));
    assert_eq!(column(&leader, "--select gpu --select rack<2", "/free/cpu"), json!([3.0]));
    assert_eq!(column(&leader, "--select absent", "/id"), json!([]));
    let table = leader.run("nodes --select gpu=T100").succeeds().stdout;
    assert!(
        ["follower", "cpu=1/1,fpga=0.5/0.5", "gpu=T100"].iter().all(|text| table.contains(text)),
        "{table}"
    );

    run(leader.command("nodes --select").arg("gpu in (A100")).fails(2, "position 12");
    let serve = |options| leader.run(&format!("serve --listen 127.0.0.1:0 {options}"));
    serve("--label gpu").fails(2, "expected \"=\"");
    serve("--label a=1 --label a=2").fails(2, "twice");
    serve("--label tensorwire/node-id=1").fails(2, "built in");
    serve("--resource cpu=many").fails(2, "a number");
}

#[test]
fn serve_waits_for_its_leader_only_when_told_to() {
    let scratch = Cluster::start();
    // No other test listens on this address, so the port stays free.
    let address = TcpListener::bind("127.74.70.1:0").unwrap().local_addr().unwrap();
    let joining = format!("serve --listen 127.0.0.1:0 --join {address}");
    scratch.run(&joining).fails(3, &address.to_string());
    let early = scratch.spawn(&format!("{joining} --wait forever"));
    let (leader, _) =
        Running::until_ready(&mut scratch.command(&format!("serve --listen {address}")), "listening");
    wait_until("it has joined", || {
        column(&scratch, &format!("--address {address}"), "/leader") == json!([true, false])
    });
    early.stop();
    leader.stop();
}

#[test]
fn put_stores_a_checkpoint_on_the_node_that_it_names() {
    let leader = Cluster::serving("--store 0");
    let _cold = join(&leader, "--label tier=cold");
    leader.write("in", files::small(1));
    leader.run("put in --prefix m/ --require tier=hot --wait 0").fails(1, "no node matches `tier=hot`");
    leader.run("put in --prefix m/ --require tier=cold").succeeds();
    leader.run("fetch m/ -o out").succeeds();
    leader.assert_same("in", "out");
    wait_until("the store has reported", || column(&leader, "", "/values") == json!([0, 4]));
}

#[test]
fn a_checkpoint_in_two_copies_outlives_a_node() {
    let leader = Cluster::serving("--store 0");
    let first = join(&leader, "");
    leader.write("in", files::small(1));
    leader.run("put in --prefix m/ --copies 2 --wait 0").fails(1, "2 copies need 2 nodes with a store");
    leader.run("put in --prefix m/ --copies 0").fails(2, "1..=16");
    let _second = join(&leader, "");
    leader.run("put in --prefix m/ --copies 2").succeeds();
    drop(first);
    leader.run("fetch m/ -o out").succeeds();
    leader.assert_same("in", "out");
}

#[test]
fn reserve_holds_its_slots_while_the_command_runs_and_gives_it_their_hosts() {
    let leader = Cluster::serving("--resource cpu=1 --label gpu=A100");
    let _other = join(&leader, "--resource cpu=2 --label gpu=T100 --advertise 192.0.2.7");
    let host = column(&leader, "", "/host")[0].as_str().unwrap().to_owned();
    let script = "echo {n} $TENSORWIRE_SLOTS $TENSORWIRE_ADDRESS; cat {hostfile}; test {hostfile} = $TENSORWIRE_HOSTFILE && exit 9";
    let mut command = reserve(
        &leader,
        &format!("-n 3 --require gpu --prefer gpu=A100 --address {}", leader.address),
        script,
    );
    let ended = run(command.env_remove("TENSORWIRE_ADDRESS")).fails(9, "");
    assert_eq!(ended.stdout, format!("3 3 {}\n{host}\n192.0.2.7\n192.0.2.7\n", leader.address));
    assert_eq!((&*ended.stderr, leader.names("")), ("", vec![]));

    let holding = "sleep 600 & echo holds $!; wait";
    let (holder, child) = Running::until_ready(&mut reserve(&leader, "-n 3 --wait 60", holding), "holds ");
    assert_eq!(column(&leader, "", "/free/cpu"), json!([0.0, 0.0]));
    leader.run("reserve --wait 0 -- true").fails(1, "too busy for cpu=1");
    let impatient = leader.spawn("reserve --wait forever -- false");
    impatient.await_remark("waiting: every node is too busy");
    impatient.end(Signal::TERM).fails(143, "");

    // The slots pass on only when nothing of a killed holder's command is left.
    let heir =
        Running::start(&mut reserve(&leader, "-n 2 --wait forever", &format!("test ! -e /proc/{child}")));
    heir.await_remark("waiting: only 0 of 2 slots");
    holder.end(Signal::KILL).fails(137, "");
    heir.wait().succeeds();
    leader.run("reserve -- ./absent").fails(127, "cannot start ./absent");
    assert_eq!(leader.names(""), [""; 0]);
}

#[test]
#[ignore = "needs Open MPI and MPICH: run `make test-cluster`"]
fn both_mpiruns_take_the_host_file() {
    let leader = Cluster::serving("--resource cpu=3");
    let _other = join(&leader, "--resource cpu=2");
    leader.write("rank.sh", "echo >rank$OMPI_COMM_WORLD_RANK$PMI_RANK");
    let open_mpi = "mpirun.openmpi --allow-run-as-root --bind-to none";
    // Without `-n`, each starts one rank for each slot of the host file.
    for mpirun in [
        open_mpi,
        &format!("{open_mpi} -n {{n}} --hostfile {{hostfile}}"),
        "mpirun.mpich",
        "mpirun.mpich -f {hostfile}",
    ] {
        leader.run(&format!("reserve -n 5 -- {mpirun} sh rank.sh")).succeeds();
        let ranks: Vec<_> = leader
            .names("")
            .into_iter()
            .filter(|name| name.starts_with("rank") && name != "rank.sh")
            .collect();
        assert_eq!(ranks, ["rank0", "rank1", "rank2", "rank3", "rank4"], "{mpirun}");
        ranks.iter().for_each(|name| fs::remove_file(leader.path(name)).unwrap());
    }
}
