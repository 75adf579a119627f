//! `ls`, `rm` and `nodes`.

use std::{io, process::Stdio};

use serde_json::json;
use tensorwire::{DType, OfferOptions, View};

use crate::{
    files,
    processes::{Cluster, run},
};

fn keys(cluster: &Cluster, arguments: &str) -> Vec<String> {
    let listing = cluster.run(arguments).json();
    listing.as_array().unwrap().iter().map(|stat| stat["key"].as_str().unwrap().into()).collect()
}

#[test]
fn ls_describes_tensors_and_hides_manifests() {
    let cluster = Cluster::start();
    assert_eq!(cluster.run("ls --json").json(), json!([]));
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/ --version 7");
    assert_eq!(keys(&cluster, "ls --json"), ["m/h.0.bias", "m/h.0.weight", "m/head"]);
    assert_eq!(keys(&cluster, "ls --json --all")[0], ".tensorwire/manifest/m/");
    let head = &cluster.run("ls m/head --json").json()[0];
    let facts = json!([head["dtype"], head["shape"], head["bytes"], head["version"]]);
    assert_eq!(facts, json!(["int64", [3, 2], 48, 7]));
    assert_eq!(
        cluster.run("ls m/head").succeeds().stdout,
        "KEY     DTYPE  SHAPE   SIZE  VERSION  SOURCES  STATE\n\
         m/head  int64  [3, 2]  48 B  7        1        published\n"
    );
    publisher.stop();
}

#[test]
fn control_characters_in_keys_never_reach_the_terminal() {
    let cluster = Cluster::start();
    let key = "a\u{1b}[2J\n\u{9b}\u{202e}é";
    let peer = cluster.peer();
    let view = View::from_bytes([1], DType::U8, &[1]).unwrap();
    peer.publish([(key, view)], &OfferOptions::default()).unwrap();
    let table = cluster.run("ls").succeeds().stdout;
    assert!(table.contains(r"a\u{1b}[2J\n\u{9b}\u{202e}é"), "{table}");
    assert!(!cluster.run("ls --json").succeeds().stdout.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    assert_eq!(keys(&cluster, "ls --json"), [key]);
}

#[test]
fn a_closed_pipe_is_quiet() {
    let cluster = Cluster::start();
    for arguments in ["nodes", "ls --json"] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let ended = cluster.command(arguments).stdout(writer).stderr(Stdio::piped()).output();
        let ended = ended.unwrap();
        assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");
    }
}

#[test]
fn rm_deletes_by_name_version_and_prefix() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publishers = ["a/", "b/"].map(|prefix| cluster.publish(&format!("in --prefix {prefix}")));
    let deleted = |arguments| cluster.run(arguments).succeeds().stdout;
    assert_eq!(deleted("rm a/head --version 1"), "deleted 0 keys\n");
    assert_eq!(deleted("rm a/head absent"), "deleted 1 key\n");
    assert!(cluster.run("rm a/").succeeds().stderr.contains("--prefix deletes the 2 keys"));
    run(cluster.command("rm --prefix").arg("")).fails(2, "--all");
    assert_eq!(deleted("rm --prefix a/"), "deleted 2 keys\n");
    let left = [".tensorwire/manifest/b/", "b/h.0.bias", "b/h.0.weight", "b/head"];
    assert_eq!(keys(&cluster, "ls --all --json"), left);
    assert_eq!(deleted("rm --all"), "deleted 3 keys\n");
    assert_eq!(deleted("ls --all"), "");
    for publisher in publishers {
        publisher.stop();
    }
}

#[test]
fn nodes_lists_the_leader() {
    let cluster = Cluster::start();
    let nodes = cluster.run("nodes --json").json();
    assert_eq!(nodes.as_array().unwrap().len(), 1);
    assert_eq!(json!([nodes[0]["address"], nodes[0]["leader"]]), json!([cluster.address, true]));
    let table = cluster.run("nodes").succeeds().stdout;
    assert!(table.contains(nodes[0]["id"].as_str().unwrap()) && table.contains("leader"), "{table}");
}
