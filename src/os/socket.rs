//! Non-blocking stream sockets, and the addresses that users type.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Fd;
use crate::error::{Error, Result, error};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
/// The pause before trying again when a backlog is full or descriptors have run out.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// An idle connection to a machine that has vanished closes after about twice this.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Resolves `HOST:PORT`, or a bare `HOST` if there is a default port. `what` names the setting.
pub(crate) async fn resolve(what: &str, address: &str, default_port: Option<u16>) -> Result<Vec<SocketAddr>> {
    let (host, port) = split(what, address, default_port)?;
    let found = tokio::net::lookup_host((host, port)).await;
    Ok(found.map_err(|cause| error!(Unavailable, "cannot resolve {what} {address:?}: {cause}"))?.collect())
}

pub(crate) fn split<'a>(what: &str, address: &'a str, default_port: Option<u16>) -> Result<(&'a str, u16)> {
    let bare = |host: &'a str| host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let parts = match address.rsplit_once(':') {
        Some((host, port)) if bare(address).parse::<IpAddr>().is_err() => {
            port.parse().ok().map(|port| (bare(host), port))
        }
        _ => default_port.map(|port| (bare(address), port)),
    };
    let valid = |(host, _): &(&str, u16)| !host.is_empty() && !host.contains(['/', ' ', '[', ']']);
    parts.filter(valid).ok_or_else(|| {
        error!(InvalidArgument, "{what} {address:?} is not HOST:PORT, as in 127.0.0.1:7470 or [::1]:7470")
    })
}

fn stream_socket(family: AddressFamily) -> io::Result<Fd> {
    Ok(Fd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?)
}

fn tcp_socket(address: SocketAddr) -> io::Result<Fd> {
    let socket = stream_socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
    // Accepted sockets inherit these from their listener.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE / 8)?;
    Ok(socket)
}

