//! Model folders as libraries and people leave them: which files arrive, and whose tensors get the keys.

use std::{collections::BTreeSet, fs, os::unix::fs::symlink, path::Path};

use safetensors::Dtype;
use serde_json::{Map, json};

use crate::{files, processes::Cluster};

/// The folder `in`, and which of its files are to arrive.
struct Model {
    cluster: Cluster,
    expected: BTreeSet<String>,
    seed: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Arrives,
    Stays,
}
use Fate::*;

impl Model {
    fn new() -> Model {
        let mut model = Model { cluster: Cluster::start(), expected: BTreeSet::new(), seed: 0 };
        model.file(Arrives, "config.json", "{}");
        model
    }

    fn file(&mut self, fate: Fate, path: &str, contents: impl AsRef<[u8]>) {
        self.cluster.write(&format!("in/{path}"), contents);
        self.expected.extend((fate == Arrives).then(|| path.into()));
    }

    /// One tensor for each character of `names`, with bytes that no other file has.
    fn weights(&mut self, fate: Fate, path: &str, names: &str) {
        let specs = names.split_inclusive(|_| true).map(|name| (name, Dtype::F32, &[4][..]));
        self.seed += 1;
        self.file(fate, path, files::checkpoint(self.seed, &Vec::from_iter(specs)));
    }

    /// Tensor `a` is in the first file, and so on.
    fn index(&mut self, fate: Fate, path: &str, shards: &[&str]) {
        let map = Map::from_iter(('a'..).zip(shards).map(|(name, shard)| (name.into(), json!(shard))));
        self.file(fate, path, json!({"metadata": {}, "weight_map": map}).to_string());
    }

    /// Tensors `a` and `b`, in two shards and an index.
    fn sharded(&mut self, fate: Fate, folder: &str, stem: &str, variant: &str) {
        let shards = [1, 2].map(|number| format!("{stem}{variant}-0000{number}-of-00002.safetensors"));
        self.weights(fate, &format!("{folder}{}", shards[0]), "a");
        self.weights(fate, &format!("{folder}{}", shards[1]), "b");
        self.index(
            fate,
            &format!("{folder}{stem}.safetensors.index{variant}.json"),
            &[&shards[0], &shards[1]],
        );
    }

    /// `keys` has each key under the prefix, with the file whose tensor it must be.
    #[track_caller]
    fn assert_arrives(&self, keys: &[(&str, &str)]) {
        let cluster = &self.cluster;
        let publisher = cluster.publish("in --prefix p/");
        cluster.run("put in --prefix s/").succeeds();
        let tensor = |&(key, file): &(&str, &str)| {
            let mut tensors = files::tensors(&cluster.read(&format!("in/{file}")));
            (key.to_owned(), tensors.remove(key.rsplit('/').next().unwrap()).unwrap())
        };
        for prefix in ["p/", "s/"] {
            cluster.run(&format!("fetch {prefix} -o out")).succeeds();
            assert_eq!(files_in(&cluster.path("out"), ""), self.expected);
            self.expected
                .iter()
                .for_each(|path| cluster.assert_same(&format!("in/{path}"), &format!("out/{path}")));
            fs::remove_dir_all(cluster.path("out")).unwrap();
            cluster.run(&format!("fetch {prefix} -o all.safetensors")).succeeds();
            assert_eq!(files::tensors(&cluster.read("all.safetensors")), keys.iter().map(tensor).collect());
            assert_eq!(cluster.peer().list(prefix).unwrap().len(), keys.len());
        }
        publisher.stop();
        cluster.run("rm --prefix s").succeeds();
        cluster.await_no_keys();
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        for verb in ["publish", "put"] {
            self.cluster.run(&format!("{verb} in")).fails(6, cause);
        }
    }
}

fn files_in(folder: &Path, prefix: &str) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let paths = entries.flat_map(|entry| {
        let path = format!("{prefix}{}", entry.file_name().display());
        if entry.path().is_dir() { files_in(&entry.path(), &(path + "/")) } else { [path].into() }
    });
    paths.collect()
}

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

