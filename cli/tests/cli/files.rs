//! Generates safetensors files, and reads them back with the reference implementation.

use std::collections::{BTreeMap, HashMap};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

pub type Spec<'a> = (&'a str, Dtype, &'a [usize]);
pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn payload(seed: u64, len_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; len_bytes];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn checkpoint(seed: u64, specs: &[Spec]) -> Vec<u8> {
    let payloads = specs.iter().zip(seed << 32..).map(|((_, dtype, shape), seed)| {
        payload(seed, shape.iter().product::<usize>() * dtype.bitsize() / 8)
    });
    let payloads: Vec<_> = payloads.collect();
    let views = specs
        .iter()
        .zip(&payloads)
        .map(|(&(name, dtype, shape), bytes)| (name, TensorView::new(dtype, shape.into(), bytes).unwrap()));
    safetensors::serialize(views, Some(HashMap::from([("format".into(), "pt".into())]))).unwrap()
}

pub fn small(seed: u64) -> Vec<u8> {
    checkpoint(
        seed,
        &[
            ("h.0.weight", Dtype::F32, &[300, 257]),
            ("h.0.bias", Dtype::BF16, &[257]),
            ("head", Dtype::I64, &[3, 2]),
        ],
    )
}

/// One tensor of 256 KiB for each character of `names`.
pub fn blocks(seed: u64, names: &str) -> Vec<u8> {
    let specs = names.split_inclusive(|_| true).map(|name| (name, Dtype::F32, &[256, 256][..]));
    checkpoint(seed, &specs.collect::<Vec<_>>())
}

/// A file with exactly this header, valid or not.
pub fn with_header(json: &str, data_bytes: usize) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes(), json.as_bytes(), &payload(0, data_bytes)].concat()
}

pub fn tensors(file: &[u8]) -> Tensors {
    let file = SafeTensors::deserialize(file).unwrap();
    let owned = |view: TensorView| (view.dtype(), view.shape().into(), view.data().into());
    file.iter().map(|(name, view)| (name.into(), owned(view))).collect()
}
