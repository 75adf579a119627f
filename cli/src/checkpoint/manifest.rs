//! The manifest: everything in a checkpoint that is not tensor data, offered as one extra key.
//!
//! That key lies outside the checkpoint's prefix, so listing the prefix shows only tensors. It is
//! published last, so whoever sees it can see every tensor. Each tensor carries a [`Mark`] as its
//! `meta`, by which a fetch tells an unfinished checkpoint from the keys of a program.
//!
//! Bytes that are too many for the manifest, and are no tensor of the model, are *parts*: marked keys
//! that likewise lie outside the prefix.

use std::{
    collections::BTreeSet,
    path::{Component, Path},
};

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use tensorwire::{DType, Peer, Stat};

use super::header::{self, Entry, Metadata};
use crate::failure::{Exit, Failure, Result};

pub const RESERVED_PREFIX: &str = ".tensorwire/";
const MANIFESTS: &str = ".tensorwire/manifest/";
const PARTS: &str = ".tensorwire/part/";
/// Both ends hold the manifest in memory.
pub const BYTES_MAX: u64 = 512 << 20;
const PART_BYTES: u64 = 4 << 20;
/// Begins every mark. The number changes with the encoding of marks or manifests.
const FORMAT: &str = "checkpoint/2";

pub fn is_reserved(key: &str) -> bool {
    key.starts_with(RESERVED_PREFIX)
}

/// The key of the manifest of the checkpoint at `prefix`.
pub fn key(prefix: &str) -> String {
    format!("{MANIFESTS}{prefix}")
}

/// What the keys of its parts begin with.
pub fn parts_prefix(prefix: &str) -> String {
    format!("{PARTS}{prefix}#")
}

/// For the key of a manifest or a part, the rest of it, which begins with its checkpoint's prefix.
pub fn strip_reserved(key: &str) -> Option<&str> {
    key.strip_prefix(MANIFESTS).or_else(|| key.strip_prefix(PARTS))
}

/// The manifests and parts of the checkpoints whose prefix begins with `prefix`.
pub fn list_reserved(peer: &Peer, prefix: &str) -> Result<Vec<Stat>> {
    Ok([peer.list(&key(prefix))?, peer.list(&format!("{PARTS}{prefix}"))?].concat())
}

/// Whether `path` stays inside the folder that it is joined to.
pub fn is_contained(path: &str) -> bool {
    !path.contains('\0')
        && path
            .split('/')
            .all(|part| matches!(Path::new(part).components().next(), Some(Component::Normal(_))))
}

/// Identifies one run of `publish` or `put`, even where a later run reuses its prefix and version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark {
    pub publisher: u64,
    pub prefix_bytes: usize,
    /// Whether its keys stay until they are deleted.
    pub is_lasting: bool,
}

impl Mark {
    /// Among the keys under `prefix`, the `meta` of those of a checkpoint at exactly that prefix begins so.
    pub fn meta_start(prefix: &str) -> Vec<u8> {
        format!("{FORMAT} {} ", prefix.len()).into_bytes()
    }

    pub fn to_meta(self) -> Vec<u8> {
        format!("{FORMAT} {} {:016x} {}", self.prefix_bytes, self.publisher, self.is_lasting).into_bytes()
    }

