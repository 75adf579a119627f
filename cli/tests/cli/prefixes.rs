//! What a prefix names, for `rm`, `fetch` and `ls`.

use tensorwire::{DType, PutOptions, View};

use crate::{
    files::{self, blocks},
    processes::{Cluster, run},
};

fn put_bytes(cluster: &Cluster, keys: &[&str]) {
    let batch = keys.iter().map(|key| (key, View::from_bytes([1], DType::U8, &[1]).unwrap()));
    cluster.peer().put(batch, &PutOptions::default()).unwrap();
}

fn fetched_names(cluster: &Cluster, prefix: &str) -> Vec<String> {
    run(cluster.command("fetch -o out --wait 0").arg(prefix)).succeeds();
    files::tensors(&cluster.read("out")).into_keys().collect()
}

#[test]
fn rm_spares_the_checkpoints_whose_name_only_begins_with_the_prefix() {
    for separator in ["/", ".", ""] {
        let cluster = Cluster::start();
        cluster.write("in", blocks(1, "0w"));
        let others = ["m10x", "m1.5", "m1-old"].map(|name| format!("{name}{separator}"));
        for prefix in &others {
            cluster.run(&format!("put in --prefix {prefix}")).succeeds();
        }
        let before = cluster.keys();
        cluster.run(&format!("put in --prefix m1{separator}")).succeeds();
        assert_eq!(cluster.run("ls m1 --json").json().as_array().unwrap().len(), 2);
        for deleted in ["deleted 2 keys\n", "deleted 0 keys\n"] {
            let rm = cluster.run("rm --prefix m1").succeeds();
            assert!(rm.stdout == deleted && rm.stderr.contains("passing over 6 keys"), "{rm:?}");
            assert_eq!(cluster.keys(), before);
        }
    }
}

#[test]
fn rm_spares_the_folders_and_numbers_of_programs_too() {
    let cluster = Cluster::start();
    put_bytes(&cluster, &["m1/w", "m10/w", "h.1.w", "h.10.w", "block1", "block2", "step-1/w"]);
    assert_eq!(cluster.run("rm --prefix m1 h.1 block step-").succeeds().stdout, "deleted 5 keys\n");
    assert_eq!(cluster.keys(), ["h.10.w", "m10/w"]);
}

#[test]
fn fetch_supplies_a_missing_separator_and_never_cuts_a_name() {
    let cluster = Cluster::start();
    cluster.write("in/model.safetensors", files::small(1));
    cluster.write("in/config.json", "{}");
    cluster.run("put in --prefix smol/").succeeds();
    cluster.run("put in --prefix smol2/").succeeds();
    cluster.run("fetch smol -o copy").succeeds();
    assert_eq!(cluster.names("copy"), ["config.json", "model.safetensors"]);
    cluster.assert_same("in/model.safetensors", "copy/model.safetensors");
    assert_eq!(fetched_names(&cluster, "smol/h.0"), ["bias", "weight"]);
    for prefix in ["smo", "smol/hea"] {
        cluster.run(&format!("fetch {prefix} -o part --wait 0")).fails(5, "only part of a name");
    }
    cluster.run("put in --prefix smol.").succeeds();
    cluster.run("fetch smol -o part").fails(2, "may mean");

    put_bytes(&cluster, &["p/a", "p/b", "p2/a", "v1a", "v1b"]);
    assert_eq!(fetched_names(&cluster, "p"), ["a", "b"]);
    assert_eq!(fetched_names(&cluster, "v1"), ["a", "b"]);
}

#[test]
fn reserved_keys_are_passed_over_unless_the_prefix_is_reserved() {
    let cluster = Cluster::start();
    put_bytes(&cluster, &[".tensorwire/runs/a", ".w"]);
    cluster.write("in", blocks(1, "x"));
    cluster.run("put in --prefix m/").succeeds();
    assert_eq!(fetched_names(&cluster, ""), [".w", "m/x"]);
    assert_eq!(fetched_names(&cluster, ".tensorwire/runs/"), ["a"]);
    assert_eq!(cluster.run("rm --prefix . .tensorwire").succeeds().stdout, "deleted 1 key\n");
    cluster.run("rm --all").succeeds();
    assert_eq!(cluster.keys(), [".tensorwire/runs/a"]);
    cluster.run("rm --prefix .tensorwire/").succeeds();
    assert_eq!(cluster.keys(), [""; 0]);
}
