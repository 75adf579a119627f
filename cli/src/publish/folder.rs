//! Gathers the files of a model, given a safetensors file, a folder or an index, and says how each travels.
//!
//! The tensors that `from_pretrained` loads by default get keys under the prefix. Other weights that it
//! could load, and whatever else it may need, travel as plain bytes. Stale weights stay behind.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use super::{
    config,
    source::{self, Opened},
    tree::{self, Folder},
    weights::{self, Group, Weights},
};
use crate::{
    checkpoint::{
        manifest::{Body, ManifestFile},
        naming::WeightsName,
    },
    failure::{Failure, Result},
    terminal, units,
};

/// Files up to this size travel whatever they are, inside the manifest while that has room.
const SMALL_FILE_BYTES_MAX: u64 = 64 << 20;
const SMALL_FILES_BYTES_MAX: u64 = 256 << 20;
/// Configuration and tokenizer travel at any size.
const NEEDED_ENDINGS: [&str; 9] =
    [".json", ".txt", ".model", ".tiktoken", ".jinja", ".spm", ".vocab", ".bpe", ".codes"];
/// The n-gram model of a speech recogniser also travels at any size.
const NEEDED_FOLDER: &str = "language_model/";
/// Endings of files with the same model again, for another framework.
const OTHER_FORMATS: [&str; 7] = [".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite"];
/// How many of the files that stay behind are named.
const NAMED_MAX: usize = 10;

pub struct Model {
    pub is_folder: bool,
    pub files: Vec<ModelFile>,
}

pub struct ModelFile {
    pub description: ManifestFile,
    /// None if the description holds all of it.
    pub opened: Option<Opened>,
}

/// A safetensors file whose header has been read.
struct Shard {
    path: String,
    opened: Opened,
    head: Vec<u8>,
    names: Vec<String>,
}

pub fn find(path: &Path) -> Result<Model> {
    let metadata = fs::metadata(path).map_err(|error| Failure::bad_input(path, error))?;
    if metadata.is_dir() {
        let mut collector = Collector { root: path.into(), ..Collector::default() };
        let outcome = collector.add_tree();
        collector.report_left_out();
        return outcome.map(|()| Model { is_folder: true, files: collector.files });
    }
    // Links stay unresolved: in a Hugging Face cache they lead to blobs with no names or siblings.
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut collector = Collector { root: path.parent().unwrap_or(path).into(), ..Collector::default() };
    let group = Group::at(&collector.root, &name)?;
    let is_folder = group.index.is_some();
    if is_folder {
        collector.add_tensors("", &group, collector.open_shards(&group)?)?;
    } else {
        collector.add_shard("", Shard::open(path, name)?);
    }
    Ok(Model { is_folder, files: collector.files })
}

impl Shard {
    fn open(location: &Path, path: String) -> Result<Shard> {
        let opened = source::open(location)?;
        let (head, header) = opened.read_header()?;
        Ok(Shard {
            path,
            opened,
            head,
            names: header.tensors.into_iter().map(|tensor| tensor.name).collect(),
        })
    }
}

#[derive(Default)]
struct Collector {
    root: PathBuf,
    files: Vec<ModelFile>,
    paths: HashSet<String>,
    /// The keys of its tensors, without the prefix.
    names: HashSet<String>,
    small_files_bytes: u64,
    /// Every visible file, whether it travels or not.
    seen: BTreeSet<String>,
}

