//! The node of a job on one machine that names none.
//!
//! The first rank to bind the job's abstract socket is the host: it runs the node, and tells the
//! others its address. They stay connected, so it knows when all have left, and they know when it
//! has. They then choose a new host in the same way, which takes over the port. Nothing is on disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::error::{ErrorKind, Result};
use crate::link::{Acceptor, Conn, within};
use crate::node::{Node, NodeOptions};
use crate::os::socket::{self, Listener};
use crate::os::thread::Runtime;
use crate::os::token;
use crate::wire::handshake::Secret;
use crate::wire::message::Greeting;

/// How long a host that closes waits for the other ranks. Handing over loses what they have stored.
const LINGER: Duration = Duration::from_secs(10);
/// How long it waits if some ranks never came, for the others' joins to run out as its own has.
const LINGER_INCOMPLETE: Duration = Duration::from_secs(1);
/// How long a rank tries to become the host or to reach it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// What a host knows of the other ranks.
#[derive(Debug, Clone, Copy, Default)]
struct Clients {
    present: u32,
    /// Whether the job's first host still waits for some.
    awaited: bool,
}

#[derive(Clone)]
struct Rank {
    job: String,
    secret: Secret,
    node: NodeOptions,
    clients: watch::Sender<Clients>,
}

enum Role {
    Host(Node, Listener),
    Client(Conn),
}

/// One rank's share in the node. Dropping the host's waits for the others, so a forked child must not drop it.
pub(super) struct SharedNode {
    runtime: Runtime,
    clients: watch::Receiver<Clients>,
}

impl SharedNode {
    /// Also gives the node's address.
    pub fn find(job: &str, size: u32, token: &Option<String>) -> Result<(Self, String)> {
        let (secret, runtime) = (token::secret(token)?, Runtime::start("launch")?);
        let (sender, clients) = watch::channel(Clients::default());
        let node = NodeOptions { token: token.clone(), ..NodeOptions::default() };
        let rank = Rank { job: job.into(), secret, node, clients: sender };
        let address = runtime.run(async move {
            let (role, address) = rank.host_or_connect().await?;
            tokio::spawn(rank.run(role, address.clone(), size - 1));
            Ok(address)
        });
        let address = address.map_err(|error| error.context("cannot find the job's own node"))?;
        Ok((Self { runtime, clients }, address))
    }
}

impl Drop for SharedNode {
    fn drop(&mut self) {
        let mut clients = self.clients.clone();
        let linger = if clients.borrow().awaited { LINGER_INCOMPLETE } else { LINGER };
        let _ = self.runtime.run(async move {
            let _ = tokio::time::timeout(linger, clients.wait_for(|clients| clients.present == 0)).await;
            Ok(())
        });
    }
}

impl Rank {
    /// Becomes the host or a client, and gives the node's address.
    async fn host_or_connect(&self) -> Result<(Role, String)> {
        let key = format!("{} {:?} {}", rustix::process::getuid().as_raw(), self.node.listen, self.job);
        let (name, started) = (format!("tensorwire-job-{}", blake3::hash(key.as_bytes())), Instant::now());
        loop {
            let found = match Listener::abstract_name(&name) {
                Ok(listener) => Node::start(&self.node).map(|node| {
                    let address = node.address().to_owned();
                    (Role::Host(node, listener), address)
                }),
                Err(taken) if taken.kind() == ErrorKind::Io => {
                    within(CONNECT_TIMEOUT, self.connect(&name)).await
                }
                Err(error) => Err(error),
            };
            // The host may be coming or going, and the last one's port may not be free yet.
            let passing =
                |kind| kind == ErrorKind::PeerLost || (kind == ErrorKind::Io && self.node.listen.is_some());
            match found {
                Err(error) if passing(error.kind()) && started.elapsed() < CONNECT_TIMEOUT => {
                    tokio::time::sleep(RETRY_PAUSE + started.elapsed() / 8).await;
                }
                found => return found,
            }
        }
    }

    async fn connect(&self, name: &str) -> Result<(Role, String)> {
        let socket = socket::connect_abstract(name).await.map_err(crate::link::broken)?;
        let mut conn = Conn::dial(socket, &self.secret, &Greeting::Node).await?;
        let address = conn.receive().await?;
        Ok((Role::Client(conn), address))
    }

    /// Plays the role, and those that follow from it, until the runtime stops.
    async fn run(mut self, mut role: Role, address: String, others: u32) {
        let mut expected = Some(others);
        loop {
            match role {
                Role::Host(node, listener) => return self.host(node, listener, expected).await,
                Role::Client(mut conn) => drop(conn.receive::<()>().await),
            }
            (self.node.listen, expected) = (Some(address.clone()), None);
            role = match self.host_or_connect().await {
                Ok((role, _)) => role,
                Err(error) => return tracing::warn!(%error, "no rank could take over the job's node"),
            };
        }
    }

    async fn host(self, node: Node, listener: Listener, expected: Option<u32>) {
        let (address, clients) = (Arc::<str>::from(node.address()), self.clients.clone());
        clients.send_modify(|clients| clients.awaited = expected.is_some());
        let admit = Acceptor { listener, secret: self.secret }.run(move |mut conn, _| {
            let (address, clients) = (Arc::clone(&address), clients.clone());
            async move {
                clients.send_modify(|clients| clients.present += 1);
                let left = async { conn.send(&address).await.and(conn.receive::<()>().await) }.await;
                clients.send_modify(|clients| clients.present -= 1);
                left
            }
        });
        // Once all have come the name is free, so the job's next program gets a node of its own.
        let mut clients = self.clients.subscribe();
        tokio::select! {
            () = admit => {}
            _ = clients.wait_for(|clients| Some(clients.present) == expected) => {}
        }
        self.clients.send_modify(|clients| clients.awaited = false);
        std::future::pending::<()>().await;
    }
}
