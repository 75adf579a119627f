//! Takes a leader's dismissal to a member that it has lost, at the address where that member serves readers.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::directory::Delivery;
use crate::error::Result;
use crate::link::Conn;
use crate::os::{self, socket};
use crate::wire::directory::Contact;
use crate::wire::handshake::Secret;
use crate::wire::message::Greeting;

/// The first pause between attempts. A process that is dying may take a connection, and then drop it.
const PAUSE: Duration = Duration::from_millis(1);

/// `host` is where the member's connection came from. `None` is no answer within `patience`.
pub(super) async fn deliver(
    to: &Contact,
    host: Option<IpAddr>,
    secret: &Secret,
    patience: Duration,
) -> Option<Delivery> {
    let attempts = async {
        let mut pause = PAUSE;
        loop {
            if let Some(delivery) = attempt(to, host, secret).await {
                return delivery;
            }
            tokio::time::sleep(pause).await;
            pause = pause.saturating_mul(4);
        }
    };
    tokio::time::timeout(patience, attempts).await.ok()
}

async fn attempt(to: &Contact, host: Option<IpAddr>, secret: &Secret) -> Option<Delivery> {
    let on_this_machine = to.machine == os::machine();
    // Only such a member shares the leader's loopback and its abstract sockets.
    let is_near = on_this_machine && host.is_none_or(|host| host.is_loopback());
    let mut connected = None;
    if to.local && on_this_machine {
        connected =
            Some(socket::connect_abstract(&to.socket_name()).await).filter(|it| it.is_ok() || is_near);
    }
    if !matches!(connected, Some(Ok(_)))
        && let Some(address) = to.tcp
    {
        let ip = if address.ip().is_unspecified() { host? } else { address.ip() };
        if ip.is_loopback() && !is_near {
            return None;
        }
        connected = Some(socket::connect_tcp(SocketAddr::new(ip, address.port())).await);
    }
    let socket = match connected? {
        Ok(socket) => socket,
        Err(cause) => return socket::is_refusal(&cause).then_some(Delivery::Dead),
    };
    let mut conn = Conn::dial(socket, secret, &Greeting::Dismissal { to: to.peer }).await.ok()?;
    Some(conn.receive::<Result<()>>().await.ok()?.map_or(Delivery::Dead, |()| Delivery::Acknowledged))
}
