//! The accelerators of this machine, and the self-test of the transports between them.

use tensorwire::{Device, FetchOptions, Peer, Transport};

use super::finding::Finding;
use crate::{
    bench::{
        device::{KEY, SELF_TEST_BYTES, filled, verify},
        pair::{OwnerProcess, PrivateNode},
        workload::{self, Memory},
    },
    failure::{Exit, Result},
    units,
};

/// One finding for each vendor. Only the first device is opened, since a context takes memory from its users.
pub(super) fn check() -> Vec<Finding> {
    let check = |(name, first): (&'static str, Device)| match first.count() {
        Err(reason) => Finding::unusable(name, &reason.into(), false),
        Ok(0) => Finding::unusable(name, &Exit::Other.because("its runtime shows no device"), false),
        Ok(count) => match filled(first).and_then(|tensor| verify(&tensor)) {
            Ok(()) => {
                let count = units::count(count as usize, "device");
                Finding::usable(name, format!("{count}; a tensor went to {first} and back"), vec![])
            }
            Err(failure) => Finding::unusable(name, &failure, true),
        },
    };
    [("cuda", Device::Cuda(0)), ("npu", Device::Npu(0))].map(check).into()
}

/// The two devices between which a transport is tested; `None` if it is for host memory.
pub(super) fn ends(transport: Transport) -> Option<[Device; 2]> {
    match transport {
        Transport::CudaIpc => Some([Device::Cuda(0); 2]),
        Transport::Nccl => Some([Device::Cuda(1), Device::Cuda(0)]),
        Transport::Hccl => Some([Device::Npu(1), Device::Npu(0)]),
        _ => None,
    }
}

pub(super) fn self_test(transport: Transport, [from, to]: [Device; 2]) -> Result<String> {
    if from != to && from.count()? < 2 {
        return Ok("its library loads; a test needs two devices".into());
    }
    let node = PrivateNode::start()?;
    let arguments =
        [&workload::name(Memory::Mapped), &SELF_TEST_BYTES.to_string(), "--device", &from.to_string()];
    let _owner = OwnerProcess::start(&node, transport, None, &arguments)?;
    let peer = Peer::connect(&node.options(transport))?;
    let receipt = peer.get_async([KEY], &FetchOptions::default().device(to))?.result()?;
    if receipt.transports != [transport] {
        return Err(Exit::Other.because(format!("the tensor went over {:?}", receipt.transports)));
    }
    receipt.keys.iter().flat_map(|key| &key.tensor).try_for_each(verify)?;
    Ok(format!("two processes moved a tensor from {from} to {to}"))
}