    pub fn from_meta(meta: &[u8]) -> Option<Mark> {
        let mut fields = str::from_utf8(meta).ok()?.strip_prefix(FORMAT)?.strip_prefix(' ')?.split(' ');
        Some(Mark {
            prefix_bytes: fields.next()?.parse().ok()?,
            publisher: u64::from_str_radix(fields.next()?, 16).ok()?,
            is_lasting: fields.next()?.parse().ok()?,
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub mark: Mark,
    /// False for a single safetensors file.
    pub is_folder: bool,
    pub files: Vec<ManifestFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ManifestFile {
    /// Relative to the folder.
    pub path: String,
    /// The file up to its body.
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
    pub body: Body,
}

/// The bytes of a file that travel as keys.
#[derive(Debug, Serialize, Deserialize)]
pub enum Body {
    Empty,
    /// The head is a safetensors header. A tensor's key is the prefix, `scope` and its name, unless a
    /// tensor of another file has that key: then it is `shadowed`, and is a part.
    Tensors {
        scope: String,
        shadowed: BTreeSet<String>,
    },
    /// The size of each.
    Parts(Vec<u64>),
}

impl Body {
    pub fn parts(len_bytes: u64) -> Body {
        let starts = (0..len_bytes).step_by(PART_BYTES as usize);
        Body::Parts(starts.map(|start| PART_BYTES.min(len_bytes - start)).collect())
    }
}

/// One key of a file's body.
pub struct Segment {
    pub key: String,
    /// A tensor is named by its key, without the prefix.
    pub entry: Entry,
    pub is_part: bool,
}

impl ManifestFile {
    /// Its metadata, and its body in order. `position` is its place in the manifest.
    pub fn segments(&self, prefix: &str, position: usize) -> Result<(Metadata, Vec<Segment>)> {
        let parts = parts_prefix(prefix);
        let part = |number: usize, entry| Segment {
            key: format!("{parts}{position}.{number}"),
            entry,
            is_part: true,
        };
        match &self.body {
            Body::Empty => Ok(Default::default()),
            Body::Tensors { scope, shadowed } => {
                let header = header::parse(&self.head)
                    .map_err(|reason| Failure::bad_input(self.path.as_ref(), reason))?;
                let segments = header.tensors.into_iter().enumerate().map(|(number, mut entry)| {
                    if shadowed.contains(&entry.name) {
                        return part(number, entry);
                    }
                    entry.name.insert_str(0, scope);
                    Segment { key: format!("{prefix}{}", entry.name), entry, is_part: false }
                });
                Ok((header.metadata, segments.collect()))
            }
            Body::Parts(sizes) => {
                let bytes = |len_bytes: u64| Entry {
                    name: String::new(),
                    stored_dtype: Dtype::U8,
                    stored_shape: vec![len_bytes as usize],
                    dtype: DType::U8,
                    shape: vec![len_bytes],
                    len_bytes,
                };
                let segments =
                    sizes.iter().enumerate().map(|(number, &len_bytes)| part(number, bytes(len_bytes)));
                Ok((Metadata::new(), segments.collect()))
            }
        }
    }
}

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = postcard::to_stdvec(self).expect("a manifest holds only plain data");
        if bytes.len() as u64 > BYTES_MAX {
            return Err(Exit::BadInput.because(format!(
                "the headers and small files take {} bytes, and the limit is {BYTES_MAX}",
                bytes.len()
            )));
        }
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Manifest> {
        let malformed = |reason| Exit::BadInput.because(format!("the manifest is malformed: {reason}"));
        let manifest: Manifest = postcard::from_bytes(bytes).map_err(|error| malformed(error.to_string()))?;
        if let Some(file) = manifest.files.iter().find(|file| !is_contained(&file.path)) {
            return Err(malformed(format!("{:?} lies outside the folder", file.path)));
        }
        if !manifest.is_folder && manifest.files.len() != 1 {
            return Err(malformed(format!("it has {} files, not one", manifest.files.len())));
        }
        Ok(manifest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_whose_file_lies_outside_the_folder_is_refused() {
        let decode = |path: &str| {
            let file = ManifestFile { path: path.into(), head: vec![], body: Body::Empty };
            let mark = Mark { publisher: 1, prefix_bytes: 0, is_lasting: true };
            let manifest = Manifest { mark, is_folder: true, files: vec![file] };
            Manifest::decode(&manifest.encode().unwrap())
        };
        for path in ["a", "a/b.json", "..a", ".a"] {
            assert_eq!(decode(path).unwrap().files[0].path, path);
        }
        for path in ["", ".", "..", "../a", "a/../../b", "/a", "a/", "a//b", "a\0"] {
            assert_eq!(decode(path).unwrap_err().exit, Exit::BadInput, "{path:?}");
        }
    }
}
