//! Opens the wire from one of this peer's devices to another peer's.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use super::setup::Setup;
use crate::error::{Error, Result};
use crate::id::PeerId;
use crate::link::{Conn, Link, within};
use crate::order::RankId;
use crate::os::thread::caught;
use crate::transport::ordered::Connector;
use crate::wire::directory::Contact;
use crate::wire::message::Greeting;

struct ToPeer {
    setup: Weak<Setup>,
    other: Contact,
    node_ip: IpAddr,
}

impl Setup {
    pub fn connector(self: &Arc<Self>, other: &Contact, node_ip: IpAddr) -> Arc<dyn Connector> {
        Arc::new(ToPeer { setup: Arc::downgrade(self), other: other.clone(), node_ip })
    }
}

impl Connector for ToPeer {
    fn peer(&self) -> PeerId {
        self.other.peer
    }

    fn dial(&self, from: RankId, to: RankId, then: Box<dyn FnOnce(Result<Link>) + Send>) {
        let Some(setup) = self.setup.upgrade() else { return };
        let (other, node_ip) = (self.other.clone(), self.node_ip);
        setup.runtime.clone().spawn(async move {
            let greeting = Greeting::Device { peer: setup.peer(), from: from.0, to: to.0 };
            let called = within(setup.settings.stall_timeout, setup.call(&other, node_ip, &greeting));
            let called = caught(called).await.unwrap_or_else(|panic| Err(Error::of_panic("a call", &*panic)));
            then(called.map(Conn::into_link));
        });
    }
}
