//! `tcp`: several sockets beside the link, with vectored I/O on the two views unless staging is faster.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use tokio::sync::mpsc;

use super::lanes::{LaneIo, Receiver, Sender};
use super::registry::{HostSpec, Spec};
use super::{Backend, Config, Opening, OwnerEnd, ReaderEnd, Workers};
use crate::error::{Result, ensure, error};
use crate::layout::Batch;
use crate::limits::SMALL_BYTES_MAX;
use crate::link::vectored::{self, len_bytes, long_runs};
use crate::link::{Conn, broken};
use crate::memory::copy::{self, STAGING_BYTES, Stores, with_staging};
use crate::os::thread::lock;
use crate::os::{self, Fd, socket, splice};
use crate::wire::handshake::Secret;
use crate::wire::message::Greeting;

/// Less than this at once, or shorter runs, are copied sooner than they are spliced.
const SPLICED_BYTES_MIN: u64 = 256 << 10;
const SPLICED_RUN_BYTES_MIN: u64 = 4096;

pub(super) const SPEC: Spec = Spec::Host(HostSpec {
    shares_memory: false,
    fallback: None,
    inline_bytes: |config| config.tcp_inline_bytes,
    probe,
    // Listening is its test, and need not happen on loopback.
    enable: |_, _| Ok(true),
    start: |backends, _| Ok(backends.tcp.clone()),
});

fn probe() -> Result<Vec<String>> {
    let bound =
        std::net::TcpListener::bind("127.0.0.1:0").or_else(|_| std::net::TcpListener::bind("[::1]:0"));
    bound.map(|_| Vec::new()).map_err(|cause| {
        error!(Unsupported, "cannot listen on loopback: {cause}; bring it up with `ip link set lo up`")
    })
}

pub(super) struct Tcp {
    workers: Arc<Workers>,
    secret: Secret,
    streams: usize,
    splices: bool,
    /// Channels that are waiting for their sockets, by ticket.
    opening: Mutex<FxHashMap<u64, mpsc::Sender<Conn>>>,
}

impl Tcp {
    pub const STREAMS_MAX: usize = 64;
    /// Up to here, waking the copy threads of two peers and a second round trip cost more than they gain.
    pub const INLINE_BYTES_MAX: u64 = 4 << 20;

    pub fn parse_inline_bytes(text: &str) -> Result<u64> {
        let len_bytes = crate::parse_size(text)?;
        ensure!(
            (SMALL_BYTES_MAX..=Self::INLINE_BYTES_MAX).contains(&len_bytes),
            InvalidArgument,
            "it must be from 64KiB to 4MiB"
        );
        Ok(len_bytes)
    }

    pub fn new(config: &Config, workers: &Arc<Workers>, secret: &Secret) -> Self {
        let Config { streams, splices, .. } = *config;
        let (workers, secret) = (Arc::clone(workers), secret.clone());
        Self { workers, secret, streams, splices, opening: Mutex::default() }
    }

    /// Hands a connection that greeted with `Greeting::Lane` to its channel.
    pub fn admit(&self, ticket: u64, conn: Conn) -> Result<()> {
        let admitted = lock(&self.opening).get(&ticket).is_some_and(|channel| channel.try_send(conn).is_ok());
        ensure!(admitted, Io, "no channel is waiting for this stream");
        Ok(())
    }

    /// Takes the sockets that the other end of a link opens with [`Self::dial_streams`].
    pub async fn accept_streams(&self, conn: &mut Conn) -> Result<Vec<Conn>> {
        let count: usize = conn.receive().await?;
        let is_allowed = (1..=Self::STREAMS_MAX).contains(&count);
        ensure!(is_allowed, LimitExceeded, "the reader asked for {count} streams");
        let (ticket, (admit, mut admitted)) = (os::random_u64()?, mpsc::channel(count));
        lock(&self.opening).retain(|_, channel| !channel.is_closed());
        lock(&self.opening).insert(ticket, admit);
        conn.send(&ticket).await?;
        let mut streams = Vec::new();
        while streams.len() < count {
            streams.push(admitted.recv().await.ok_or_else(|| error!(Closed, "the peer is closing"))?);
        }
        // Until it has this answer the reader sends nothing on the streams, so they are handed over empty.
        conn.send(&()).await?;
        Ok(streams)
    }

