//! One file through `publish` and `fetch`.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
};

use safetensors::Dtype::{self, *};
use tensorwire::{DType, FetchOptions};

use crate::{
    files::{self, Spec},
    processes::{BINARY, Cluster, run},
};

#[rustfmt::skip]
const DTYPES: [Dtype; 22] = [
    BOOL, F4, F6_E2M3, F6_E3M2, U8, I8, F8_E5M2, F8_E4M3, F8_E8M0, F8_E4M3FNUZ, F8_E5M2FNUZ,
    I16, U16, F16, BF16, I32, U32, F32, C64, F64, I64, U64,
];

#[test]
fn every_dtype_and_shape_arrives_byte_identical_over_each_transport() {
    let cluster = Cluster::start();
    let names = DTYPES.map(|dtype| format!("t/{dtype}"));
    let mut specs: Vec<Spec> =
        names.iter().zip(DTYPES).map(|(name, dtype)| (&**name, dtype, &[3, 8][..])).collect();
    let long_name = "n".repeat(1100);
    specs.extend::<[Spec; 6]>([
        ("t/scalar", F64, &[]),
        ("t/empty", F32, &[4, 0, 2]),
        ("odd rows", F4, &[2, 3]),
        ("../\u{1b}[2J\n\"é", U8, &[5]),
        ("larger than a buffer", F16, &[2, 9_000_001]),
        (&long_name, I8, &[1]),
    ]);
    cluster.write("in.safetensors", files::checkpoint(1, &specs));
    let publisher = cluster.publish("in.safetensors --prefix m/");
    for transport in ["shm", "tcp"] {
        let fetch = cluster.run(&format!("fetch m/ -o {transport} --transports {transport}"));
        let fetch = fetch.succeeds();
        assert!(fetch.stdout.contains(&format!("over {transport} in")), "{fetch:?}");
        assert!(fetch.stdout.contains("B/s") && fetch.stderr.is_empty(), "{fetch:?}");
        cluster.assert_same("in.safetensors", transport);
    }

    // A narrower prefix has no manifest, so dtypes and shapes come from the keys alone.
    cluster.run("fetch m/t/ -o narrow").succeeds();
    let expected = files::tensors(&cluster.read("in.safetensors")).into_iter();
    let expected = expected.filter_map(|(name, t)| Some((name.strip_prefix("t/")?.into(), t)));
    assert_eq!(files::tensors(&cluster.read("narrow")), expected.collect());
    assert_eq!(cluster.names("."), ["in.safetensors", "narrow", "shm", "tcp"]);
    assert_eq!(publisher.stop().stdout, "");
}

#[test]
fn a_header_keeps_its_order_spacing_and_metadata() {
    let cluster = Cluster::start();
    let header = r#"{ "z": {"shape":[2],"dtype":"F32","data_offsets":[1,9]},
        "__metadata__": {"b":"1","a":"\u00e9"}, "y": {"dtype":"U8","shape":[],"data_offsets":[0,1]}} "#;
    for (prefix, file) in [("a/", files::with_header(header, 9)), ("b/", files::with_header("{}", 0))] {
        cluster.write("in", file);
        let publisher = cluster.publish(&format!("in --prefix {prefix}"));
        cluster.run(&format!("fetch {prefix} -o out")).succeeds();
        cluster.assert_same("in", "out");
        publisher.stop();
    }
}

#[test]
fn a_program_sees_only_the_tensors_under_the_prefix_and_can_read_them() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/");
    let peer = cluster.peer();
    let keys: Vec<_> = peer.list("m/").unwrap().iter().map(|stat| stat.key.to_string()).collect();
    assert_eq!(keys, ["m/h.0.bias", "m/h.0.weight", "m/head"]);
    let weight = peer.get(["m/h.0.weight"], &FetchOptions::default()).unwrap().remove(0);
    assert_eq!((weight.dtype(), weight.shape()), (DType::F32, &[300, 257][..]));
    assert!(weight.view().to_vec() == files::tensors(&cluster.read("in"))["h.0.weight"].2);
    publisher.stop();
}