/// Loopback is never congested, yet where the host's default is BBR it is paced. Reno is always there.
pub(crate) fn unpace_loopback(socket: &Fd) {
    if local_address(socket).ok().zip(remote_address(socket).ok()).is_some_and(|(a, b)| a.ip() == b.ip()) {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

fn watch(socket: Fd, interest: Interest) -> io::Result<AsyncFd<Fd>> {
    // SAFETY: an `Fd` owns one descriptor for its whole life.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

pub(crate) fn pair() -> io::Result<(Fd, Fd)> {
    #[cfg(test)]
    if crate::testing::kernel::is_on() {
        return Ok(crate::testing::kernel::with(|kernel| kernel.connect([kernel.process; 2])).into());
    }
    Fd::open_with(|list| {
        let (left, right) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok((list(left), list(right)))
    })
}

pub(crate) fn local_address(socket: &Fd) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

pub(crate) fn remote_address(socket: &Fd) -> io::Result<SocketAddr> {
    Ok(net::getpeername(socket)?.ok_or(Errno::NOTCONN)?.try_into()?)
}

/// The pid at the other end of a unix socket, if it is visible from this pid namespace.
pub(crate) fn remote_pid(socket: &Fd) -> Option<libc::pid_t> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    // SAFETY: it is three integers. rustix's wrapper cannot hold the pid 0 that the kernel may report.
    unsafe { read_option(socket, libc::SO_PEERCRED, &mut credentials) };
    (credentials.pid > 0).then_some(credentials.pid)
}

/// Names the network namespace; 0 before Linux 5.14.
pub(super) fn namespace_cookie() -> u64 {
    let mut cookie = 0;
    if let Ok(socket) = stream_socket(AddressFamily::UNIX) {
        // SAFETY: it is an integer.
        unsafe { read_option(&socket, libc::SO_NETNS_COOKIE, &mut cookie) };
    }
    cookie
}

/// Reads an option of `SOL_SOCKET`. If that fails, `value` stays as it is.
///
/// # Safety
/// Any bytes are a valid `T`.
unsafe fn read_option<T>(socket: &Fd, name: libc::c_int, value: &mut T) {
    let (into, mut len) = (std::ptr::from_mut(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and the caller takes any.
    unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, into, &mut len) };
}

pub(crate) async fn connect_tcp(address: SocketAddr) -> io::Result<Fd> {
    let socket = tcp_socket(address)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(cause) => return Err(cause.into()),
    }
    let socket = watch(socket, Interest::WRITABLE)?;
    drop(socket.writable().await?);
    sockopt::socket_error(socket.get_ref())??;
    let socket = socket.into_inner();
    // Dialling a free port of one's own machine can pick that same port, and connect to itself.
    if local_address(&socket)? == address {
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(socket)
}

/// Whether a connection has failed because nothing listens.
pub(crate) fn is_refusal(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::ConnectionRefused
}

/// Gives the socket back with `true` once it has something to read, or with `false` after `patience`.
///
/// An end before the first byte is a refusal, since that is how a proxy passes one on.
pub(crate) async fn await_first_byte(socket: Fd, patience: Duration) -> io::Result<(Fd, bool)> {
    let socket = watch(socket, Interest::READABLE)?;
    let _ = tokio::time::timeout(patience, socket.readable()).await;
    match net::recv(socket.get_ref(), &mut [0; 1], net::RecvFlags::PEEK) {
        Ok((0, _)) | Err(Errno::CONNRESET) => Err(Errno::CONNREFUSED.into()),
        Ok(_) => Ok((socket.into_inner(), true)),
        Err(Errno::AGAIN) => Ok((socket.into_inner(), false)),
        Err(cause) => Err(cause.into()),
    }
}

/// Sends an urgent byte, which the other machine acknowledges and keeps out of the stream.
///
/// The kernel's own keepalives come at most once a second.
pub(crate) fn send_keepalive(socket: &Fd) -> io::Result<()> {
    Ok(net::send(socket, &[0], net::SendFlags::OOB | net::SendFlags::NOSIGNAL).map(drop)?)
}

/// Whether the other machine has acknowledged all that was sent.
pub(crate) fn is_acknowledged(socket: &Fd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    status == 0 && bytes == 0
}

/// Whether connections of an earlier listener linger at this address, as they do for a minute after its end.
pub(crate) fn was_in_use(address: SocketAddr) -> bool {
    let Some(Ok(socket)) = (address.port() != 0).then(|| tcp_socket(address)) else { return false };
    let bound = net::bind(&socket, &address);
    // A child that is just being spawned may keep this socket for a moment.
    let _ = sockopt::set_socket_reuseaddr(&socket, true);
    bound == Err(Errno::ADDRINUSE)
}

/// Abstract names live in the network namespace, and vanish with their process.
pub(crate) async fn connect_abstract(name: &str) -> io::Result<Fd> {
    let socket = stream_socket(AddressFamily::UNIX)?;
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    loop {
        match net::connect(&socket, &address) {
            Err(Errno::AGAIN) => tokio::time::sleep(RETRY_PAUSE).await,
            result => return Ok(result.map(|()| socket)?),
        }
    }
}

/// A listening socket of the current runtime.
#[derive(Debug)]
pub(crate) struct Listener(AsyncFd<Fd>);

impl Listener {
    /// Binds the first of the addresses that can be bound.
    pub fn tcp(addresses: &[SocketAddr]) -> Result<(Self, SocketAddr)> {
        let bind = |address: SocketAddr| -> io::Result<_> {
            let socket = tcp_socket(address)?;
            sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
            net::bind(&socket, &address)?;
            // Set earlier, it could give two sockets one free port. Without it a successor could not bind this one.
            sockopt::set_socket_reuseaddr(&socket, true)?;
            let bound = local_address(&socket)?;
            Ok((Self::new(socket)?, bound))
        };
        let mut failure = error!(InvalidArgument, "the address to listen on resolves to nothing");
        for &address in addresses {
            match bind(address) {
                Ok(bound) => return Ok(bound),
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                    return Err(Error::os(format_args!("listen on {address}"), cause));
                }
                Err(cause) => failure = Error::os(format_args!("listen on {address}"), cause),
            }
        }
        Err(failure)
    }

    pub fn abstract_name(name: &str) -> Result<Self> {
        let bind = || {
            let socket = stream_socket(AddressFamily::UNIX)?;
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
            Self::new(socket)
        };
        bind().map_err(|cause| Error::os("listen on a unix socket", cause))
    }

    fn new(socket: Fd) -> io::Result<Self> {
        net::listen(&socket, BACKLOG)?;
        watch(socket, Interest::READABLE).map(Self)
    }

    /// The next connection. Failures, such as running out of descriptors, are logged once and waited out.
    pub async fn accept(&self) -> Fd {
        let accept = |socket: &Fd| Ok(Fd::open(|| net::accept_with(socket, FLAGS))?);
        let mut warned = false;
        loop {
            match self.0.async_io(Interest::READABLE, accept).await {
                Ok(socket) => return socket,
                Err(_) if warned => {}
                Err(cause) => tracing::warn!(%cause, "cannot accept a connection"),
            }
            warned = true;
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_on_loopback_is_not_paced() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Fd::open(|| Ok(stream.into())).unwrap();
        unpace_loopback(&socket);
        assert_eq!(sockopt::tcp_congestion(&socket).unwrap(), "reno");
    }

    #[test]
    fn addresses_split_into_host_and_port() {
        let parts = |address| split("address", address, Some(9)).unwrap();
        assert_eq!(parts("a:1"), ("a", 1));
        assert_eq!(parts("[::1]:2"), ("::1", 2));
        assert_eq!(parts("::1"), ("::1", 9));
        assert_eq!(parts("[::1]"), ("::1", 9));
        assert_eq!(parts("host"), ("host", 9));
        for address in ["", ":1", "a:", "a:70000", "tcp://a:1", "a b:1"] {
            assert!(split("address", address, Some(9)).is_err(), "{address}");
        }
        assert!(split("address", "host", None).is_err());
    }
}
