//! The host back ends of one peer, and what the peer uses of them without a channel.

use std::sync::Arc;
use std::time::Duration;

use super::rdma::Rdma;
use super::registry::Spec;
use super::tcp::Tcp;
use super::{Backend, Config, NicStats, OfferTable, Workers};
use crate::error::{Result, error};
use crate::link::Conn;
use crate::memory::View;
use crate::wire::handshake::Secret;
use crate::wire::transport::Transport;

pub(crate) struct Backends {
    started: Vec<(Transport, Arc<dyn Backend>)>,
    pub(super) workers: Arc<Workers>,
    pub(super) stall_timeout: Duration,
    /// It opens extra sockets for any back end, also where it may carry no tensors.
    pub(super) tcp: Arc<Tcp>,
    /// This and the next are set by the back end that has one, as it starts.
    pub offer_table: Option<Arc<OfferTable>>,
    pub(super) nics: Option<Arc<Rdma>>,
}

impl Backends {
    pub fn new(
        config: &Config,
        workers: &Arc<Workers>,
        secret: &Secret,
        stall_timeout: Duration,
    ) -> Result<Self> {
        let tcp = Arc::new(Tcp::new(config, workers, secret));
        let workers = Arc::clone(workers);
        let mut backends =
            Self { started: Vec::new(), workers, stall_timeout, tcp, offer_table: None, nics: None };
        for transport in config.transports.iter() {
            if let Spec::Host(spec) = transport.spec() {
                let backend = (spec.start)(&mut backends, config)?;
                backends.started.push((transport, backend));
            }
        }
        Ok(backends)
    }

    pub fn get(&self, transport: Transport) -> Result<&dyn Backend> {
        let found = self.started.iter().find(|(started, _)| *started == transport);
        found.map(|(_, backend)| &**backend).ok_or_else(|| error!(Unsupported, "it may not use {transport}"))
    }

    /// Hands a connection that greeted with `Greeting::Lane` to its channel.
    pub fn admit_stream(&self, ticket: u64, conn: Conn) -> Result<()> {
        self.tcp.admit(ticket, conn)
    }

    /// Registers a view's memory with the NICs now, so that no transfer waits for that.
    pub fn register(&self, view: &View) -> Result<()> {
        self.nics.as_ref().map_or(Ok(()), |nics| nics.register(view))
    }

    pub fn nic_stats(&self) -> Vec<NicStats> {
        self.nics.as_deref().map_or_else(Vec::new, Rdma::stats)
    }
}
