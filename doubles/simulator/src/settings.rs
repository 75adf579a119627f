//! The `DOUBLES_*` variables, read at the first call.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use crate::device::{DEVICES_MAX, Vendor};

pub struct Settings {
    /// For each vendor, the physical device behind each ordinal.
    visible: [Vec<u8>; 2],
    pub memory_bytes: usize,
    pub seed: u64,
    pub delay_us: u64,
    pub cuda_version: i32,
    pub nccl_version: i32,
    pub peer_access: bool,
    /// Whether a process may open its own IPC handles, which no driver allows.
    pub own_handles: bool,
    pub gpudirect: bool,
    /// CUDA device attributes that replace the defaults.
    pub attributes: BTreeMap<i32, i32>,
    pub hccl_timeout: Duration,
    pub deadlock_ms: u64,
    pub stall_ms: u64,
    /// How many devices take part in the test, or 0 if that is not known.
    pub ranks: usize,
    /// The counters that must be 0 at exit.
    pub leaks: Vec<String>,
}

impl Settings {
    pub fn from_env() -> Self {
        let devices: u8 = number("DOUBLES_DEVICES", 8);
        require!(usize::from(devices) <= DEVICES_MAX, "setting", "DOUBLES_DEVICES is over {DEVICES_MAX}");
        Self {
            visible: ["CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"].map(|name| visible(name, devices)),
            memory_bytes: number::<usize>("DOUBLES_MEMORY_MIB", 4096) << 20,
            seed: number("DOUBLES_SEED", 0),
            delay_us: number("DOUBLES_DELAY_US", 200),
            cuda_version: number("DOUBLES_CUDA_VERSION", 13000),
            nccl_version: number("DOUBLES_NCCL_VERSION", 22809),
            peer_access: number("DOUBLES_PEER_ACCESS", 1) != 0,
            own_handles: number("DOUBLES_OWN_HANDLES", 0) != 0,
            gpudirect: number("DOUBLES_GPUDIRECT", 0) != 0,
            attributes: list("DOUBLES_CUDA_ATTRIBUTES").iter().map(|text| attribute(text)).collect(),
            hccl_timeout: Duration::from_millis(number("DOUBLES_HCCL_TIMEOUT_MS", 20_000)),
            deadlock_ms: number("DOUBLES_DEADLOCK_MS", 2000),
            stall_ms: number("DOUBLES_STALL_MS", 5000),
            ranks: number("DOUBLES_RANKS", 0),
            leaks: list("DOUBLES_LEAKS"),
        }
    }

    pub fn visible(&self, vendor: Vendor) -> &[u8] {
        &self.visible[vendor as usize]
    }
}

pub fn list(name: &str) -> Vec<String> {
    let text = std::env::var(name).unwrap_or_default();
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn number<T: FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| violation!("setting", "{name}={text} is not a number in range"))
}

fn attribute(text: &str) -> (i32, i32) {
    let pair = text.split_once('=').and_then(|(key, value)| key.parse().ok().zip(value.parse().ok()));
    pair.unwrap_or_else(|| violation!("setting", "the attribute {text:?} is not NUMBER=VALUE"))
}

/// As with the vendors, the list ends at its first entry that names no device.
fn visible(name: &str, devices: u8) -> Vec<u8> {
    if std::env::var_os(name).is_none() {
        return (0..devices).collect();
    }
    list(name).iter().map_while(|item| item.parse().ok().filter(|&index| index < devices)).collect()
}
