//! The labels and resources that a node has without being told.
//!
//! Devices are counted by their device files, which a container has only for those that it may use.
//! That loads no driver, and so costs no time and no device memory.

use std::fs;
use std::path::Path;

use crate::error::{Result, ensure};
use crate::placement::{BUILT_IN_PREFIX, HOST_LABEL, Labels, NODE_ID_LABEL, Resources};
use crate::wire::directory::NodeInfo;

/// The label that counts a kind of device, its resource if it has one, and its files without their number.
const DEVICES: [(&str, Option<&str>, &str, &str); 3] = [
    ("tensorwire/gpus", Some("gpu"), "dev", "nvidia"),
    ("tensorwire/npus", Some("npu"), "dev", "davinci"),
    ("tensorwire/rdma-nics", None, "dev/infiniband", "uverbs"),
];
const GPU_MODEL_LABEL: &str = "tensorwire/gpu-model";

/// Adds what is built in to the given labels and resources. `root` is `/`.
pub(super) fn describe(
    node: &mut NodeInfo,
    labels: &Labels,
    resources: &Resources,
    root: &Path,
) -> Result<()> {
    let mut all = vec![(NODE_ID_LABEL, node.id.to_string()), (HOST_LABEL, node.host.clone())];
    let mut found = vec![("cpu", crate::os::thread::cores() as f64)];
    for (label, resource, folder, stem) in DEVICES {
        let count = count_numbered(&root.join(folder), stem);
        if count > 0 {
            all.push((label, count.to_string()));
            found.extend(resource.map(|name| (name, count as f64)));
        }
    }
    if found.iter().any(|(name, _)| *name == "gpu") {
        all.extend(gpu_model(root).map(|model| (GPU_MODEL_LABEL, model)));
    }
    for (key, value) in labels.iter() {
        ensure!(
            !key.starts_with(BUILT_IN_PREFIX),
            InvalidArgument,
            "label {key:?} cannot be set: keys under {BUILT_IN_PREFIX} are built in"
        );
        all.push((key, value.to_owned()));
    }
    found.retain(|(name, _)| resources.iter().all(|(given, _)| given != *name));
    (node.labels, node.resources) =
        (Labels::new(all)?, Resources::new(found.into_iter().chain(resources.iter()))?);
    Ok(())
}

fn count_numbered(folder: &Path, stem: &str) -> usize {
    let is_numbered =
        |name: &str| name.strip_prefix(stem).is_some_and(|number| number.parse::<u32>().is_ok());
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_numbered)).count()
}

/// The model that all GPUs of the machine share, spelled so that a selector needs no quotes.
fn gpu_model(root: &Path) -> Option<String> {
    let mut models = fs::read_dir(root.join("proc/driver/nvidia/gpus")).ok()?.flatten().filter_map(|gpu| {
        let text = fs::read_to_string(gpu.path().join("information")).ok()?;
        let model = text.lines().find_map(|line| line.strip_prefix("Model:"))?;
        let words = model.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        Some(words.collect::<Vec<_>>().join("-"))
    });
    models.next().filter(|first| models.all(|model| model == *first))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::NodeId;

    #[test]
    fn devices_are_counted_by_their_files_and_given_resources_win() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            "nvidia0",
            "nvidia3",
            "nvidiactl",
            "nvidia-uvm",
            "davinci7",
            "davinci_manager",
            "infiniband/uverbs0",
        ];
        let information = "proc/driver/nvidia/gpus/0000:17:00.0/information";
        for file in files.map(|name| format!("dev/{name}")).into_iter().chain([information.into()]) {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "Model: \t\t NVIDIA H100 80GB HBM3\nIRQ: 16\n").unwrap();
        }
        let mut node = NodeInfo::new(NodeId(10), String::new(), "box".into());
        describe(&mut node, &"zone=a".parse().unwrap(), &"cpu=3,npu=0".parse().unwrap(), root.path())
            .unwrap();
        assert_eq!(
            node.labels.to_string(),
            "tensorwire/gpu-model=NVIDIA-H100-80GB-HBM3,tensorwire/gpus=2,tensorwire/host=box,\
             tensorwire/node-id=000000000000000a,tensorwire/npus=1,tensorwire/rdma-nics=1,zone=a"
        );
        assert_eq!(node.resources.to_string(), "cpu=3,gpu=2,npu=0");
    }
}