impl Collector {
    fn add_tree(&mut self) -> Result<()> {
        let top = Folder::read(&self.root, String::new())?;
        let components = config::components(&self.root);
        let weights = weights::choose(&self.root, &top);
        // Without a list of its components, a model lies either at the top or in all its subfolders.
        let is_spread = components.is_empty()
            && weights.as_ref().is_ok_and(|weights| weights.main.is_none() && weights.extras.is_empty());
        self.add_weights(&top, weights?, components.is_empty())?;
        self.add_other_files(&top, true)?;

        for name in &top.subfolders {
            let is_loaded = is_spread || components.contains(name);
            let folders = tolerate(tree::walk(&self.root, name), !components.contains(name))?;
            for folder in folders.unwrap_or_default() {
                let added = weights::choose(&self.root, &folder).and_then(|weights| match is_loaded {
                    true => self.add_weights(&folder, weights, true),
                    false => {
                        let mut groups = weights.main.iter().chain(&weights.extras).chain(&weights.variants);
                        groups.try_for_each(|group| self.add_as_bytes(group))
                    }
                });
                tolerate(added, !is_loaded)?;
                self.add_other_files(&folder, is_loaded)?;
            }
        }
        match self.files.iter().any(|file| matches!(file.description.body, Body::Tensors { .. })) {
            true => Ok(()),
            false => Err(Failure::bad_input(&self.root, "it has no .safetensors file that can be loaded")),
        }
    }

    /// With `is_model`, a folder that has no main weights is taken for one model in several files.
    fn add_weights(&mut self, folder: &Folder, weights: Weights, is_model: bool) -> Result<()> {
        let is_strict = is_model && weights.main.is_none();
        let mut homes = HashMap::new();
        if let Some(main) = &weights.main {
            let shards = self.open_shards(main)?;
            homes.extend(shards.iter().flat_map(|shard| &shard.names).map(|name| (name.clone(), None)));
            self.add_tensors(&folder.path, main, shards)?;
        }

        // Extras get keys too, unless that would leave it to chance whose tensor a key names.
        let (mut extras, mut clashing) = (Vec::new(), HashSet::new());
        for (position, group) in weights.extras.iter().enumerate() {
            let shards = match self.open_shards(group) {
                Err(failure) if is_strict => return Err(failure),
                shards => shards.ok(),
            };
            for (shard, name) in
                shards.iter().flatten().flat_map(|s| s.names.iter().map(move |name| (s, name)))
            {
                match *homes.entry(name.clone()).or_insert(Some(position)) {
                    Some(first) if first == position => {}
                    Some(first) if is_strict => {
                        let other = &weights.extras[first].files[0];
                        let reason = format!(
                            "tensor {name:?} is also in {other}, and no model.safetensors or index says \
                             which to load; name one file"
                        );
                        return Err(Failure::bad_input(&self.root.join(&shard.path), reason));
                    }
                    first => clashing.extend(first.into_iter().chain([position])),
                }
            }
            extras.push(shards);
        }
        for (position, (group, shards)) in weights.extras.iter().zip(extras).enumerate() {
            match shards.filter(|_| !clashing.contains(&position)) {
                Some(shards) => self.add_tensors(&folder.path, group, shards)?,
                None => drop(tolerate(self.add_as_bytes(group), true)?),
            }
        }
        weights.variants.iter().try_for_each(|group| tolerate(self.add_as_bytes(group), true).map(drop))
    }

    /// Opens the group's files that are not yet among those to send.
    fn open_shards(&self, group: &Group) -> Result<Vec<Shard>> {
        let paths = group.files.iter().filter(|path| !self.paths.contains(*path));
        paths.map(|path| Shard::open(&self.root.join(path), path.clone())).collect()
    }

    fn add_tensors(&mut self, scope: &str, group: &Group, shards: Vec<Shard>) -> Result<()> {
        // The tensor that is loaded last gets the key.
        let start = self.files.len();
        shards.into_iter().rev().for_each(|shard| self.add_shard(scope, shard));
        self.files[start..].reverse();
        let Some(index) = &group.index else { return Ok(()) };
        let mut missing = group.listed.iter().filter(|name| !self.names.contains(&format!("{scope}{name}")));
        if let Some(first) = missing.next() {
            let count = units::count(1 + missing.count(), "tensor");
            terminal::remark(
                "warning",
                format!("{index} lists {count} that its files lack, such as {first:?}"),
            );
        }
        self.add_file(index)
    }

