//! What the name of a weights file says to transformers, diffusers and peft.

/// The stems that those libraries look for, each with that of its twin from `torch.save`.
const STEMS: [(&str, &str); 3] = [
    ("model", "pytorch_model"),
    ("diffusion_pytorch_model", "diffusion_pytorch_model"),
    ("adapter_model", "adapter_model"),
];

/// Such as `model.fp16-00001-of-00002.safetensors`, or `model.safetensors.index.fp16.json`.
#[derive(Debug, PartialEq, Eq)]
pub struct WeightsName {
    /// For a file from `torch.save`, that of its safetensors twin.
    pub stem: String,
    /// Empty for the weights that are loaded by default.
    pub variant: String,
    pub is_safetensors: bool,
    pub is_index: bool,
    /// For a numbered shard, how many there should be.
    pub shards: Option<usize>,
}

impl WeightsName {
    /// None for any file but safetensors, their twins, and the indexes of either.
    pub fn parse(name: &str) -> Option<WeightsName> {
        let (name, shards) = match without_number(name) {
            Some((name, shards)) => (name, Some(shards)),
            None => (name.to_owned(), None),
        };
        let (stem, endings) = name.split_once('.')?;
        let endings: Vec<_> = endings.split('.').collect();
        let is_index = endings.contains(&"index") && endings.ends_with(&["json"]);
        let has_format =
            |format| if is_index { endings.contains(&format) } else { endings.ends_with(&[format]) };
        let is_safetensors = has_format("safetensors");
        let twin = || STEMS.iter().find(|stems| stems.1 == stem && has_format("bin")).map(|stems| stems.0);
        let stem = if is_safetensors { stem } else { twin()? }.to_owned();
        let variant =
            endings.into_iter().filter(|&part| !matches!(part, "safetensors" | "bin" | "index" | "json"));
        Some(WeightsName {
            stem,
            variant: Vec::from_iter(variant).join("."),
            is_safetensors,
            is_index,
            shards,
        })
    }

    pub fn is_standard(&self) -> bool {
        STEMS.iter().any(|stems| stems.0 == self.stem)
    }

    pub fn is_adapter(&self) -> bool {
        self.stem == "adapter_model"
    }

    /// Whether both stand for the same weights.
    pub fn matches(&self, other: &WeightsName) -> bool {
        self.stem == other.stem && self.variant == other.variant
    }

    /// Where there are both, transformers loads the single file, and diffusers the index.
    pub fn index_wins(&self) -> bool {
        self.stem != "model"
    }
}

/// The name without its `-00001-of-00002`, and that total.
fn without_number(name: &str) -> Option<(String, usize)> {
    let (before, after) = name.rsplit_once("-of-")?;
    let (start, end) =
        (before.trim_end_matches(char::is_numeric), after.trim_start_matches(char::is_numeric));
    let total = after[..after.len() - end.len()].parse().ok().filter(|_| start != before)?;
    Some((format!("{}{end}", start.trim_end_matches('-')), total))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_stem_variant_and_kind() {
        for (name, expected) in [
            ("model.safetensors", ("model", "", true, false, None)),
            ("model.fp16-00001-of-00002.safetensors", ("model", "fp16", true, false, Some(2))),
            ("model-00001-of-00002.fp16.safetensors", ("model", "fp16", true, false, Some(2))),
            ("model.safetensors-00001-of-00014.safetensors", ("model", "", true, false, Some(14))),
            ("model.safetensors.index.fp16.json", ("model", "fp16", true, true, None)),
            ("model.safetensors.fp16.index.json", ("model", "fp16", true, true, None)),
            ("pytorch_model.bin.index.json", ("model", "", false, true, None)),
            ("mixture-of-8.safetensors", ("mixture-of-8", "", true, false, None)),
        ] {
            let WeightsName { stem, variant, is_safetensors, is_index, shards } =
                WeightsName::parse(name).unwrap();
            assert_eq!((&*stem, &*variant, is_safetensors, is_index, shards), expected, "{name}");
        }
        for name in ["config.json", "training_args.bin", "model.safetensors.bak", "safetensors"] {
            assert_eq!(WeightsName::parse(name), None, "{name}");
        }
    }
}
