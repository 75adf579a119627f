//! Turns the selected tensors and `--output` into the files to write.

use std::{
    borrow::Cow,
    fs,
    path::{Path, PathBuf},
};

use super::select::{self, Selection, Wanted};
use crate::{
    checkpoint::{
        header::{self, Metadata},
        naming::WeightsName,
    },
    failure::{Exit, Result},
    terminal,
};

pub struct Layout<'a> {
    /// The file or folder that appears at the end.
    pub target: PathBuf,
    pub is_folder: bool,
    pub files: Vec<PlannedFile<'a>>,
}

pub struct PlannedFile<'a> {
    /// Relative to the target, if that is a folder.
    pub path: &'a str,
    pub head: Cow<'a, [u8]>,
    pub tensors: Cow<'a, [Wanted]>,
}

impl PlannedFile<'_> {
    pub fn len_bytes(&self) -> u64 {
        let sizes = self.tensors.iter().map(|tensor| tensor.entry.len_bytes);
        sizes.fold(self.head.len() as u64, u64::saturating_add)
    }
}

impl<'a> Layout<'a> {
    pub fn new(selection: &'a Selection, output: &Path) -> Result<Self> {
        let text = output.as_os_str().as_encoded_bytes();
        let names_folder = output.is_dir() || text.ends_with(b"/");
        if selection.is_folder && !names_folder && text.ends_with(b".safetensors") {
            let files = vec![merge(selection)?];
            return Ok(Layout { target: output.into(), is_folder: false, files });
        }
        let files = selection.files.iter().map(|file| PlannedFile {
            path: &file.path,
            head: Cow::from(&file.head),
            tensors: Cow::from(&file.tensors),
        });
        let files: Vec<_> = files.collect();
        Ok(if !selection.is_folder && output.is_dir() {
            check_not_overridden(output, files[0].path)?;
            Layout { target: output.join(files[0].path), is_folder: false, files }
        } else {
            Layout { target: output.into(), is_folder: selection.is_folder || names_folder, files }
        })
    }
}

/// Refuses to put a file beside the index of an older model, if loaders would take that instead.
fn check_not_overridden(folder: &Path, file: &str) -> Result<()> {
    let Some(name) = WeightsName::parse(file).filter(|name| name.index_wins() && name.shards.is_none())
    else {
        return Ok(());
    };
    let mut others = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let is_index = |other: WeightsName| other.is_index && other.is_safetensors && other.matches(&name);
    match others.find(|other| WeightsName::parse(&other.to_string_lossy()).is_some_and(is_index)) {
        None => Ok(()),
        Some(index) => Err(Exit::Other.because(format!(
            "cannot write {file}: {} would be loaded in its place; delete that, or name a new folder",
            folder.join(index).display()
        ))),
    }
}

/// One file with all the tensors of a folder.
fn merge(selection: &Selection) -> Result<PlannedFile<'_>> {
    const PATH: &str = "model.safetensors";
    let shards: Vec<_> =
        selection.files.iter().filter(|file| file.tensors.iter().any(|tensor| !tensor.is_part)).collect();
    if let [only] = shards[..]
        && !only.path.contains('/')
    {
        let (head, tensors) = (Cow::from(&only.head), Cow::from(&only.tensors));
        return Ok(PlannedFile { path: PATH, head, tensors });
    }
    let mut metadata = Metadata::new();
    for (name, value) in shards.iter().flat_map(|file| &file.metadata) {
        let kept = metadata.entry(name.clone()).or_insert_with(|| value.clone());
        if kept != value {
            let warning = format!("the files differ in metadata {name:?}; keeping {kept:?}");
            terminal::remark("warning", warning);
        }
    }
    let mut tensors: Vec<_> = selection.tensors().cloned().collect();
    select::align(&mut tensors);
    let head = header::write(&metadata, tensors.iter().map(|tensor| &tensor.entry))
        .map_err(|reason| Exit::Other.because(format!("cannot merge the files: {reason}")))?;
    Ok(PlannedFile { path: PATH, head: head.into(), tensors: tensors.into() })
}
