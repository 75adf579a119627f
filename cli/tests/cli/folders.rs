//! Model folders through `publish` and `fetch`.

use std::{fs, os::unix::fs::symlink};

use safetensors::{Dtype, SafeTensors};

use crate::{files, processes::Cluster};

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

fn write_model(cluster: &Cluster, folder: &str, seed: u64) {
    let first = files::checkpoint(seed, &[("a", Dtype::U8, &[3]), ("b", Dtype::F32, &[99, 70])]);
    let second = files::checkpoint(seed + 1, &[("c", Dtype::I64, &[5])]);
    let index = format!(
        r#"{{"metadata": {{"total_size": 27763}},
            "weight_map": {{"c": "{SECOND}", "a": "{FIRST}", "b": "{FIRST}"}}}}"#
    );
    cluster.write(&format!("{folder}/{FIRST}"), first);
    cluster.write(&format!("{folder}/{SECOND}"), second);
    cluster.write(&format!("{folder}/{INDEX}"), index);
    cluster.write(&format!("{folder}/config.json"), "{}");
}

#[track_caller]
fn assert_copy(cluster: &Cluster, original: &str, copy: &str, names: &[&str]) {
    assert_eq!(cluster.names(copy), names);
    for name in names {
        cluster.assert_same(&format!("{original}/{name}"), &format!("{copy}/{name}"));
    }
}

#[test]
fn a_folder_keeps_its_files_index_and_configuration() {
    let cluster = Cluster::start();
    write_model(&cluster, "in", 1);
    cluster.write("in/consolidated.safetensors", "not in the index");
    cluster.write("in/modeling.py", "code");
    cluster.write("in/.secret.json", "hidden");
    let publisher = cluster.publish("in --prefix m/");
    cluster.run("fetch m/ -o out").succeeds();
    assert_copy(&cluster, "in", "out", &["config.json", FIRST, SECOND, INDEX, "modeling.py"]);
    assert_eq!(cluster.names("."), ["in", "out"]);
    let remarks = publisher.stop().stderr;
    assert!(remarks.contains("not published: consolidated.safetensors\n"), "{remarks}");
}

#[test]
fn a_hugging_face_snapshot_of_links_is_published_by_folder_or_by_index() {
    let cluster = Cluster::start();
    write_model(&cluster, "in", 1);
    fs::create_dir(cluster.path("snapshot")).unwrap();
    for (blob, name) in cluster.names("in").iter().enumerate() {
        cluster.write(&format!("blobs/{blob}"), cluster.read(&format!("in/{name}")));
        symlink(format!("../blobs/{blob}"), cluster.path("snapshot").join(name)).unwrap();
    }
    let by_folder = cluster.publish("snapshot/ --prefix f/");
    let by_index = cluster.publish(&format!("snapshot/{INDEX} --prefix i/"));
    cluster.run("fetch f/ -o f").succeeds();
    cluster.run("fetch i/ -o i/").succeeds();
    assert_copy(&cluster, "in", "f", &["config.json", FIRST, SECOND, INDEX]);
    assert_copy(&cluster, "in", "i", &[FIRST, SECOND, INDEX]);
    by_folder.stop();
    by_index.stop();
}

#[test]
fn a_folder_needs_no_index_but_needs_every_numbered_file_and_distinct_names() {
    let cluster = Cluster::start();
    write_model(&cluster, "in", 1);
    fs::remove_file(cluster.path("in").join(INDEX)).unwrap();
    let publisher = cluster.publish("in --prefix m/");
    cluster.run("fetch m/ -o out").succeeds();
    assert_copy(&cluster, "in", "out", &["config.json", FIRST, SECOND]);
    publisher.stop();

    cluster.write("in/twin.safetensors", cluster.read(&format!("in/{SECOND}")));
    cluster.run("publish in").fails(6, "tensor \"c\" is also in");
    fs::remove_file(cluster.path("in").join(SECOND)).unwrap();
    cluster.run("publish in").fails(6, "only 1 of the 2 files");
}

#[test]
fn a_folder_fetched_to_a_safetensors_file_is_merged() {
    let cluster = Cluster::start();
    write_model(&cluster, "in", 1);
    let publisher = cluster.publish("in --prefix m/");
    cluster.run("fetch m/ -o all.safetensors").succeeds();
    let merged = cluster.read("all.safetensors");
    let parts = [FIRST, SECOND].map(|name| files::tensors(&cluster.read(&format!("in/{name}"))));
    assert_eq!(files::tensors(&merged), parts.into_iter().flatten().collect());
    let (_, header) = SafeTensors::read_metadata(&merged).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
    assert!(header.tensors().values().all(|t| t.data_offsets.0 % (t.dtype.bitsize() / 8) == 0));
    publisher.stop();
}

#[test]
fn an_existing_folder_is_replaced_only_if_no_other_file_would_be_lost() {
    let cluster = Cluster::start();
    write_model(&cluster, "in", 1);
    write_model(&cluster, "out", 7);
    write_model(&cluster, "before", 7);
    cluster.write("out/notes/mine.txt", "precious");
    let publisher = cluster.publish("in --prefix m/");
    cluster.run("fetch m/ -o out").fails(1, "notes/mine.txt");
    cluster.run("fetch m/ -o .").fails(1, "current folder");
    cluster.run("fetch m/ -o out/config.json").fails(1, "is a folder");
    cluster.assert_same(&format!("before/{FIRST}"), &format!("out/{FIRST}"));

    fs::remove_file(cluster.path("out/notes/mine.txt")).unwrap();
    cluster.run("fetch m/ -o out").succeeds();
    assert_copy(&cluster, "in", "out", &["config.json", FIRST, SECOND, INDEX]);
    assert_eq!(cluster.names("."), ["before", "in", "out"]);
    publisher.stop();
}

#[test]
fn an_index_may_have_a_byte_order_mark_and_files_in_subfolders() {
    let cluster = Cluster::start();
    cluster.write("in/parts/one", files::small(1));
    cluster.write(&format!("in/{INDEX}"), "\u{feff}{\"weight_map\":\r\n{\"head\": \"./parts/one\"}}");
    let publisher = cluster.publish("in --prefix m/");
    cluster.run("fetch m/ -o out").succeeds();
    cluster.assert_same("in/parts/one", "out/parts/one");
    cluster.assert_same(&format!("in/{INDEX}"), &format!("out/{INDEX}"));
    publisher.stop();
}

#[test]
fn a_bad_index_is_refused_with_its_cause() {
    let cluster = Cluster::start();
    write_model(&cluster, "in", 1);
    cluster.write("outside", files::small(1));
    let placing = |path: &str| format!(r#"{{"weight_map": {{"head": "{path}"}}}}"#);
    for (index, reason) in [
        (placing("../outside"), "not a file inside its folder"),
        (placing(cluster.path("outside").to_str().unwrap()), "not a file inside its folder"),
        (placing("absent.safetensors"), "absent.safetensors: No such file"),
        (r#"{"weight_map": {}}"#.into(), "empty"),
        ("{}".into(), "weight_map"),
        ("{\"weight_map\":".into(), "line 1"),
    ] {
        cluster.write(&format!("in/{INDEX}"), index);
        cluster.run("publish in").fails(6, reason);
    }
    cluster.write("pickled/pytorch_model.bin", "from torch.save");
    cluster.run("publish pickled").fails(6, "no .safetensors file");
}
