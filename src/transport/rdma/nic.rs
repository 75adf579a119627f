//! The ports that a peer may use: finding them, their present state, and their counters.

use std::sync::{Arc, Mutex};

use ibverbs_sys::*;

use super::address::{Address, Family, PortInfo};
use super::choice::NicChoice;
use super::verbs::{self, Hca, MEMLOCK_REMEDY};
use crate::error::{Result, ensure, error};
use crate::limits::NICS_MAX;

/// One port of an RDMA device, as [`nics`] finds it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NicInfo {
    /// As `nics` takes it: the device, and `:PORT` if it has several.
    pub name: String,
    /// Whether `rdma` can use it now.
    pub usable: bool,
    /// Its fabric, address, MTU and NUMA node, or why it cannot be used.
    pub detail: String,
}

/// What a peer has done on one NIC.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NicStats {
    /// As in [`NicInfo`].
    pub name: String,
    /// Read from owners.
    pub read_bytes: u64,
    /// The part of that which either side copied through a buffer.
    pub packed_bytes: u64,
    /// RDMA READ work requests for those bytes.
    pub requests: u64,
    /// The chains in which they were posted.
    pub doorbells: u64,
    /// Ranges of memory that it has registered, as an owner or a reader.
    pub registrations: u64,
    /// Times that a rail through it failed, or could not be opened.
    pub failures: u64,
}

/// A port that is up.
pub(super) struct Up {
    /// Not empty; the best first.
    pub addresses: Vec<Address>,
    pub lid: u16,
    /// An `ibv_mtu`.
    pub mtu: u32,
    pub message_bytes_max: u32,
    pub needs_routing_header: bool,
}

pub(crate) struct Nic {
    pub(super) name: String,
    pub(super) hca: Arc<Hca>,
    pub(super) port: u8,
    pub(super) choice: NicChoice,
    /// On the NUMA node of the thread that connected, or on none.
    pub(super) near: bool,
    pub(super) stats: Mutex<NicStats>,
}

fn numa_node(device: &str) -> Option<u32> {
    let text = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/device/numa_node")).ok()?;
    text.trim().parse().ok()
}

fn is_callers_node(node: u32) -> bool {
    let cpu = rustix::thread::sched_getcpu();
    std::fs::exists(format!("/sys/devices/system/node/node{node}/cpu{cpu}")).unwrap_or(false)
}

/// Each chosen port, or device that does not open. They come in the order of the choices, and
/// otherwise of their names, which machines of one kind share.
fn list_ports(choices: Option<&[NicChoice]>) -> Result<Vec<(String, Result<Nic>)>> {
    let any = [NicChoice::default()];
    let choices = choices.unwrap_or(&any);
    let names = |choice: &NicChoice, name: &str| choice.device.as_ref().is_none_or(|own| own == name);
    let mut devices = Hca::list(|name| choices.iter().any(|choice| names(choice, name)))?;
    devices.sort_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
    let mut found: Vec<(String, Result<Nic>)> = Vec::new();
    for choice in choices {
        let mut ports = Vec::new();
        for (device, hca) in devices.iter().filter(|(name, _)| names(choice, name)) {
            let hca = match hca {
                Ok(hca) => hca,
                Err(reason) => {
                    ports.push((device.clone(), Err(reason.clone())));
                    continue;
                }
            };
            let (count, near) = (hca.limits.phys_port_cnt, numa_node(device).is_none_or(is_callers_node));
            for port in (1..=count).filter(|&port| choice.covers(device, port)) {
                let name = if count > 1 { format!("{device}:{port}") } else { device.clone() };
                let stats = Mutex::new(NicStats {
                    name: name.clone(),
                    read_bytes: 0,
                    packed_bytes: 0,
                    requests: 0,
                    doorbells: 0,
                    registrations: 0,
                    failures: 0,
                });
                let (hca, choice) = (Arc::clone(hca), choice.clone());
                ports.push((name.clone(), Ok(Nic { name, hca, port, choice, near, stats })));
            }
        }
        if ports.is_empty() {
            let device = choice.device.as_deref().unwrap_or("*");
            let port = choice.port.map_or_else(String::new, |port| format!(":{port}"));
            let present = devices.iter().map(|device| device.0.as_str()).collect::<Vec<_>>().join(", ");
            return Err(error!(Unsupported, "there is no NIC {device}{port}; this machine has {present}"));
        }
        ports.retain(|port| found.iter().all(|earlier| earlier.0 != port.0));
        found.extend(ports);
    }
    Ok(found)
}

