//! Tells which safetensors files of one folder `from_pretrained` loads, which it can load, and which are stale.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    path::Path,
};

use super::{config, tree::Folder};
use crate::{
    checkpoint::naming::WeightsName,
    failure::{Failure, Result},
};

/// Files that are loaded together: one, or the shards of an index. Paths are relative to the model's folder.
#[derive(Clone, Default)]
pub struct Group {
    pub index: Option<String>,
    /// Of two tensors with one name, that in the later file is loaded.
    pub files: Vec<String>,
    /// The tensors that the index lists.
    pub listed: Vec<String>,
}

impl Group {
    /// The file or index at `path`.
    pub fn at(root: &Path, path: &str) -> Result<Group> {
        if !path.ends_with(".json") {
            return Ok(Group { files: vec![path.into()], ..Group::default() });
        }
        let index = config::read_index(root, path)?;
        Ok(Group { index: Some(path.into()), files: index.shards, listed: index.tensors })
    }

    fn count_missing(&self, root: &Path) -> usize {
        self.files
            .iter()
            .filter(|file| !fs::metadata(root.join(file)).is_ok_and(|file| file.is_file()))
            .count()
    }
}

#[derive(Default)]
pub struct Weights {
    /// What is loaded by default. Some of its files may be missing.
    pub main: Option<Group>,
    /// Weights beside the main ones, such as an adapter, or a head in a file of its own.
    pub extras: Vec<Group>,
    /// What is loaded only on request, in place of the main weights.
    pub variants: Vec<Group>,
}

/// A single file, or an index.
struct Candidate {
    name: WeightsName,
    group: Result<Group>,
    missing: usize,
}

impl Candidate {
    fn whole(&self) -> Option<&Group> {
        self.group.as_ref().ok().filter(|_| self.missing == 0)
    }

    /// The lowest is loaded by default.
    fn rank(&self) -> impl Ord + use<> {
        let name = &self.name;
        (!name.is_standard(), name.is_adapter(), name.variant.clone(), name.is_index != name.index_wins())
    }
}

/// Fails only if the weights that are loaded by default cannot be.
pub fn choose(root: &Path, folder: &Folder) -> Result<Weights> {
    let names =
        folder.files.keys().filter_map(|name| Some((folder.path_of(name), WeightsName::parse(name)?)));
    let (numbered, unnumbered): (Vec<_>, Vec<_>) =
        names.filter(|(_, name)| name.is_safetensors).partition(|(_, name)| name.shards.is_some());
    let mut candidates = Vec::from_iter(unnumbered.into_iter().map(|(path, name)| {
        let group = Group::at(root, &path);
        Candidate { name, missing: group.as_ref().map_or(0, |group| group.count_missing(root)), group }
    }));
    let indexes = candidates.iter().filter(|candidate| candidate.name.is_index);
    let indexed: HashSet<_> =
        indexes.flat_map(|index| &index.group).flat_map(|group| group.files.clone()).collect();

    // Numbered shards beside an index or a single file of their stem are left from an earlier save.
    let stems: HashSet<_> = candidates.iter().map(|candidate| candidate.name.stem.clone()).collect();
    let mut series = BTreeMap::<_, Group>::new();
    for (path, name) in numbered {
        if !indexed.contains(&path) && !stems.contains(&name.stem) {
            series.entry((name.stem, name.variant, name.shards.unwrap_or(0))).or_default().files.push(path);
        }
    }

    candidates.retain(|Candidate { name, group, .. }| {
        name.is_index || name.is_standard() || group.iter().all(|single| !indexed.contains(&single.files[0]))
    });
    let mut is_stale =
        Vec::from_iter(candidates.iter().map(|index| is_stale(index, &candidates))).into_iter();
    candidates.retain(|_| is_stale.next() == Some(false));
    candidates.sort_by_key(Candidate::rank);

    let is_weights = |name: &&String| {
        WeightsName::parse(name).is_some_and(|name| name.is_safetensors && name.is_standard())
    };
    if let Some(name) = folder.unusable.iter().find(is_weights).filter(|_| candidates.is_empty()) {
        return Err(Failure::bad_input(
            &root.join(folder.path_of(name)),
            "a broken link, or not a regular file",
        ));
    }
    let main = match config::named_weights(root, &folder.path)? {
        Some(path) => Some(Group::at(root, &path)?),
        None => find_main(&candidates).map(|position| candidates.remove(position).group).transpose()?,
    };
    let mut weights = Weights { main, ..Weights::default() };
    for candidate in &candidates {
        let name = &candidate.name;
        // Mistral's repositories hold each model a second time, for a loader of their own.
        if weights.main.is_some() && name.stem == "consolidated" {
            continue;
        }
        let is_variant = name.is_standard() && !name.variant.is_empty();
        if is_variant { &mut weights.variants } else { &mut weights.extras }
            .extend(candidate.whole().cloned());
    }
    for ((stem, _, total), group) in series {
        let found = group.files.len();
        if found >= total {
            weights.extras.push(group);
        } else if weights.main.is_none() {
            let reason = format!("it has only {found} of the {total} files named {stem}*.safetensors");
            return Err(Failure::bad_input(&root.join(&folder.path), reason));
        }
    }
    Ok(weights)
}

/// Whether it is an index that a single file has superseded. One that lists that file is in use beside it.
fn is_stale(index: &Candidate, all: &[Candidate]) -> bool {
    if !index.name.is_index {
        return false;
    }
    let singles = all.iter().filter(|single| !single.name.is_index && single.name.matches(&index.name));
    singles.flat_map(|single| &single.group).any(|single| {
        index
            .whole()
            .is_none_or(|shards| !index.name.index_wins() && !shards.files.contains(&single.files[0]))
    })
}

/// The position of the weights that are loaded by default, among ranked candidates.
fn find_main(candidates: &[Candidate]) -> Option<usize> {
    let first = candidates.first()?;
    if !first.name.is_standard() {
        let mut indexes = (0..candidates.len()).filter(|&position| candidates[position].name.is_index);
        return indexes.next().filter(|_| indexes.next().is_none());
    }
    // A download of one variant has the indexes of all.
    let is_absent =
        |index: &Candidate| index.group.as_ref().is_ok_and(|group| index.missing == group.files.len());
    let present = candidates.iter().position(|other| other.name.stem == first.name.stem && !is_absent(other));
    Some(present.unwrap_or(0))
}