#[test]
fn a_fetch_that_starts_first_waits_for_the_whole_checkpoint() {
    let cluster = Cluster::start();
    let names: Vec<_> = (0..20_000).map(|index| format!("t.{index}")).collect();
    let specs: Vec<Spec> = names.iter().map(|name| (&**name, I32, &[2][..])).collect();
    cluster.write("in", files::checkpoint(1, &specs));
    let whole = cluster.spawn("fetch m/ -o whole --wait forever");
    let narrow = cluster.spawn("fetch m/t. -o narrow --wait forever");
    whole.await_remark("nothing is published");
    narrow.await_remark("nothing is published");
    let publisher = cluster.publish("in --prefix m/");
    whole.wait().succeeds();
    narrow.wait().succeeds();
    cluster.assert_same("in", "whole");
    assert_eq!(files::tensors(&cluster.read("narrow")).len(), names.len());
    publisher.stop();
}

#[test]
fn versions_of_a_checkpoint_stay_apart() {
    let cluster = Cluster::start();
    cluster.write("old", files::small(1));
    cluster.write("new", files::checkpoint(2, &[("head", F16, &[7])]));
    let old = cluster.publish("old --prefix m/ --version 1");
    cluster.run("publish new --prefix m/ --version 1").fails(1, "--version");
    let new = cluster.publish("new --prefix m/ --version 2");
    assert_eq!(cluster.run("fetch m/ -o out --json").json()["version"], 2);
    cluster.assert_same("new", "out");
    cluster.run("fetch m/ -o out --version 1").succeeds();
    cluster.assert_same("old", "out");
    cluster.run("fetch m/ -o out --version 3 --wait 0").fails(5, "version 3");
    old.stop();
    new.stop();
}

#[test]
fn a_checkpoint_with_a_key_or_its_manifest_missing_is_not_fetched() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/");
    cluster.run("rm m/head").succeeds();
    cluster.run("fetch m/ -o out --wait 0").fails(5, "\"m/head\"");
    // This is also what a fetch sees while `publish` is still announcing tensors.
    cluster.run("rm .tensorwire/manifest/m/").succeeds();
    for prefix in ["m", "m/", "m/h.0."] {
        cluster.run(&format!("fetch {prefix} -o out --wait 0")).fails(5, "partly published");
    }
    assert_eq!(cluster.names("."), ["in"]);
    publisher.stop();
}

#[test]
fn the_output_may_be_a_folder_a_private_file_or_the_published_file_itself() {
    let cluster = Cluster::start();
    cluster.write("in.safetensors", files::small(1));
    cluster.write("existing/other", "kept");
    cluster.write("private", "old");
    fs::set_permissions(cluster.path("private"), Permissions::from_mode(0o600)).unwrap();
    let publisher = cluster.publish("in.safetensors");
    for output in ["in.safetensors", "existing", "new/", "private"] {
        run(cluster.command("fetch").args(["", "-o", output])).succeeds();
    }
    for copy in ["in.safetensors", "existing/in.safetensors", "new/in.safetensors", "private"] {
        assert!(cluster.read(copy) == files::small(1), "{copy}");
    }
    assert_eq!(cluster.read("existing/other"), b"kept");
    assert_eq!(fs::metadata(cluster.path("private")).unwrap().permissions().mode() & 0o777, 0o600);
    publisher.stop();
}

#[test]
fn a_fetch_takes_far_less_memory_than_its_largest_tensor() {
    const LEN_BYTES: u64 = 256 << 20;
    let cluster = Cluster::start();
    let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{LEN_BYTES}],"data_offsets":[0,{LEN_BYTES}]}}}}"#);
    let head = files::with_header(&header, 0);
    cluster.write("in", &head);
    let sparse = File::options().write(true).open(cluster.path("in"));
    sparse.unwrap().set_len(head.len() as u64 + LEN_BYTES).unwrap();
    let publisher = cluster.publish("in --prefix m/");
    // The limit counts all private writable memory, thread stacks included.
    let script = r#"ulimit -d 196608 && exec "$0" fetch m/ -o out"#;
    run(cluster.program("sh").args(["-c", script, BINARY]).env("TENSORWIRE_THREADS", "2")).succeeds();
    run(cluster.program("cmp").args(["in", "out"])).succeeds();
    publisher.stop();
}

#[test]
fn a_terminal_shows_a_progress_bar() {
    let cluster = Cluster::start();
    cluster.write("in", files::small(1));
    let publisher = cluster.publish("in --prefix m/");
    let mut script = cluster.program("script");
    script.args(["-qec", r#""$BINARY" fetch m/ -o out >/dev/null"#, "/dev/null"]);
    let screen = run(script.env("BINARY", BINARY).env("TERM", "xterm").env("SHELL", "/bin/sh"));
    assert!(screen.stdout.contains(" left"), "{screen:?}");
    screen.succeeds();
    cluster.assert_same("in", "out");
    publisher.stop();
}
