//! An engine's listeners: where they bind, and which part gets each connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{Mail, Role, Settings, Wiring};
use crate::error::{Result, error};
use crate::link::{Acceptor, broken, within};
use crate::os::socket::{self, Listener};
use crate::session::{self, Joined};
use crate::wire::message::Greeting;

pub(super) fn serve(acceptor: Acceptor, wiring: &Wiring<impl Role>) {
    let (connector, groups) = (Arc::clone(&wiring.connector), Arc::clone(&wiring.groups));
    let session = wiring.inbox.mailer(Mail::Session);
    tokio::spawn(acceptor.run(move |mut conn, greeting| {
        let (connector, groups, session) = (Arc::clone(&connector), Arc::clone(&groups), session.clone());
        within(connector.stall_timeout, async move {
            match greeting {
                Greeting::Rank { member, rank } => {
                    let member = groups.get(member);
                    conn.send(&member.as_ref().map(drop)).await?;
                    member.map(|member| member.admit(rank, conn))
                }
                Greeting::Dismissal { to } if to == connector.peer() => {
                    let (taken, taking) = tokio::sync::oneshot::channel();
                    session.post(session::Mail::Dismissed(taken));
                    taking.await.map_err(|_| error!(Closed, "the peer is closed"))?;
                    conn.send(&Result::<()>::Ok(())).await
                }
                greeting => connector.admit(conn, greeting).await,
            }
        })
    }));
}

/// The listener for links from other machines, and the address to advertise for it.
pub(super) async fn bind(settings: &Settings, joined: &Joined) -> Result<(Listener, SocketAddr)> {
    let mut toward_node = socket::local_address(joined.link.socket()).map_err(broken)?;
    toward_node.set_port(0);
    // Whoever reaches such a node from elsewhere reaches this machine, which has no better name here.
    let beside_open_node = joined.welcome.everywhere && toward_node.ip().is_loopback();
    let anywhere: IpAddr = if toward_node.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    // A node that takes its own clients on loopback has still joined a cluster that must reach its store.
    let is_too_near = |address: &&String| {
        let on_loopback = address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        settings.session.is_node && on_loopback && (beside_open_node || !toward_node.ip().is_loopback())
    };
    let candidates = match settings.listen.as_ref().filter(|address| !is_too_near(address)) {
        Some(address) => socket::resolve("the address to listen on", address, Some(0)).await?,
        None if beside_open_node => vec![SocketAddr::new(anywhere, 0)],
        None => vec![toward_node],
    };
    let (listener, mut address) = Listener::tcp(&candidates)?;
    if let Some(advertise) = &settings.advertise {
        let resolved = socket::resolve("the address to advertise", advertise, Some(address.port())).await?;
        let same_family = resolved.iter().find(|resolved| resolved.is_ipv4() == address.is_ipv4());
        address = *same_family.or(resolved.first()).unwrap_or(&address);
    } else if address.ip().is_unspecified() && !toward_node.ip().is_loopback() {
        address.set_ip(toward_node.ip());
    }
    Ok((listener, address))
}
