//! `rdma`: one-sided READs over InfiniBand and RoCE, striped over every rail.
//!
//! A channel is a socket of its own beside the link, a queue pair for each rail, and `tcp` lanes to
//! fall back on if both peers allow them. To its callers it is two-sided, since the owner's keys may
//! not exist when it grants a read: the owner describes each read on that socket once they do.
//! Pieces with a device on either side are exposed if all their memory is registered, and else staged.
//!
//! An unlisted offer that has been read is read again by its permit: see `words`, `permits` and `look`.

mod address;
mod buffer;
mod chain;
mod choice;
mod control;
mod look;
mod nic;
mod owner;
mod permits;
mod pins;
mod pull;
mod queue_pair;
mod rail;
mod reader;
mod registrar;
mod task;
mod verbs;
mod words;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::registry::{HostSpec, Spec};
use super::tcp::Tcp;
use super::{Backend, Backends, Config, Opening, OwnerEnd, ReaderEnd, Workers};
use crate::error::{Result, ensure, error};
use crate::limits::NICS_MAX;
use crate::limits::SMALL_BYTES_MAX;
use crate::link::Conn;
use crate::memory::View;
use crate::os::thread::lock;
use crate::wire::transport::Transport;
use address::{PortInfo, PortPair};
pub(super) use choice::NicChoice;
pub(super) use nic::Nic;
pub use nic::{NicInfo, NicStats, nics};
use owner::Owner;
pub(crate) use permits::Permits;
use queue_pair::Side;
use rail::Rail;
use reader::Reader;
use registrar::Registrar;
pub(crate) use words::{Reach, Word, Words};

pub(super) const SPEC: Spec = Spec::Host(HostSpec {
    shares_memory: false,
    fallback: Some(Transport::Tcp),
    inline_bytes: |_| SMALL_BYTES_MAX,
    probe,
    enable,
    start,
});

fn probe() -> Result<Vec<String>> {
    Nic::find(NicChoice::list(None)?.as_deref()).map(|nics| Nic::notes(&nics))
}

/// Naming NICs asks for `rdma` as naming it does. Any other peer gets all that there are, if one works.
fn enable(config: &mut Config, is_named: bool) -> Result<bool> {
    let is_asked_for = is_named || config.nic_choices.is_some();
    if is_asked_for || verbs::any_device() {
        match Nic::find(config.nic_choices.as_deref()) {
            Err(reason) if !is_asked_for => {
                tracing::warn!(%reason, "rdma cannot be used; falling back to tcp")
            }
            found => config.nics = found?.into(),
        }
    }
    Ok(!config.nics.is_empty())
}

fn start(backends: &mut Backends, config: &Config) -> Result<Arc<dyn Backend>> {
    let registrar = Arc::new(Registrar::new(Arc::clone(&config.nics), &backends.workers)?);
    let rdma = Rdma {
        words: Arc::new(Words::new(&registrar)?),
        registrar,
        workers: Arc::clone(&backends.workers),
        tcp: Arc::clone(&backends.tcp),
        allows_tcp: config.transports.contains(Transport::Tcp),
        stall_timeout: backends.stall_timeout,
    };
    Ok(backends.nics.insert(Arc::new(rdma)).clone())
}

/// What each end says first.
#[derive(Debug, Serialize, Deserialize)]
struct PortList {
    ports: Vec<PortInfo>,
    allows_tcp: bool,
}

pub(super) struct Rdma {
    registrar: Arc<Registrar>,
    words: Arc<Words>,
    workers: Arc<Workers>,
    tcp: Arc<Tcp>,
    allows_tcp: bool,
    stall_timeout: Duration,
}

impl Rdma {
    /// Registers a view's memory now, so that no transfer waits for that.
    pub fn register(&self, view: &View) -> Result<()> {
        match self.registrar.register(view, Side::Owner) {
            Err(reason) if self.allows_tcp => tracing::warn!(%reason, "this memory will be read over tcp"),
            other => drop(other?),
        }
        Ok(())
    }

    pub fn stats(&self) -> Vec<NicStats> {
        self.registrar.nics.iter().map(|nic| lock(&nic.stats).clone()).collect()
    }

    /// Exchanges the lists of ports, and returns ours and theirs.
    async fn greet(&self, conn: &mut Conn) -> Result<(PortList, PortList)> {
        let ports = self.registrar.nics.iter().map(Nic::port_info).collect();
        let ours = PortList { ports, allows_tcp: self.allows_tcp };
        conn.send(&ours).await?;
        let theirs: PortList = conn.receive().await?;
        ensure!(theirs.ports.len() <= NICS_MAX, Io, "it has more than {NICS_MAX} NICs");
        Ok((ours, theirs))
    }

    fn rails(&self, ours: &[PortInfo], theirs: &[PortInfo]) -> Result<Vec<Rail>> {
        let mut pairs = address::pair(ours, theirs);
        let list = |ports: &[PortInfo]| {
            let state = |port: &PortInfo| {
                port.addresses.first().filter(|_| port.up).map_or("down", |address| address.family.fabric())
            };
            ports.iter().map(|port| format!("{} ({})", port.name, state(port))).collect::<Vec<_>>().join(", ")
        };
        if !pairs.iter().any(|pair| pair.up) {
            let ports = format!("this peer has {}, and the owner {}", list(ours), list(theirs));
            return Err(error!(Unsupported, "no two NICs make a rail: {ports}"));
        }
        pairs.sort_by_key(|pair| (pair.spare, !self.registrar.nics[pair.ours].near));
        let name = |pair: PortPair| format!("{} to {}", ours[pair.ours].name, theirs[pair.theirs].name);
        Ok(pairs.into_iter().map(|pair| Rail::new(pair, name(pair))).collect())
    }
}

impl Backend for Rdma {
    fn open_owner<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn OwnerEnd> {
        Box::pin(async move {
            let (ours, theirs) = self.greet(conn).await?;
            let control = self.tcp.accept_streams(conn).await?.remove(0).into_link();
            let sender = self.tcp.open_sender(conn, ours.allows_tcp && theirs.allows_tcp).await?;
            Ok(Box::new(Owner::new(self, control, sender)?) as Box<dyn OwnerEnd>)
        })
    }

    fn open_reader<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn ReaderEnd> {
        Box::pin(async move {
            let (ours, theirs) = self.greet(conn).await?;
            let rails = self.rails(&ours.ports, &theirs.ports)?;
            let control = self.tcp.dial_streams(conn, 1).await?.remove(0).into_link();
            let has_lanes = ours.allows_tcp && theirs.allows_tcp;
            let tcp = if has_lanes { Some(self.tcp.open_receiver(conn).await?) } else { None };
            Ok(Box::new(Reader::open(self, control, tcp, rails).await?) as Box<dyn ReaderEnd>)
        })
    }
}
