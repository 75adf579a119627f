//! `serve --etcd`: a thread that registers the node in etcd, and tells it when to lead and whom to follow.

mod candidate;
mod etcd;
mod journal;

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tensorwire::{ErrorKind, Node, NodeOptions};

use crate::failure::{Exit, Failure, Result};
use candidate::Candidate;
use etcd::{Endpoint, Etcd};

/// etcd grants no shorter lease unless it is tuned.
const LEASE_MIN: Duration = Duration::from_secs(2);
/// The pause between rounds is a sixteenth of the lease, up to this.
const PAUSE_MAX: Duration = Duration::from_millis(500);
const CALL_TIMEOUT_MAX: Duration = Duration::from_secs(2);
/// Rounds that follow each other without a pause while the leader is not settled.
const HASTY_ROUNDS: usize = 5;
/// How often a node that starts looks for signals and for trouble.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const NAME_BYTES_MAX: usize = 128;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Elect the leader through the etcd with these comma-separated members, as in http://a:2379
    #[arg(long, value_name = "URLS", value_delimiter = ',', group = "others")]
    etcd: Vec<Endpoint>,
    /// Which of the clusters that share that etcd
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = parse_name, requires = "etcd")]
    cluster: String,
}

fn parse_name(text: &str) -> std::result::Result<String, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    match is_plain && (1..=NAME_BYTES_MAX).contains(&text.len()) {
        true => Ok(text.into()),
        false => Err(format!("expected 1 to {NAME_BYTES_MAX} ASCII letters, digits and -_.")),
    }
}

impl Args {
    /// Makes the node an elected one, if there is an etcd.
    pub fn configure(&self, options: &mut NodeOptions) -> Result<()> {
        options.elected = !self.etcd.is_empty();
        if !options.elected {
            return Ok(());
        }
        if options.lease.is_some_and(|lease| lease < LEASE_MIN) {
            return Err(Exit::Usage.because(format!("with --etcd, --lease is at least {LEASE_MIN:?}")));
        }
        let listen = options.listen.as_deref().and_then(|listen| listen.parse::<SocketAddr>().ok());
        if let (None, Some(listen)) =
            (&options.advertise, listen.filter(|listen| listen.ip().is_unspecified()))
        {
            let ip = self.outward_ip(listen.ip()).ok_or_else(|| {
                Exit::Usage
                    .because("cannot tell at which address other machines reach this one; pass --advertise")
            })?;
            options.advertise = Some(ip.to_string());
        }
        Ok(())
    }

    /// The address of the interface that leads to etcd. Connecting a UDP socket sends nothing.
    fn outward_ip(&self, any: IpAddr) -> Option<IpAddr> {
        let toward = |member: SocketAddr| {
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect(member).ok()?;
            Some(socket.local_addr().ok()?.ip().to_canonical()).filter(|ip| !ip.is_loopback())
        };
        self.etcd.iter().flat_map(|member| member.to_string().to_socket_addrs()).flatten().find_map(toward)
    }
}

/// Dropping it gives up the lead, and takes the node out of etcd.
pub struct Election {
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    /// Why the last round failed.
    trouble: Arc<Mutex<Option<String>>>,
    lease: Duration,
}

impl Election {
    /// `None` without an etcd.
    pub fn start(args: &Args, node: &Arc<Node>, lease: Duration) -> Result<Option<Self>> {
        if args.etcd.is_empty() {
            return Ok(None);
        }
        let etcd = Etcd::new(args.etcd.clone(), (lease / 8).min(CALL_TIMEOUT_MAX));
        let (mut candidate, node) = (Candidate::new(etcd, &args.cluster, lease), Arc::clone(node));
        let ((stop, stopped), trouble) = (mpsc::channel(), Arc::<Mutex<Option<String>>>::default());
        let last_trouble = Arc::clone(&trouble);
        let campaign = move || {
            loop {
                let outcome =
                    (0..HASTY_ROUNDS).map(|_| candidate.round(&node)).find(|round| *round != Ok(false));
                let trouble = outcome.and_then(|outcome| outcome.err());
                let mut last = last_trouble.lock().unwrap_or_else(PoisonError::into_inner);
                match (&*last, &trouble) {
                    (None, Some(reason)) => tracing::warn!(%reason, "cannot take part in the election"),
                    (Some(_), None) => tracing::info!("taking part in the election again"),
                    _ => {}
                }
                *last = trouble;
                drop(last);
                if stopped.recv_timeout((lease / 16).min(PAUSE_MAX)) != Err(RecvTimeoutError::Timeout) {
                    return candidate.withdraw(&node);
                }
            }
        };
        let thread = thread::Builder::new().name("election".into()).spawn(campaign);
        let thread = thread.map_err(|error| Failure::io("start a thread", error))?;
        Ok(Some(Self { running: Some((stop, thread)), trouble, lease }))
    }

    /// Fails if a bug has ended the thread, since the node would never hear of another leader.
    pub fn check(&self) -> Result<()> {
        match self.running.as_ref().is_some_and(|(_, thread)| thread.is_finished()) {
            true => Err(Exit::Other.because("the election has stopped after a bug in tensorwire")),
            false => Ok(()),
        }
    }

    /// Waits until a leader lists the node; false if it is `interrupted` first.
    ///
    /// etcd has `wait` to answer. A dead leader's key may then take a lease to go.
    pub fn await_listing(
        &self,
        node: &Node,
        wait: Duration,
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<bool> {
        let started = Instant::now();
        while !interrupted() {
            let asked = Instant::now();
            let reason = match node.nodes(WATCH_INTERVAL) {
                Ok(nodes) if nodes.iter().any(|listed| listed.id == node.id()) => return Ok(true),
                Ok(_) => format!(
                    "the leader has not taken it; a cluster has at most {} nodes",
                    tensorwire::limits::NODES_MAX
                ),
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    "the leader that etcd names does not answer".into()
                }
                Err(error) => return Err(error.into()),
            };
            let trouble = self.trouble.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let patience = if trouble.is_some() { wait } else { wait.max(self.lease * 3) };
            if started.elapsed() >= patience {
                return Err(
                    Exit::NoNode.because(format!("cannot join the cluster: {}", trouble.unwrap_or(reason)))
                );
            }
            thread::sleep(WATCH_INTERVAL.saturating_sub(asked.elapsed()));
        }
        Ok(false)
    }
}

impl Drop for Election {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