#[test]
fn a_single_file_supersedes_an_index_with_or_without_its_shards() {
    let mut model = Model::new();
    model.sharded(Stays, "", "model", "");
    model.weights(Arrives, SINGLE, "ab");
    model.assert_arrives(&[("a", SINGLE), ("b", SINGLE)]);
    fs::remove_file(model.cluster.path("in").join(FIRST)).unwrap();
    model.assert_arrives(&[("a", SINGLE), ("b", SINGLE)]);
    model.file(Stays, INDEX, "{");
    model.assert_arrives(&[("a", SINGLE), ("b", SINGLE)]);
}

#[test]
fn an_index_supersedes_the_single_file_of_diffusers_and_one_that_lists_the_single_file_stays() {
    let mut model = Model::new();
    model.sharded(Arrives, "", "diffusion_pytorch_model", "");
    model.weights(Arrives, "diffusion_pytorch_model.safetensors", "ab");
    let shards = [FIRST, SECOND].map(|shard| format!("diffusion_pytorch_{shard}"));
    model.assert_arrives(&[("a", &shards[0]), ("b", &shards[1])]);
    model.cluster.run("put in/diffusion_pytorch_model.safetensors --prefix one/").succeeds();
    model.cluster.run("fetch one/ -o in").fails(1, "index.json would be loaded in its place");

    let mut model = Model::new();
    model.weights(Arrives, SINGLE, "a");
    model.weights(Arrives, "draft.safetensors", "b");
    model.index(Arrives, INDEX, &[SINGLE, "draft.safetensors"]);
    model.assert_arrives(&[("a", SINGLE), ("b", "draft.safetensors")]);
}

#[test]
fn variants_and_adapters_arrive_beside_the_model_and_stale_shards_and_other_formats_do_not() {
    let mut model = Model::new();
    model.sharded(Arrives, "", "model", "");
    model.sharded(Arrives, "", "model", ".fp16");
    model.weights(Arrives, "model.bf16.safetensors", "ab");
    model.weights(Arrives, "model_old.safetensors", "bz");
    model.weights(Arrives, "adapter_model.safetensors", "l");
    model.index(Stays, "model.safetensors.index.int8.json", &["absent.safetensors"]);
    model.weights(Stays, "model-00001-of-00003.safetensors", "a");
    model.weights(Stays, "consolidated.safetensors", "xy");
    for name in ["pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "onnx/model.onnx"] {
        model.file(Stays, name, "another format");
    }
    model.assert_arrives(&[("a", FIRST), ("b", SECOND), ("l", "adapter_model.safetensors")]);
}

#[test]
fn a_download_of_one_variant_is_the_model_but_half_a_default_is_refused() {
    let mut model = Model::new();
    model.weights(Arrives, "model.fp16.safetensors", "a");
    model.index(Stays, INDEX, &[FIRST, SECOND]);
    model.assert_arrives(&[("a", "model.fp16.safetensors")]);
    model.weights(Stays, FIRST, "a");
    model.assert_refused(&format!("{SECOND}: No such file"));
}

