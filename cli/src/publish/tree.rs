//! Lists the visible files of a model's folder and its subfolders. Links are followed, but never in a loop.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use crate::failure::{Failure, Result};

/// Names in one subfolder of a model, with all that is below it.
const ENTRIES_MAX: usize = 10_000;

#[derive(Default)]
pub struct Folder {
    /// Relative to the model's folder: empty, or ending in a slash.
    pub path: String,
    /// Each file's name and size.
    pub files: BTreeMap<String, u64>,
    pub subfolders: Vec<String>,
    /// Broken links, pipes, names that are not UTF-8, and the like.
    pub unusable: Vec<String>,
}

impl Folder {
    pub fn read(root: &Path, path: String) -> Result<Folder> {
        let location = root.join(&path);
        let unreadable = |error| Failure::bad_input(&location, error);
        let mut folder = Folder { path, ..Folder::default() };
        for entry in fs::read_dir(&location).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with('.') || name == "__pycache__" {
                continue;
            }
            match fs::metadata(location.join(&name)) {
                Ok(file) if file.is_file() => drop(folder.files.insert(name, file.len())),
                Ok(file) if file.is_dir() => folder.subfolders.push(name),
                _ => folder.unusable.push(name),
            }
        }
        folder.subfolders.sort();
        Ok(folder)
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }
}

/// The subfolder `name` of `root`, and then all below it.
pub fn walk(root: &Path, name: &str) -> Result<Vec<Folder>> {
    let resolve = |path: &Path| fs::canonicalize(path).map_err(|error| Failure::bad_input(path, error));
    let (mut folders, mut entries) = (Vec::new(), 0);
    let mut pending: Vec<(String, Vec<PathBuf>)> = vec![(format!("{name}/"), vec![resolve(root)?])];
    while let Some((path, mut ancestors)) = pending.pop() {
        let real = resolve(&root.join(&path))?;
        if ancestors.iter().any(|ancestor| ancestor.starts_with(&real)) {
            continue;
        }
        ancestors.push(real);
        let folder = Folder::read(root, path)?;
        entries += folder.files.len() + folder.subfolders.len() + folder.unusable.len();
        if entries > ENTRIES_MAX {
            return Err(Failure::bad_input(
                &root.join(name),
                format!("it has more than {ENTRIES_MAX} files"),
            ));
        }
        let below = folder.subfolders.iter().rev();
        pending.extend(below.map(|name| (folder.path_of(name) + "/", ancestors.clone())));
        folders.push(folder);
    }
    Ok(folders)
}
