//! A link on tokio, which exists only once both ends have proved the token.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::{Link, broken};
use crate::error::{Error, Result, ensure, error};
use crate::os::socket::Listener;
use crate::os::{self, Fd};
use crate::wire::handshake::{self, Hello, REFUSAL, Role, Secret};
use crate::wire::message::Greeting;

/// Connections of one listener that have not yet proved the token: an eighth of `ulimit -n`, within these.
const HANDSHAKES_MAX: std::ops::RangeInclusive<u64> = 16..=1024;
/// While there are that many, the oldest makes way for the next once it has had this long.
const HANDSHAKE_TIME_MIN: Duration = Duration::from_secs(1);
/// How long a connection has to prove the token and greet.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Bounds a set-up step.
pub(crate) async fn within<T>(timeout: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(timeout, step).await;
    result.unwrap_or_else(|_| Err(error!(PeerLost, "no answer within {timeout:?}")))
}

#[derive(Debug)]
pub(crate) struct Conn(AsyncFd<Link>);

impl Conn {
    fn new(socket: Fd) -> Result<Self> {
        // SAFETY: a link owns one descriptor for its whole life, and is never swapped for another in place.
        let registered = unsafe { AsyncFd::register(Link::new(socket)) };
        registered.map(Self).map_err(|cause| Error::os("watch a socket", cause))
    }

    pub async fn dial(socket: Fd, secret: &Secret, greeting: &Greeting) -> Result<Self> {
        let mut conn = Self::new(socket)?;
        let hellos = conn.exchange_hellos(Role::Dialler).await?;
        conn.link().queue_bytes(&secret.prove(Role::Dialler, &hellos));
        secret.verify(Role::Acceptor, &hellos, conn.receive_bytes().await?)?;
        conn.send(greeting).await?;
        Ok(conn)
    }

    async fn accept(socket: Fd, secret: &Secret) -> Result<(Self, Greeting)> {
        let mut conn = Self::new(socket)?;
        let hellos = conn.exchange_hellos(Role::Acceptor).await?;
        let verdict = secret.verify(Role::Dialler, &hellos, conn.receive_bytes().await?);
        let proof = if verdict.is_ok() { secret.prove(Role::Acceptor, &hellos) } else { REFUSAL };
        conn.link().queue_bytes(&proof);
        conn.flush().await?;
        verdict?;
        let greeting = conn.receive().await?;
        Ok((conn, greeting))
    }

    /// Returns the dialler's hello, then the acceptor's.
    async fn exchange_hellos(&mut self, role: Role) -> Result<[Hello; 2]> {
        let ours = handshake::hello(os::random()?);
        self.link().queue_bytes(&ours);
        let theirs = self.receive_bytes().await?;
        handshake::check_hello(&theirs)?;
        Ok(if role == Role::Dialler { [ours, theirs] } else { [theirs, ours] })
    }

    pub fn link(&mut self) -> &mut Link {
        self.0.get_mut()
    }

    pub fn into_link(self) -> Link {
        self.0.into_inner()
    }

    pub async fn send(&mut self, message: &(impl Serialize + Sync)) -> Result<()> {
        self.link().queue(message);
        self.flush().await
    }

    pub async fn flush(&mut self) -> Result<()> {
        while !self.link().flush()? {
            self.exchange(false).await?;
        }
        Ok(())
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(message) = self.link().take()? {
                return Ok(message);
            }
            self.exchange(true).await?;
        }
    }

    async fn receive_bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.flush().await?;
        loop {
            if let Some(bytes) = self.link().take_bytes() {
                return Ok(bytes);
            }
            self.exchange(true).await?;
            ensure!(self.link().fds_in.is_empty(), Io, "the other end sent descriptors before its proof");
        }
    }

    /// Waits until the socket is ready, then writes what is queued and, if asked, reads once.
    /// Cancelling it loses nothing.
    pub async fn exchange(&mut self, read: bool) -> Result<()> {
        let write = self.link().unsent_bytes() > 0;
        let interest = match (read, write) {
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (true, false) => Interest::READABLE,
            (false, _) => Interest::WRITABLE,
        };
        let mut guard = self.0.ready_mut(interest).await.map_err(broken)?;
        if read && guard.ready().is_readable() && !guard.get_inner_mut().fill()? {
            guard.clear_ready_matching(Ready::READABLE);
        }
        if write && guard.ready().is_writable() && !guard.get_inner_mut().flush()? {
            guard.clear_ready_matching(Ready::WRITABLE);
        }
        Ok(())
    }
}

/// The connections of one listener that have yet to prove the token, and their limited places.
struct PendingHandshakes {
    places: Arc<Semaphore>,
    /// Oldest first. Dropping a sender ends its handshake.
    started: VecDeque<(Instant, oneshot::Sender<()>)>,
}

impl PendingHandshakes {
    fn new() -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let places =
            (descriptors.unwrap_or(u64::MAX) / 8).clamp(*HANDSHAKES_MAX.start(), *HANDSHAKES_MAX.end());
        Self { places: Arc::new(Semaphore::new(places as usize)), started: VecDeque::new() }
    }

    /// A place, and a receiver that closes when the place is needed for another connection.
    async fn enter(&mut self) -> (Option<OwnedSemaphorePermit>, oneshot::Receiver<()>) {
        self.started.retain(|handshake| !handshake.1.is_closed());
        let due = self.started.front().map_or_else(Instant::now, |oldest| oldest.0) + HANDSHAKE_TIME_MIN;
        let place = || Arc::clone(&self.places).acquire_owned();
        let permit = match tokio::time::timeout_at(due, place()).await {
            Ok(permit) => permit,
            Err(_) => {
                self.started.pop_front();
                place().await
            }
        };
        let (stays, evicted) = oneshot::channel();
        self.started.push_back((Instant::now(), stays));
        (permit.ok(), evicted)
    }
}

/// Lets through the connections of a listener that prove the token.
#[derive(Debug)]
pub(crate) struct Acceptor {
    pub listener: Listener,
    pub secret: Secret,
}

impl Acceptor {
    /// Runs `serve` for each connection, in a task of its own.
    pub async fn run<F>(self, serve: impl Fn(Conn, Greeting) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send,
    {
        let mut pending = PendingHandshakes::new();
        loop {
            let (socket, secret, serve) = (self.listener.accept().await, self.secret.clone(), serve.clone());
            let (permit, evicted) = pending.enter().await;
            tokio::spawn(async move {
                let from = os::socket::remote_address(&socket)
                    .map_or_else(|_| "this machine".into(), |from| from.to_string());
                let accepted = tokio::select! {
                    biased;
                    accepted = within(HANDSHAKE_TIMEOUT, Conn::accept(socket, &secret)) => accepted,
                    _ = evicted => Err(error!(PeerLost, "it was silent while others waited")),
                };
                drop(permit);
                match accepted {
                    Ok((conn, greeting)) => {
                        if let Err(error) = serve(conn, greeting).await {
                            tracing::debug!(from, %error, "a connection ended");
                        }
                    }
                    Err(error) if error.kind() == crate::ErrorKind::PeerLost => {
                        tracing::debug!(from, %error, "a handshake ended early")
                    }
                    Err(error) => tracing::warn!(from, %error, "refused a connection"),
                }
            });
        }
    }
}
