//! The tensor with which `doctor` tests a device, and the transports between devices.

use tensorwire::{DType, Device, OfferOptions, Peer, Tensor};

use super::workload;
use crate::failure::{Exit, Result};

pub const KEY: &str = "device";
pub const SELF_TEST_BYTES: u64 = 4 << 20;

fn pattern() -> Vec<u8> {
    (0..SELF_TEST_BYTES as usize / 8).flat_map(|index| workload::pattern(index).to_le_bytes()).collect()
}

pub fn filled(device: Device) -> Result<Tensor> {
    let tensor = Tensor::empty_on(device, DType::U8, &[SELF_TEST_BYTES])?;
    tensor.view().copy_from(&pattern())?;
    Ok(tensor)
}

pub fn verify(tensor: &Tensor) -> Result<()> {
    match tensor.view().try_to_vec()? == pattern() {
        true => Ok(()),
        false => Err(Exit::Other.because(format!("{} holds wrong bytes", tensor.device()))),
    }
}

/// Publishes the tensor from `device`, in the owner process.
pub fn offer(peer: &Peer, device: Device) -> Result<()> {
    Ok(peer.publish([(KEY, filled(device)?.view())], &OfferOptions::default())?)
}
