//! Reads the JSON files that say where a model's weights are.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    checkpoint::manifest,
    failure::{Failure, Result},
    units,
};

/// Each is parsed in memory. An index of a million tensors takes about 100 MB.
const JSON_BYTES_MAX: u64 = 256 << 20;

pub struct Index {
    /// Relative to the model's folder, in the order in which loaders read them.
    pub shards: Vec<String>,
    pub tensors: Vec<String>,
}

/// The index at `path` in the model's folder `root`.
pub fn read_index(root: &Path, path: &str) -> Result<Index> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a weight_map")]
    struct Fields {
        weight_map: BTreeMap<String, String>,
    }

    let location = root.join(path);
    let malformed = |reason| Failure::bad_input(&location, reason);
    let Fields { weight_map } =
        read_json(&location).map_err(|reason| malformed(format!("not a safetensors index: {reason}")))?;
    if weight_map.is_empty() {
        return Err(malformed("its weight_map is empty".into()));
    }
    let files: BTreeMap<_, _> = weight_map.iter().map(|(tensor, file)| (file, tensor)).collect();
    let shards = files.into_iter().map(|(file, tensor)| {
        resolve(path, file).ok_or_else(|| {
            malformed(format!(
                "it places tensor {tensor:?} in {file:?}, which is not a file inside its folder"
            ))
        })
    });
    Ok(Index { shards: shards.collect::<Result<_>>()?, tensors: weight_map.into_keys().collect() })
}

/// The file or index that a transformers configuration names in place of the usual ones.
pub fn named_weights(root: &Path, folder: &str) -> Result<Option<String>> {
    let path = format!("{folder}config.json");
    let config: Value = read_json(&root.join(&path)).unwrap_or_default();
    let named = config["transformers_weights"].as_str().filter(|name| name.contains(".safetensors"));
    let outside = |name| {
        Failure::bad_input(&root.join(&path), format!("transformers_weights is {name:?}, outside its folder"))
    };
    named.map(|name| resolve(&path, name).ok_or_else(|| outside(name))).transpose()
}

/// The subfolders that a diffusers pipeline or a sentence-transformers model is loaded from.
pub fn components(root: &Path) -> BTreeSet<String> {
    let pipeline: BTreeMap<String, Value> = read_json(&root.join("model_index.json")).unwrap_or_default();
    let modules: Vec<Value> = read_json(&root.join("modules.json")).unwrap_or_default();
    let pipeline = pipeline.iter().filter(|(_, class)| class[0].is_string()).map(|(name, _)| name.as_str());
    let modules = modules.iter().filter_map(|module| module["path"].as_str()?.split('/').next());
    pipeline.chain(modules).filter(|name| !name.is_empty()).map(String::from).collect()
}

/// The path of a file that `referrer` names, unless it lies outside the model's folder.
fn resolve(referrer: &str, file: &str) -> Option<String> {
    let mut parts: Vec<_> = referrer.split('/').collect();
    parts.pop();
    let mut named = file.split('/').filter(|part| !matches!(*part, "" | ".")).peekable();
    while named.next_if_eq(&"..").is_some() {
        parts.pop()?;
    }
    parts.extend(named);
    Some(parts.join("/")).filter(|path| !file.starts_with('/') && manifest::is_contained(path))
}

fn read_json<T: DeserializeOwned>(location: &Path) -> std::result::Result<T, String> {
    let metadata = fs::metadata(location).map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > JSON_BYTES_MAX {
        return Err(format!("not a file of at most {}", units::size(JSON_BYTES_MAX)));
    }
    let text = fs::read_to_string(location).map_err(|error| error.to_string())?;
    serde_json::from_str(&without_non_finite(text.trim_start_matches('\u{feff}')))
        .map_err(|error| error.to_string())
}

/// Python writes and reads `NaN` and `Infinity`, which JSON lacks. No number matters here.
fn without_non_finite(text: &str) -> String {
    let mut is_escaped = false;
    let pieces = text.split_inclusive(|c| {
        let is_quote = c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_quote
    });
    let outside_strings = |piece: &str| piece.replace("NaN", "0.0").replace("Infinity", "0.000000");
    pieces
        .enumerate()
        .map(|(index, piece)| if index % 2 == 0 { outside_strings(piece) } else { piece.into() })
        .collect()
}