#[test]
fn the_configuration_may_name_the_weights() {
    let mut model = Model::new();
    model.file(
        Arrives,
        "config.json",
        r#"{"a\"": [NaN, -Infinity], "transformers_weights": "NaN.safetensors"}"#,
    );
    model.weights(Arrives, SINGLE, "a");
    model.weights(Arrives, "NaN.safetensors", "a");
    model.assert_arrives(&[("a", "NaN.safetensors")]);
    model.file(Arrives, "config.json", r#"{"transformers_weights": "../a.safetensors"}"#);
    model.assert_refused("outside its folder");
}

#[test]
fn shards_give_all_their_tensors_and_the_later_one_wins_whatever_the_index_says() {
    let mut model = Model::new();
    model.weights(Arrives, FIRST, "ax");
    model.weights(Arrives, SECOND, "ab");
    model.index(Arrives, INDEX, &[FIRST, SECOND, SECOND]);
    model.assert_arrives(&[("a", SECOND), ("b", SECOND), ("x", FIRST)]);
    assert!(model.cluster.run("put in").succeeds().stderr.contains("lists 1 tensor that its files lack"));
}

#[test]
fn a_pipeline_arrives_with_its_components_and_is_refused_only_if_one_of_those_is_broken() {
    let mut model = Model::new();
    let (unet, vae) = ("unet/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.safetensors");
    let class = json!(["diffusers", "Class"]);
    let components =
        json!({"_class_name": "P", "unet": class, "vae": class, "encoder": class, "checker": [null, null]});
    model.file(Arrives, "model_index.json", components.to_string());
    model.weights(Arrives, unet, "a");
    model.weights(Arrives, vae, "a");
    model.file(Arrives, "encoder/pytorch_model.bin", "no twin");
    model.weights(Arrives, "pruned.safetensors", "a");
    model.weights(Arrives, "pruned-ema.safetensors", "a");
    model.index(Stays, &format!("backup/{INDEX}"), &[FIRST]);
    model.assert_arrives(&[("unet/a", unet), ("vae/a", vae)]);

    model.file(Arrives, vae, "version https://git-lfs");
    model.assert_refused("git lfs pull");
    fs::remove_file(model.cluster.path("in").join(vae)).unwrap();
    symlink("absent", model.cluster.path("in").join(vae)).unwrap();
    model.assert_refused("broken link");
}

#[test]
fn subfolders_and_small_files_arrive_but_nothing_hidden_and_no_loop() {
    let mut model = Model::new();
    model.file(Arrives, "modules.json", r#"[{"path": ""}, {"path": "2_Dense"}, {"path": "3_Normalize"}]"#);
    model.weights(Arrives, SINGLE, "a");
    model.weights(Arrives, "2_Dense/model.safetensors", "a");
    model.sharded(Arrives, "checkpoint-5/", "model", "");
    for name in ["modeling.py", "source.spm", "templates/deep/tool.jinja", "LICENSE"] {
        model.file(Arrives, name, name);
    }
    model.file(Arrives, "empty", "");
    for name in [".git/config", ".cache/a.json", "2_Dense/.env", "__pycache__/modeling.pyc"] {
        model.file(Stays, name, name);
    }
    model.cluster.write("shared/vocab.txt", "linked");
    let links =
        [("../shared", "tokenizer"), (".", "here"), ("..", "up"), ("..", "2_Dense/up"), ("knot", "knot")];
    for (target, link) in links {
        symlink(target, model.cluster.path("in").join(link)).unwrap();
    }
    model.expected.insert("tokenizer/vocab.txt".into());
    model.assert_arrives(&[("a", SINGLE), ("2_Dense/a", "2_Dense/model.safetensors")]);
}

#[test]
fn a_tokenizer_of_any_size_arrives_and_goes_with_its_checkpoint() {
    let mut model = Model::new();
    model.weights(Arrives, SINGLE, "a");
    model.file(Arrives, "tokenizer.json", files::payload(1, (64 << 20) + 1));
    fs::hard_link(model.cluster.path("in/tokenizer.json"), model.cluster.path("in/optimizer.pt")).unwrap();
    model.assert_arrives(&[("a", SINGLE)]);

    assert!(
        model.cluster.run("put in --prefix m/").succeeds().stderr.contains("not published: optimizer.pt")
    );
    model.cluster.run("put in/model.safetensors --prefix m/").succeeds();
    assert_eq!(model.cluster.keys(), [".tensorwire/manifest/m/", "m/a"]);
}

#[test]
fn an_older_model_whose_files_would_win_is_not_fetched_over() {
    let mut model = Model::new();
    model.sharded(Arrives, "", "model", "");
    model.cluster.write("out/model.safetensors", files::small(1));
    model.cluster.run("put in --prefix m/").succeeds();
    model.cluster.run("fetch m/ -o out").fails(1, "would lose model.safetensors");
    assert_eq!(model.cluster.names("out"), [SINGLE]);
}
