//! Finds the files of a model, given a safetensors file, a folder or an index.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use crate::{
    checkpoint::manifest::{self, ManifestFile},
    failure::{Failure, Result},
    terminal, units,
};

/// What a loader needs beside the weights: configuration and tokenizer. Code is not among them.
const SMALL_FILE_ENDINGS: [&str; 5] = [".json", ".txt", ".model", ".tiktoken", ".jinja"];
const SMALL_FILE_BYTES_MAX: u64 = 64 << 20;

pub struct Model {
    pub is_folder: bool,
    pub shards: Vec<Shard>,
    pub small_files: Vec<ManifestFile>,
}

/// One safetensors file.
pub struct Shard {
    pub location: PathBuf,
    /// Relative to the model's folder.
    pub path: String,
    /// The tensors that the index places in it.
    pub indexed: Vec<String>,
}

pub fn find(path: &Path) -> Result<Model> {
    let metadata = fs::metadata(path).map_err(|error| Failure::bad_input(path, error))?;
    if metadata.is_dir() {
        return from_folder(path);
    }
    // Links stay unresolved: in a Hugging Face cache they lead to blobs with no names or siblings.
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if name.ends_with(".json") {
        return from_index(path.parent().unwrap_or(Path::new("")), &name);
    }
    let shard = Shard { location: path.into(), path: name, indexed: vec![] };
    Ok(Model { is_folder: false, shards: vec![shard], small_files: vec![] })
}

fn from_folder(folder: &Path) -> Result<Model> {
    let names = visible_names(folder).map_err(|error| Failure::bad_input(folder, error))?;
    let weights = names.iter().filter(|name| name.ends_with(".safetensors"));
    let indexes: Vec<_> = names.iter().filter(|name| is_index(name)).collect();
    let mut model = match indexes[..] {
        [] => {
            let shard =
                |name: &String| Shard { location: folder.join(name), path: name.clone(), indexed: vec![] };
            Model { is_folder: true, shards: weights.map(shard).collect(), small_files: vec![] }
        }
        [index] => from_index(folder, index)?,
        _ => {
            let reason = format!("it has several indexes, so name one: {indexes:?}");
            return Err(Failure::bad_input(folder, reason));
        }
    };
    if model.shards.is_empty() {
        let reason = "it has no .safetensors file (subfolders are not searched)";
        return Err(Failure::bad_input(folder, reason));
    }
    if indexes.is_empty() {
        check_numbering(folder, &names)?;
    }

    let mut left_out = Vec::new();
    for name in &names {
        if is_index(name) || model.shards.iter().any(|shard| shard.path == *name) {
            continue;
        }
        let is_small = fs::metadata(folder.join(name))
            .is_ok_and(|file| file.is_file() && file.len() <= SMALL_FILE_BYTES_MAX);
        // The index of weights in another format would point at files that do not travel.
        let is_wanted =
            SMALL_FILE_ENDINGS.iter().any(|ending| name.ends_with(ending)) && !name.ends_with(".index.json");
        if is_small && is_wanted {
            model.small_files.push(read_small_file(folder, name)?);
        } else {
            left_out.push(name.as_str());
        }
    }
    if !left_out.is_empty() {
        let shown = &left_out[..left_out.len().min(10)];
        let more = if shown.len() < left_out.len() { ", ..." } else { "" };
        terminal::remark("note", format!("not published: {}{more}", shown.join(", ")));
    }
    Ok(model)
}

fn visible_names(folder: &Path) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

/// `model.safetensors.index.json`, or a variant such as `model.safetensors.index.fp16.json`.
fn is_index(name: &str) -> bool {
    name.contains(".safetensors.") && name.contains(".index.") && name.ends_with(".json")
}

/// Without an index, names such as `model-00002-of-00003.safetensors` still show a missing file.
fn check_numbering(folder: &Path, names: &[String]) -> Result<()> {
    let mut series = BTreeMap::<_, usize>::new();
    for name in names {
        if let Some(stem) = name.strip_suffix(".safetensors")
            && let Some((numbered, total)) = stem.rsplit_once("-of-")
            && let Ok(total) = total.parse::<usize>()
        {
            *series.entry((numbered.trim_end_matches(char::is_numeric), total)).or_default() += 1;
        }
    }
    match series.into_iter().find(|&((_, total), found)| found < total) {
        Some(((stem, total), found)) => Err(Failure::bad_input(
            folder,
            format!("it has only {found} of the {total} files named {stem}*.safetensors"),
        )),
        None => Ok(()),
    }
}

fn from_index(folder: &Path, name: &str) -> Result<Model> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a weight_map")]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let malformed = |reason: String| Failure::bad_input(&folder.join(name), reason);
    let file = read_small_file(folder, name)?;
    if file.head.starts_with(b"\xff\xfe") || file.head.starts_with(b"\xfe\xff") {
        return Err(malformed("it is UTF-16; save it as UTF-8".into()));
    }
    let json = file.head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file.head);
    let index: Index = serde_json::from_slice(json)
        .map_err(|error| malformed(format!("not a safetensors index: {error}")))?;
    if index.weight_map.is_empty() {
        return Err(malformed("its weight_map is empty".into()));
    }

    let mut by_file = BTreeMap::<&str, Vec<String>>::new();
    for (tensor, path) in &index.weight_map {
        let path = path.strip_prefix("./").unwrap_or(path);
        if !manifest::is_contained(path) {
            return Err(malformed(format!(
                "it places tensor {tensor:?} in {path:?}, which is not a file inside its folder"
            )));
        }
        by_file.entry(path).or_default().push(tensor.clone());
    }
    let shards = by_file.into_iter().map(|(path, indexed)| Shard {
        location: folder.join(path),
        path: path.into(),
        indexed,
    });
    Ok(Model { is_folder: true, shards: shards.collect(), small_files: vec![file] })
}

fn read_small_file(folder: &Path, name: &str) -> Result<ManifestFile> {
    let location = folder.join(name);
    let unreadable = |error| Failure::bad_input(&location, error);
    let metadata = fs::metadata(&location).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > SMALL_FILE_BYTES_MAX {
        let limit = units::size(SMALL_FILE_BYTES_MAX);
        return Err(Failure::bad_input(&location, format!("not a file of at most {limit}")));
    }
    let head = fs::read(&location).map_err(unreadable)?;
    Ok(ManifestFile { path: name.into(), is_safetensors: false, head })
}