    pub async fn dial_streams(&self, conn: &mut Conn, count: usize) -> Result<Vec<Conn>> {
        let address = socket::remote_address(conn.link().socket()).map_err(broken)?;
        conn.send(&count).await?;
        let greeting = Greeting::Lane { ticket: conn.receive().await? };
        let mut streams = Vec::new();
        while streams.len() < count {
            let socket = socket::connect_tcp(address).await.map_err(broken)?;
            streams.push(Conn::dial(socket, &self.secret, &greeting).await?);
        }
        conn.receive::<()>().await?;
        Ok(streams)
    }

    fn sockets(&self, streams: Vec<Conn>) -> Result<Vec<Socket>> {
        let socket = |stream: Conn| {
            let fd = stream.into_link().into_socket()?;
            socket::unpace_loopback(&fd);
            Ok(Socket { fd: Arc::new(fd), splices: self.splices })
        };
        streams.into_iter().map(socket).collect()
    }

    /// Unless it `has_lanes`, it only keeps what is served, and the reader opens no receiver.
    pub async fn open_sender(&self, conn: &mut Conn, has_lanes: bool) -> Result<Sender> {
        let streams = if has_lanes { self.accept_streams(conn).await? } else { Vec::new() };
        Sender::new(self.sockets(streams)?, &self.workers)
    }

    pub async fn open_receiver(&self, conn: &mut Conn) -> Result<Receiver> {
        Receiver::new(self.sockets(self.dial_streams(conn, self.streams).await?)?, &self.workers)
    }
}

impl Backend for Tcp {
    fn open_owner<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn OwnerEnd> {
        Box::pin(async move { Ok(Box::new(self.open_sender(conn, true).await?) as Box<dyn OwnerEnd>) })
    }

    fn open_reader<'a>(&'a self, conn: &'a mut Conn) -> Opening<'a, dyn ReaderEnd> {
        Box::pin(async move { Ok(Box::new(self.open_receiver(conn).await?) as Box<dyn ReaderEnd>) })
    }
}

struct Socket {
    fd: Arc<Fd>,
    splices: bool,
}

fn are_worth_splicing(runs: &[libc::iovec]) -> bool {
    // The first and the last may have been cut.
    len_bytes(runs) >= SPLICED_BYTES_MIN.max(SPLICED_RUN_BYTES_MIN * (runs.len() as u64 - 1))
}

impl LaneIo for Socket {
    const SENDER_EVENTS: EventFlags = EventFlags::IN.union(EventFlags::OUT);

    fn socket(&self) -> &Arc<Fd> {
        &self.fd
    }

    unsafe fn send(&mut self, batch: &Batch, range: Range<u64>) -> Result<u64> {
        if let Some(mut runs) = long_runs(batch, range.clone()) {
            // Spliced pages may be read after a recall. Like filler, what they then hold fails the check.
            let splices = self.splices && are_worth_splicing(&runs);
            return match splices.then(|| splice::send(&self.fd, &runs)).flatten() {
                Some(Ok(len)) => Ok(len as u64),
                Some(Err(Errno::AGAIN)) => Ok(0),
                Some(Err(cause)) => Err(broken(cause)),
                // SAFETY: the caller vouches for the batch.
                None => unsafe { vectored::send(&self.fd, &mut runs) },
            };
        }
        // SAFETY: likewise, and `len` is at most the size of the staging buffer.
        with_staging(|address| unsafe {
            let len = STAGING_BYTES.min(range.end - range.start);
            copy::gather(batch, range.start..range.start + len, address, Stores::Packing);
            vectored::send(&self.fd, &mut [copy::iovec((address, len))])
        })
    }

    unsafe fn receive(&mut self, batch: &Batch, range: Range<u64>, stores: Stores) -> Result<u64> {
        // SAFETY: the same contract.
        unsafe { vectored::receive(&self.fd, batch, range, stores) }
    }
}
