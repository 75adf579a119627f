//! The memory in which addresses lie.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::CopyStep;
use crate::error::{Error, Result, error};

/// Host memory, or one accelerator by its ordinal in this process. Written `cpu`, `cuda:N` or `npu:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Device {
    /// Host memory, pinned or not.
    #[default]
    Cpu,
    /// An NVIDIA GPU.
    Cuda(u32),
    /// An Ascend NPU.
    Npu(u32),
}

impl Device {
    /// Whether the processor can read its memory.
    pub fn is_host(self) -> bool {
        self == Self::Cpu
    }

    /// `None` for the host.
    pub(crate) fn ordinal(self) -> Option<u32> {
        match self {
            Self::Cpu => None,
            Self::Cuda(ordinal) | Self::Npu(ordinal) => Some(ordinal),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Self::Npu(ordinal) => f.pad(&format!("npu:{ordinal}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    /// A bare `cuda` or `npu` is the first.
    fn from_str(name: &str) -> Result<Self> {
        let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
        match (kind, ordinal.parse::<i32>().ok().and_then(|ordinal| u32::try_from(ordinal).ok())) {
            _ if name == "cpu" => Ok(Self::Cpu),
            ("cuda", Some(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("npu", Some(ordinal)) => Ok(Self::Npu(ordinal)),
            _ => Err(error!(InvalidArgument, "unknown device {name:?}; expected cpu, cuda:N or npu:N")),
        }
    }
}

/// Where the addresses of a layout or an SG list lie. The default is the host.
#[derive(Debug, Clone, Default)]
pub(crate) struct Residence(Option<Arc<(Device, Vec<u64>)>>);

impl Residence {
    /// `boundaries` are the addresses at which allocations begin. No one copy of a device may cross one.
    pub fn new(device: Device, mut boundaries: Vec<u64>) -> Self {
        boundaries.sort_unstable();
        boundaries.dedup();
        Self((!device.is_host()).then(|| Arc::new((device, boundaries))))
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.0.as_ref().map_or(Device::Cpu, |place| place.0)
    }

    pub(super) fn boundaries(&self) -> &[u64] {
        self.0.as_ref().map_or(&[], |place| &place.1)
    }

    /// How many bytes there are from `address` to the next boundary, and how many runs end before one.
    fn room(&self, address: u64, len: u64, stride: i64) -> (u64, u64) {
        let boundaries = self.boundaries();
        let next = boundaries.partition_point(|&boundary| boundary <= address);
        let below = address - next.checked_sub(1).map_or(0, |index| boundaries[index]);
        let above = boundaries.get(next).map_or(u64::MAX, |boundary| boundary - address);
        let reach = if stride < 0 { below } else { above.saturating_sub(len) };
        (above, reach.checked_div(stride.unsigned_abs()).map_or(u64::MAX, |more| more.saturating_add(1)))
    }
}

/// Cuts steps so that each lies within one allocation on either side.
pub(super) fn confined(
    mut steps: impl Iterator<Item = CopyStep>,
    source: &Residence,
    target: &Residence,
) -> impl Iterator<Item = CopyStep> {
    let mut rests = Vec::new();
    std::iter::from_fn(move || {
        let step: CopyStep = rests.pop().or_else(|| steps.next())?;
        let (source_bytes, source_runs) = source.room(step.source, step.len, step.source_stride);
        let (target_bytes, target_runs) = target.room(step.target, step.len, step.target_stride);
        let len = step.len.min(source_bytes).min(target_bytes);
        let count = if len < step.len { 1 } else { step.count.min(source_runs).min(target_runs) };
        rests.extend((count < step.count).then(|| step.without(count)));
        rests.extend((len < step.len).then(|| CopyStep {
            source: step.source + len,
            target: step.target + len,
            len: step.len - len,
            count: 1,
            ..step
        }));
        Some(CopyStep { len, count, ..step })
    })
}
