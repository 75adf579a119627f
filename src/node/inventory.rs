//! The labels and resources that a node has without being told.
//!
//! Devices are counted by their device files, which a container has only for those that it may use.
//! That loads no driver, and so costs no time and no device memory.

use std::fs;
use std::path::Path;

use super::NodeOptions;
use crate::error::{Result, ensure};
use crate::memory::device::VENDORS;
use crate::placement::{BUILT_IN_PREFIX, HOST_LABEL, Labels, NODE_ID_LABEL, Resources};
use crate::wire::directory::NodeInfo;

/// Adds what is built in to the given labels and resources. `root` is `/`.
pub(super) fn describe(node: &mut NodeInfo, options: &NodeOptions, root: &Path) -> Result<()> {
    let NodeOptions { labels, resources, .. } = options;
    let mut all = vec![(NODE_ID_LABEL, node.id.to_string()), (HOST_LABEL, node.host.clone())];
    let mut found = vec![("cpu", crate::os::thread::cores() as f64)];
    for vendor in &VENDORS {
        let count = count_numbered(&root.join("dev"), vendor.device_file);
        if count > 0 {
            all.push((vendor.count_label, count.to_string()));
            all.extend((vendor.model_label)(root));
            found.push((vendor.resource, count as f64));
        }
    }
    let nics = count_numbered(&root.join("dev/infiniband"), "uverbs");
    if nics > 0 {
        all.push(("tensorwire/rdma-nics", nics.to_string()));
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
    node.labels = Labels::new(all)?;
    node.resources = Resources::new(found.into_iter().chain(resources.iter()))?;
    Ok(())
}

fn count_numbered(folder: &Path, stem: &str) -> usize {
    let is_numbered =
        |name: &str| name.strip_prefix(stem).is_some_and(|number| number.parse::<u32>().is_ok());
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_numbered)).count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::NodeId;

    #[test]
    fn devices_are_counted_by_their_files_and_given_resources_win() {
        let root = tempfile::tempdir().unwrap();
        let files = "nvidia0 nvidia3 nvidiactl nvidia-uvm davinci7 davinci_manager infiniband/uverbs0";
        let information = "proc/driver/nvidia/gpus/0000:17:00.0/information";
        for file in files.split(' ').map(|name| format!("dev/{name}")).chain([information.into()]) {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "Model: \t\t NVIDIA H100 80GB HBM3\nIRQ: 16\n").unwrap();
        }
        let mut node = NodeInfo::new(NodeId(10), String::new(), "box".into());
        let (labels, resources) = ("zone=a".parse().unwrap(), "cpu=3,npu=0".parse().unwrap());
        describe(&mut node, &NodeOptions { labels, resources, ..Default::default() }, root.path()).unwrap();
        assert_eq!(
            node.labels.to_string(),
            "tensorwire/gpu-model=NVIDIA-H100-80GB-HBM3,tensorwire/gpus=2,tensorwire/host=box,\
             tensorwire/node-id=000000000000000a,tensorwire/npus=1,tensorwire/rdma-nics=1,zone=a"
        );
        assert_eq!(node.resources.to_string(), "cpu=3,gpu=2,npu=0");
    }
}