    fn add_shard(&mut self, scope: &str, Shard { path, opened, head, names }: Shard) {
        if self.paths.insert(path.clone()) {
            let shadowed = names.into_iter().filter(|name| !self.names.insert(format!("{scope}{name}")));
            let body = Body::Tensors { scope: scope.into(), shadowed: shadowed.collect() };
            self.files
                .push(ModelFile { description: ManifestFile { path, head, body }, opened: Some(opened) });
        }
    }

    /// All of the group, or nothing.
    fn add_as_bytes(&mut self, group: &Group) -> Result<()> {
        let opened = group.files.iter().map(|path| source::open(&self.root.join(path)));
        for (path, opened) in group.files.iter().zip(opened.collect::<Result<Vec<_>>>()?) {
            self.add_parts(path, opened);
        }
        group.index.iter().try_for_each(|index| self.add_file(index))
    }

    fn add_parts(&mut self, path: &str, opened: Opened) {
        if self.paths.insert(path.into()) {
            let description =
                ManifestFile { path: path.into(), head: vec![], body: Body::parts(opened.len_bytes()) };
            self.files.push(ModelFile { description, opened: Some(opened) });
        }
    }

    /// A small file is read at once, so that it may change while the model is served.
    fn add_file(&mut self, path: &str) -> Result<()> {
        let location = self.root.join(path);
        let unreadable = |error| Failure::bad_input(&location, error);
        let len_bytes = fs::metadata(&location).map_err(unreadable)?.len();
        if len_bytes > SMALL_FILE_BYTES_MAX.min(SMALL_FILES_BYTES_MAX.saturating_sub(self.small_files_bytes))
        {
            self.add_parts(path, source::open(&location)?);
        } else if !self.paths.contains(path) {
            let head = fs::read(&location).map_err(unreadable)?;
            self.paths.insert(path.into());
            self.small_files_bytes += len_bytes;
            let description = ManifestFile { path: path.into(), head, body: Body::Empty };
            self.files.push(ModelFile { description, opened: None });
        }
        Ok(())
    }

    /// Adds what is not safetensors, after those have been added.
    fn add_other_files(&mut self, folder: &Folder, is_loaded: bool) -> Result<()> {
        self.seen.extend(folder.files.keys().chain(&folder.unusable).map(|name| folder.path_of(name)));
        let added = folder.files.keys().filter(|name| self.paths.contains(&folder.path_of(name)));
        let added: Vec<_> = added.filter_map(|name| WeightsName::parse(name)).collect();
        for (name, &len_bytes) in &folder.files {
            let is_needed = match WeightsName::parse(name) {
                // Loaders fall back on the files of `torch.save`.
                Some(name) if !name.is_safetensors && !added.iter().any(|twin| twin.matches(&name)) => true,
                Some(_) => continue,
                None if has_ending(name.trim_end_matches(".index.json"), &OTHER_FORMATS) => continue,
                None => has_ending(name, &NEEDED_ENDINGS) || folder.path.ends_with(NEEDED_FOLDER),
            };
            if is_needed || len_bytes <= SMALL_FILE_BYTES_MAX {
                tolerate(self.add_file(&folder.path_of(name)), !(is_needed && is_loaded))?;
            }
        }
        Ok(())
    }

    fn report_left_out(&self) {
        let mut left_out = self.seen.iter().filter(|path| !self.paths.contains(*path)).map(String::as_str);
        let named: Vec<_> = left_out.by_ref().take(NAMED_MAX).collect();
        if !named.is_empty() {
            let more = if left_out.next().is_some() { ", ..." } else { "" };
            terminal::remark("note", format!("not published: {}{more}", named.join(", ")));
        }
    }
}

fn has_ending(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.ends_with(ending))
}

/// What the model loads without is left out if it is broken.
fn tolerate<T>(result: Result<T>, is_optional: bool) -> Result<Option<T>> {
    match result {
        Err(failure) if is_optional => {
            terminal::remark("note", format!("not published: {failure}"));
            Ok(None)
        }
        result => result.map(Some),
    }
}
