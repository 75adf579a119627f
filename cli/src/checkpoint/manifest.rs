//! The manifest: everything in a checkpoint that is not tensor data, offered as one extra key.
//!
//! That key lies outside the checkpoint's prefix, so listing the prefix shows only tensors. It is
//! published last, so whoever sees it can see every tensor. Each tensor carries a [`Mark`] as its
//! `meta`, by which a fetch tells an unfinished checkpoint from the keys of a program.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Result};

pub const RESERVED_PREFIX: &str = ".tensorwire/";
/// Both ends hold the manifest in memory.
pub const BYTES_MAX: u64 = 512 << 20;
/// Begins every mark. The number changes with the encoding of marks or manifests.
const FORMAT: &str = "checkpoint/1";

pub fn is_reserved(key: &str) -> bool {
    key.starts_with(RESERVED_PREFIX)
}

/// The key of the manifest of the checkpoint at `prefix`.
pub fn key(prefix: &str) -> String {
    format!("{RESERVED_PREFIX}manifest/{prefix}")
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
}

impl Mark {
    pub fn to_meta(self) -> Vec<u8> {
        format!("{FORMAT} {:016x} {}", self.publisher, self.prefix_bytes).into_bytes()
    }

    pub fn from_meta(meta: &[u8]) -> Option<Mark> {
        let fields = str::from_utf8(meta).ok()?.strip_prefix(FORMAT)?.strip_prefix(' ')?;
        let (publisher, prefix_bytes) = fields.split_once(' ')?;
        Some(Mark {
            publisher: u64::from_str_radix(publisher, 16).ok()?,
            prefix_bytes: prefix_bytes.parse().ok()?,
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
    /// False for the index, a configuration and the like.
    pub is_safetensors: bool,
    /// The file up to its tensor data, which for other files is all of it.
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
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
            let file = ManifestFile { path: path.into(), is_safetensors: false, head: vec![] };
            let mark = Mark { publisher: 1, prefix_bytes: 0 };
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
