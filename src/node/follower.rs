//! A joined node's listener: it gives each peer its store, and sends it on to the leader.

use std::sync::Arc;

use crate::error::{Result, error};
use crate::link::Conn;
use crate::peer::Peer;
use crate::wire::message::Greeting;

/// `member` is the peer that stands for this node at the leader.
pub(super) async fn refer(member: Arc<Peer>, mut conn: Conn, greeting: Greeting) -> Result<()> {
    let welcome = match greeting {
        Greeting::Node => member.referral().map_err(|_| error!(Unavailable, "the node is closing")),
        _ => Err(error!(PeerLost, "a node now has this address")),
    };
    conn.send(&welcome).await?;
    welcome?;
    // The peer says no more. It keeps the connection to see this node end.
    conn.receive().await
}
