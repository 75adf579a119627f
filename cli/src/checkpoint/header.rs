//! Reads and writes the head of a safetensors file: eight bytes of length, then that much JSON.
//!
//! Errors are phrases that follow a file's name.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt};

use safetensors::{Dtype, tensor::TensorInfo};
use serde_json::{Map, Value, json};
use tensorwire::{DType, limits::DIMS_MAX};

use super::dtype;

const LENGTH_BYTES: usize = 8;
/// The format's own limit.
const JSON_BYTES_MAX: u64 = 100_000_000;
const METADATA: &str = "__metadata__";

pub type Metadata = BTreeMap<String, String>;

#[derive(Debug, Clone)]
pub struct Entry {
    pub name: String,
    pub stored_dtype: Dtype,
    pub stored_shape: Vec<usize>,
    /// The dtype and shape of its key.
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub len_bytes: u64,
}

#[derive(Debug)]
pub struct Header {
    pub metadata: Metadata,
    /// In the order of their data, which follows the head without gaps.
    pub tensors: Vec<Entry>,
    pub data_bytes: u64,
}

/// Returns the file's head and its meaning, once the file's size agrees with it.
pub fn read(file: &File) -> Result<(Vec<u8>, Header), String> {
    let unreadable = |error| format!("cannot read it: {error}");
    let file_bytes = file.metadata().map_err(unreadable)?.len();
    let mut length = [0; LENGTH_BYTES];
    let Some(rest_bytes) = file_bytes.checked_sub(LENGTH_BYTES as u64) else {
        return Err(format!("truncated or not a safetensors file: it has only {file_bytes} bytes"));
    };
    file.read_exact_at(&mut length, 0).map_err(unreadable)?;
    let json_bytes = u64::from_le_bytes(length);
    if json_bytes > JSON_BYTES_MAX {
        return Err(format!("not a safetensors file: {}", guess_format(length)));
    }
    if json_bytes > rest_bytes {
        return Err(format!("truncated: its header takes {json_bytes} bytes, but only {rest_bytes} follow"));
    }
    let mut head = vec![0; LENGTH_BYTES + json_bytes as usize];
    file.read_exact_at(&mut head, 0).map_err(unreadable)?;
    let header = parse(&head)?;
    let (needed, present) = (header.data_bytes, rest_bytes - json_bytes);
    if needed > present {
        return Err(format!(
            "truncated: its tensors take {needed} bytes, but only {present} follow the header"
        ));
    }
    if needed < present {
        return Err(format!("malformed: {} bytes follow its last tensor", present - needed));
    }
    Ok((head, header))
}

/// Names the files that most often stand where a checkpoint should be.
fn guess_format(start: [u8; LENGTH_BYTES]) -> String {
    match &start {
        b"version " => "it is a Git LFS pointer; run `git lfs pull`".into(),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it looks like a zip or pickle file from torch.save; convert it first".into()
        }
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file".into(),
        [b'<', ..] => "it looks like a web page, perhaps from a failed download".into(),
        _ => format!(
            "its first bytes declare a header of {} bytes, and the limit is {JSON_BYTES_MAX}",
            u64::from_le_bytes(start)
        ),
    }
}

/// Checks tensor by tensor, because the errors of `safetensors::tensor::Metadata` name none.
pub fn parse(head: &[u8]) -> Result<Header, String> {
    let json = match head.split_first_chunk() {
        Some((&length, json)) if u64::from_le_bytes(length) == json.len() as u64 => json,
        _ => return Err("malformed: the header's length is wrong".into()),
    };
    let mut fields: Map<String, Value> = serde_json::from_slice(json)
        .map_err(|error| format!("malformed: the header is not a JSON object: {error}"))?;
    let metadata: Option<Metadata> =
        serde_json::from_value(fields.shift_remove(METADATA).unwrap_or_default())
            .map_err(|error| format!("malformed: {METADATA} must hold only strings: {error}"))?;

    let mut infos = Vec::with_capacity(fields.len());
    for (name, value) in fields {
        match serde_json::from_value::<TensorInfo>(value) {
            Ok(info) => infos.push((name, info)),
            Err(error) => return Err(format!("malformed: tensor {name:?}: {error}")),
        }
    }
    infos.sort_by_key(|(_, info)| info.data_offsets);

    let mut data_bytes = 0;
    let mut tensors = Vec::with_capacity(infos.len());
    for (name, info) in infos {
        let entry = check_tensor(&name, info, data_bytes)
            .map_err(|reason| format!("malformed: tensor {name:?} {reason}"))?;
        data_bytes += entry.len_bytes;
        tensors.push(entry);
    }
    Ok(Header { metadata: metadata.unwrap_or_default(), tensors, data_bytes })
}

fn check_tensor(name: &str, info: TensorInfo, offset: u64) -> Result<Entry, String> {
    let TensorInfo { dtype: stored_dtype, shape: stored_shape, data_offsets: (start, end) } = info;
    let described = || format!("{stored_dtype} {stored_shape:?}");
    if start as u64 != offset {
        return Err(format!("starts at byte {start}, but the data before it ends at {offset}"));
    }
    let bits = stored_shape.iter().try_fold(stored_dtype.bitsize(), |n, &by| n.checked_mul(by));
    let bits = bits.ok_or_else(|| format!("is {}, whose size overflows", described()))?;
    if !bits.is_multiple_of(8) {
        return Err(format!("is {}, which ends inside a byte", described()));
    }
    let len_bytes = bits / 8;
    if end.checked_sub(start) != Some(len_bytes) {
        return Err(format!(
            "is {}, or {len_bytes} bytes, but its data_offsets are [{start}, {end}]",
            described()
        ));
    }
    if stored_shape.len() > DIMS_MAX {
        return Err(format!("has {} dimensions, and the limit is {DIMS_MAX}", stored_shape.len()));
    }
    let (dtype, shape) = dtype::to_wire(stored_dtype, &stored_shape)
        .ok_or_else(|| format!("has the unsupported dtype {stored_dtype}"))?;
    let len_bytes = len_bytes as u64;
    Ok(Entry { name: name.into(), stored_dtype, stored_shape, dtype, shape, len_bytes })
}

/// The head of a file whose data is `tensors`, in that order.
pub fn write<'a>(
    metadata: &Metadata,
    tensors: impl IntoIterator<Item = &'a Entry>,
) -> Result<Vec<u8>, String> {
    let mut fields = Map::new();
    if !metadata.is_empty() {
        fields.insert(METADATA.into(), json!(metadata));
    }
    let mut start = 0u64;
    for Entry { name, stored_dtype, stored_shape, len_bytes, .. } in tensors {
        if name == METADATA {
            return Err(format!("safetensors forbids a tensor named {METADATA}"));
        }
        let end = start.checked_add(*len_bytes).ok_or("the tensors' total size overflows")?;
        let info = json!({"dtype": stored_dtype, "shape": stored_shape, "data_offsets": [start, end]});
        if fields.insert(name.clone(), info).is_some() {
            return Err(format!("two tensors would be named {name:?}"));
        }
        start = end;
    }
    let mut json = Value::Object(fields).to_string().into_bytes();
    // Readers that map the file expect aligned data.
    json.resize(json.len().next_multiple_of(8), b' ');
    let json_bytes = json.len() as u64;
    if json_bytes > JSON_BYTES_MAX {
        return Err(format!("its header would take {json_bytes} bytes, and the limit is {JSON_BYTES_MAX}"));
    }
    Ok([&json_bytes.to_le_bytes()[..], &json].concat())
}
