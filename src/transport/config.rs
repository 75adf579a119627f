//! Which transports a peer uses and how they are tuned, from its options and the environment.

use std::sync::Arc;

use super::rdma::{Nic, NicChoice};
use super::registry::Spec;
use super::tcp::Tcp;
use crate::error::{Error, Result, ensure};
use crate::layout::Device;
use crate::os::{env, thread};
use crate::wire::transport::{Transport, Transports};

/// More copy threads than this add little to one socket's memory bandwidth.
const DEFAULT_THREADS_MAX: usize = 8;

#[derive(Clone)]
pub(crate) struct Config {
    /// Those for host memory, of which each link takes one.
    pub transports: Transports,
    /// Those from device to device.
    pub device_transports: Transports,
    /// The caller has named the transports, and none of them is for host memory.
    pub insists: bool,
    is_named: bool,
    pub threads: usize,
    /// Whether it may read other processes with `process_vm_readv`, and be read so.
    pub readv: bool,
    pub(super) streams: usize,
    pub(super) splices: bool,
    pub(super) tcp_inline_bytes: u64,
    pub(super) nic_choices: Option<Vec<NicChoice>>,
    /// Empty unless it may use `rdma`.
    pub(super) nics: Arc<[Nic]>,
}

impl Config {
    /// The list in `TENSORWIRE_TRANSPORTS`, unless one is given.
    pub fn named(given: Option<&[Transport]>) -> Result<Option<Vec<Transport>>> {
        match given {
            Some(given) => Ok(Some(given.to_vec())),
            None => env::parsed("TRANSPORTS", |list| {
                list.split(',').map(|name| name.trim().parse()).collect::<Result<_>>()
            }),
        }
    }

    /// Without `named`, all that work. Likewise for host memory, if all the named ones are for devices.
    pub fn new(named: Option<&[Transport]>, nics: Option<&[String]>) -> Result<Self> {
        ensure!(named != Some(&[]), InvalidArgument, "the list of transports is empty");
        let names_host = named.is_some_and(|named| named.iter().any(|named| named.serves(Device::Cpu)));
        let threads =
            env::number("THREADS", 1..=256)?.unwrap_or_else(|| thread::cores().min(DEFAULT_THREADS_MAX));
        let mut config = Self {
            transports: Transports::default(),
            device_transports: Transports::default(),
            insists: named.is_some() && !names_host,
            is_named: named.is_some(),
            threads,
            readv: env::number("SHM_READV", 0..=1)? != Some(0),
            streams: env::number("STREAMS", 1..=Tcp::STREAMS_MAX)?.unwrap_or(threads.clamp(2, 4)),
            splices: env::number("TCP_SPLICE", 0..=1)? != Some(0),
            tcp_inline_bytes: env::parsed("TCP_INLINE", Tcp::parse_inline_bytes)?
                .unwrap_or(Tcp::INLINE_BYTES_MAX),
            nic_choices: NicChoice::list(nics)?,
            nics: Arc::default(),
        };
        for &transport in Transport::ALL {
            let is_named = named.is_some_and(|named| named.contains(&transport));
            let unusable =
                |reason: Error| reason.context(format_args!("transport {transport} cannot be used"));
            match transport.spec() {
                Spec::Host(spec) if is_named || !names_host => {
                    let is_enabled = (spec.enable)(&mut config, is_named).map_err(unusable)?;
                    if is_enabled {
                        config.transports.insert(transport);
                    }
                }
                Spec::Device(spec) if is_named => {
                    (spec.probe)(transport).map_err(unusable)?;
                    config.device_transports.insert(transport);
                }
                Spec::Device(_) if named.is_none() => config.device_transports.insert(transport),
                _ => {}
            }
        }
        Ok(config)
    }

    /// Whether it takes links over a unix socket, and maps what other processes share.
    pub fn shares_memory(&self) -> bool {
        self.transports.iter().any(Transport::shares_memory)
    }

    /// Whether it takes links over TCP.
    pub fn is_networked(&self) -> bool {
        !self.transports.iter().all(Transport::shares_memory)
    }

    /// False for a device transport that a read outside a group gets only if the caller has named it.
    pub fn is_offered(&self, transport: Transport, for_group: bool) -> bool {
        self.is_named || for_group || !transport.needs_naming()
    }
}