/// Lists the RDMA ports that `chosen` names, as [`PeerOptions::nics`](field@crate::PeerOptions::nics)
/// does; by default those of `TENSORWIRE_NICS`, or all. It fails if the machine has no RDMA device.
pub fn nics(chosen: Option<&[String]>) -> Result<Vec<NicInfo>> {
    let describe = |(name, nic): (String, Result<Nic>)| {
        let detail = nic.and_then(|nic| nic.describe());
        NicInfo { name, usable: detail.is_ok(), detail: detail.unwrap_or_else(|reason| reason.to_string()) }
    };
    Ok(list_ports(NicChoice::list(chosen)?.as_deref())?.into_iter().map(describe).collect())
}

impl Nic {
    /// The chosen ports, of which at least one is up. The others may be by the time that a link opens.
    pub fn find(choices: Option<&[NicChoice]>) -> Result<Vec<Self>> {
        let (mut nics, mut reasons) = (Vec::new(), Vec::new());
        for (name, nic) in list_ports(choices)? {
            let state = nic.as_ref().map_err(Clone::clone).and_then(Self::up);
            reasons.extend(state.as_ref().err().map(|reason| format!("{name} ({reason})")));
            nics.extend(nic.ok().map(|nic| (state.is_err(), nic)));
        }
        let is_any_up = nics.iter().any(|(down, _)| !down);
        ensure!(is_any_up, Unsupported, "no NIC is usable for rdma: {}", reasons.join(", "));
        if nics.len() > NICS_MAX {
            nics.sort_by_key(|&(down, _)| down);
        }
        Ok(nics.into_iter().map(|(_, nic)| nic).take(NICS_MAX).collect())
    }

    /// What limits these ports, with the remedy.
    pub(super) fn notes(nics: &[Self]) -> Vec<String> {
        let limit = verbs::memlock_limit().map(|limit| {
            format!(
                "only {limit} bytes of memory can be registered, counted once for each NIC; {MEMLOCK_REMEDY}"
            )
        });
        limit.into_iter().chain(verbs::fork_caveat(nics[0].hca.verbs).map(str::to_owned)).collect()
    }

    /// Asks the device each time, since ports come and go and GID tables change.
    pub(super) fn up(&self) -> Result<Up> {
        let (state, gids) =
            self.hca.port(self.port).map_err(|cause| self.hca.failure("query the port", cause))?;
        let is_unmanaged = matches!(state.state, IBV_PORT_INIT | IBV_PORT_ARMED);
        ensure!(!is_unmanaged, Unsupported, "its port has a link but is not active; start a subnet manager");
        let is_active = state.state == IBV_PORT_ACTIVE;
        ensure!(is_active, Unsupported, "its port is down; check the cable and `ip link`");
        let ethernet = state.link_layer == IBV_LINK_LAYER_ETHERNET;
        let addresses = Address::choose(&gids, ethernet, self.choice.gid_index);
        ensure!(
            !addresses.is_empty(),
            Unsupported,
            "it has no GID{}; give its interface an address in this network namespace",
            self.choice.gid_index.map_or_else(String::new, |index| format!(" at index {index}"))
        );
        let index = u16::from(self.choice.partition_index);
        ensure!(index < state.pkey_tbl_len.max(1), Unsupported, "it has no partition key at index {index}");
        let chosen_mtu =
            self.choice.mtu_bytes.map_or(IBV_MTU_4096, |bytes| IBV_MTU_256 + (bytes / 256).ilog2());
        Ok(Up {
            addresses,
            lid: state.lid,
            mtu: state.active_mtu.min(chosen_mtu),
            message_bytes_max: state.max_msg_sz,
            needs_routing_header: ethernet || state.flags & IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    fn describe(&self) -> Result<String> {
        let Up { addresses, lid, mtu, .. } = self.up()?;
        let Address { family, gid, gid_index } = addresses[0];
        let place = match family {
            Family::InfiniBand => format!("LID {lid}"),
            _ => format!("{} (GID {gid_index})", gid.to_canonical()),
        };
        let node = numa_node(&self.hca.name).map_or_else(String::new, |node| format!(", NUMA node {node}"));
        Ok(format!("{}, {place}, MTU {}{node}", family.fabric(), 128 << mtu))
    }

    /// A port that is down keeps its GIDs, and so gets a rail for when it returns.
    pub(super) fn port_info(&self) -> PortInfo {
        let addresses = self.hca.port(self.port).map(|(state, gids)| {
            Address::choose(&gids, state.link_layer == IBV_LINK_LAYER_ETHERNET, self.choice.gid_index)
        });
        PortInfo { name: self.name.clone(), up: self.up().is_ok(), addresses: addresses.unwrap_or_default() }
    }
}
