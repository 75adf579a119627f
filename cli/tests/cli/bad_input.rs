//! Wrong files, addresses, tokens and arguments: each names its cause and has its exit code.

use std::net::SocketAddrV4;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::{
    files::{self, with_header},
    processes::{Cluster, TOKEN, run},
};

const CLIENTS: [&str; 5] = ["publish in", "fetch m/ -o out", "ls", "rm key", "nodes"];

#[test]
fn a_truncated_or_malformed_file_is_refused_with_its_cause() {
    let cluster = Cluster::start();
    let good = files::small(1);
    let tensor = |dtype: &str, shape: &str, offsets: &str, data_bytes| {
        let info = format!(r#"{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#);
        with_header(&format!(r#"{{"w":{info}}}"#), data_bytes)
    };
    let byte = r#"{"dtype":"U8","shape":[1],"data_offsets":[0,1]}"#;
    for (file, reason) in [
        (vec![], "only 0 bytes"),
        (good[..20].to_vec(), "truncated: its header"),
        (good[..good.len() - 1].to_vec(), "truncated: its tensors"),
        ([&good[..], b"xy"].concat(), "2 bytes follow"),
        (vec![0xff; 64], "declare a header of"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
        (b"PK\x03\x04 archive/data.pkl".to_vec(), "torch.save"),
        (with_header("{\"w\":", 0), "not a JSON object"),
        (with_header("[]", 0), "not a JSON object"),
        (with_header(r#"{"__metadata__":{"step":1}}"#, 0), "only strings"),
        (with_header(&format!(r#"{{"a":{byte},"b":{byte}}}"#), 1), "\"b\" starts at byte 0"),
        (tensor("F33", "[1]", "[0,4]", 4), "F33"),
        (tensor("F32", "[2]", "[0,4]", 4), "F32 [2], or 8 bytes"),
        (tensor("F32", "[1]", "[4,8]", 8), "starts at byte 4"),
        (tensor("F32", "[-1]", "[0,4]", 4), "tensor \"w\""),
        (tensor("F32", "[4294967296,4294967296]", "[0,0]", 0), "overflows"),
        (tensor("F4", "[3]", "[0,2]", 2), "inside a byte"),
        (tensor("U8", &format!("{:?}", [1; 17]), "[0,1]", 1), "17 dimensions"),
    ] {
        cluster.write("in", file);
        assert_eq!(cluster.run("publish in").fails(6, reason).stdout, "");
    }
    cluster.run("publish absent").fails(6, "absent: No such file");
    run(cluster.program("mkfifo").arg("pipe")).succeeds();
    cluster.run("publish pipe").fails(6, "not a regular file");
    assert_eq!(cluster.run("ls --all").succeeds().stdout, "");
}

#[test]
fn with_no_node_every_client_says_how_to_start_one() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    // Bound but not listening: connections are refused, and nobody else can take the port.
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let socket = socket.unwrap();
    net::bind(&socket, &"127.0.0.1:0".parse::<SocketAddrV4>().unwrap()).unwrap();
    let dead = SocketAddrV4::try_from(net::getsockname(&socket).unwrap()).unwrap();
    for client in CLIENTS {
        let ended = cluster.run(&format!("{client} --address {dead}")).fails(3, "tensorwire serve");
        assert!(ended.stderr.contains(&dead.to_string()), "{ended:?}");
    }
    let doctor = cluster.run(&format!("doctor --transports tcp --address {dead}")).fails(3, "node");
    assert!(doctor.stdout.contains("tensorwire serve"), "{doctor:?}");
    cluster.run(&format!("nodes --address {dead},{}", cluster.address)).succeeds();
    assert_eq!(cluster.names("."), ["in"]);
}

#[test]
fn a_wrong_token_is_refused_and_a_token_file_overrides_it() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let with_wrong_token = |client: &str| run(cluster.command(client).env("TENSORWIRE_TOKEN", "wrong"));
    for client in CLIENTS {
        with_wrong_token(client).fails(4, "token");
    }
    assert_eq!(cluster.names("."), ["in"]);
    cluster.write("token", format!("{TOKEN}\n"));
    with_wrong_token("ls --token-file token").succeeds();
    cluster.write("token", "\n");
    cluster.run("ls --token-file token").fails(6, "empty");
    cluster.run("ls --token-file absent").fails(6, "absent");
}

#[test]
fn wrong_arguments_name_the_cause() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    run(cluster.program("mkfifo").arg("pipe")).succeeds();
    let publisher = cluster.publish("in --prefix m/");
    for (arguments, code, reason) in [
        ("fetch m/ -o out --transports smoke", 2, "smoke"),
        ("fetch m/ -o out --transports hccl", 1, "hccl"),
        ("fetch m/ -o out --wait soon", 2, "seconds"),
        ("fetch other/ -o out --wait 0.05", 5, "nothing is published under \"other/\""),
        ("fetch m/ -o absent/out", 1, "no folder absent"),
        ("fetch m/ -o pipe", 1, "not a regular file"),
        ("publish in --prefix .tensorwire/", 2, "reserved"),
        (&format!("publish in --prefix {}", "k".repeat(5000)), 1, "4096"),
        (&format!("serve --listen {}", cluster.address), 1, &cluster.address),
        ("bench --size 1000", 2, "32KiB"),
    ] {
        cluster.run(arguments).fails(code, reason);
    }
    assert_eq!(cluster.names("."), ["in", "pipe"]);
    publisher.stop();
}
