//! A node of the test's own, and connections that have its token and follow no protocol.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::arbitrary::no_address;
use crate::error::{ErrorKind, Result};
use crate::id::{MemberId, OfferId, OpId, PeerId};
use crate::layout::{Batch, Layout, SgList};
use crate::link::{Acceptor, Conn, Link};
use crate::os::socket::{self, Listener};
use crate::os::thread::Runtime;
use crate::wire::directory::{
    Contact, Join, KeyList, Keys, Listing, ListingReason, OfferFlags, Reply, Request,
};
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, ToReader, Transport, Welcome};
use crate::{DType, Node, NodeOptions, Op, Peer, PeerOptions, Tensor, View};

pub const PATIENCE: Duration = Duration::from_secs(60);
/// Fills what lies around and between the elements of a view. No element has it.
pub const CANARY: u8 = 0xEE;

pub struct MockLink(pub Link);

impl MockLink {
    fn wait(&self, events: PollFlags) {
        let mut socket = [PollFd::new(self.0.socket(), events)];
        let patience = Timespec::try_from(PATIENCE).unwrap();
        assert_ne!(rustix::event::poll(&mut socket, Some(&patience)), Ok(0), "the other end hangs");
    }

    /// If the other end has hung up, the next `receive` says so.
    pub fn send(&mut self, message: &impl Serialize) {
        self.0.queue(message);
        while self.0.flush() == Ok(false) {
            self.wait(PollFlags::OUT);
        }
    }

    /// `None` once the other end has hung up.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some(message) = self.0.take().unwrap() {
                return Some(message);
            }
            if !self.0.fill().ok()? {
                self.wait(PollFlags::IN);
            }
        }
    }

    /// The next message of an owner, and the payload that it announces.
    pub fn receive_with_payload(&mut self) -> Option<(ToReader, Vec<u8>)> {
        let message = self.receive()?;
        let len = if let ToReader::Verdict { payload_bytes, .. } = message { payload_bytes } else { 0 };
        let (mut payload, mut landed) = (vec![0u8; len as usize], 0);
        let target =
            Batch::from_iter([SgList::contiguous(payload.as_mut_ptr().expose_provenance() as u64, len)]);
        while landed < len {
            // SAFETY: the target is the vector's.
            match unsafe { self.0.take_payload(&target, landed..len) }.ok()? {
                0 => self.wait(PollFlags::IN),
                more => landed += more,
            }
        }
        Some((message, payload))
    }

    /// The first message that `choose` takes.
    pub fn until<T: DeserializeOwned, U>(&mut self, choose: impl FnMut(T) -> Option<U>) -> Option<U> {
        std::iter::from_fn(|| self.receive()).find_map(choose)
    }
}

/// The connections to a listener of the mock's.
pub struct MockListener {
    callers: mpsc::Receiver<(MockLink, Greeting)>,
    task: tokio::task::AbortHandle,
    pub address: Option<SocketAddr>,
}

impl MockListener {
    pub fn accept(&self) -> (MockLink, Greeting) {
        self.callers.recv_timeout(PATIENCE).expect("somebody calls")
    }
}

impl Drop for MockListener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Testbed {
    pub node: Node,
    token: String,
    runtime: Runtime,
}

impl Testbed {
    pub fn new() -> Self {
        let token = crate::os::random_u64().unwrap().to_string();
        let options = NodeOptions::default().token(&token).lease(PATIENCE).store_bytes(1 << 20);
        Self { node: Node::start(&options).unwrap(), token, runtime: Runtime::start("mock").unwrap() }
    }

    pub fn options(&self) -> PeerOptions {
        PeerOptions::default().address(self.node.address()).token(&self.token).stall_timeout(PATIENCE)
    }

    pub fn peer(&self) -> Peer {
        Peer::connect(&self.options()).unwrap()
    }

    /// `other` is a peer of this testbed's node.
    pub fn dial(&self, other: &Contact, transport: Transport, greeting: Greeting) -> MockLink {
        let (secret, name) = (Secret::new(&self.token), other.socket_name());
        let address = SocketAddr::new(self.node.local_address().ip(), other.tcp.unwrap().port());
        let dialled = self.runtime.run(async move {
            let socket = match transport {
                Transport::Shm => socket::connect_abstract(&name).await,
                _ => socket::connect_tcp(address).await,
            };
            Ok(Conn::dial(socket.unwrap(), &secret, &greeting).await?.into_link())
        });
        MockLink(dialled.unwrap())
    }

    /// A connection to the node that has not introduced itself.
    pub fn greet(&self) -> (MockLink, Welcome) {
        let node = Contact { tcp: Some(self.node.local_address()), ..no_address(PeerId(0)) };
        let mut link = self.dial(&node, Transport::Tcp, Greeting::Node);
        let welcome = link.receive::<Result<Welcome>>().unwrap().unwrap();
        (link, welcome)
    }

    /// A connection to the node that has a lease.
    pub fn session(&self, contact: &Contact) -> MockLink {
        let (mut link, _) = self.greet();
        link.send(contact);
        link.send(&Request::Renew { sent_at: Duration::ZERO });
        link.until(|reply| matches!(reply, Reply::Renewed { .. }).then_some(())).unwrap();
        link
    }

    /// Listens at the unix socket of `peer`, or else on loopback.
    pub fn listen(&self, peer: Option<PeerId>) -> MockListener {
        let (secret, (admit, callers)) = (Secret::new(&self.token), mpsc::channel());
        let opened = self.runtime.run(async move {
            let (listener, address) = match peer {
                Some(peer) => (Listener::abstract_name(&no_address(peer).socket_name())?, None),
                None => Listener::tcp(&[([127, 0, 0, 1], 0).into()]).map(|bound| (bound.0, Some(bound.1)))?,
            };
            let serve = move |conn: Conn, greeting| {
                let _ = admit.send((MockLink(conn.into_link()), greeting));
                std::future::ready(Ok(()))
            };
            Ok((tokio::spawn(Acceptor { listener, secret }.run(serve)).abort_handle(), address))
        });
        opened.map(|(task, address)| MockListener { callers, task, address }).unwrap()
    }
}

pub fn new_peer_id() -> PeerId {
    PeerId(crate::os::random_u64().unwrap())
}

pub fn keys(keys: KeyList) -> Keys {
    Keys { op: OpId(1), first: 0, keys, version: None }
}

pub fn join(member: u64, name: &str, rank: u32, size: u32) -> Request {
    Request::Join(Join { member: MemberId(member), name: name.into(), rank, size, wait: PATIENCE })
}

/// Announces a new offer that is shaped like a [`CanaryView`].
pub fn announce(key: &str, stored: bool) -> Request {
    let (offer, key, reason) = (OfferId(1), key.into(), ListingReason::New);
    let footprint = CanaryView::new(false).view.layout().footprint();
    let flags = OfferFlags { stored, ..OfferFlags::default() };
    let listing = Listing { offer, key, version: 0, footprint, flags, meta: Vec::new(), reason };
    Request::Announce { listings: vec![listing] }
}

/// A view of `uint8` of shape `[4, 2]` with canaries on both sides and in every gap.
pub struct CanaryView {
    memory: View,
    pub view: View,
}

impl CanaryView {
    const BYTES: usize = 256;
    const START: usize = 64;
    const STRIDES: [i64; 2] = [16, 3];
    pub const CONTENTS: [u8; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

    pub fn new(mappable: bool) -> Self {
        let shape = [Self::BYTES as u64];
        let memory = match mappable {
            true => Tensor::empty(DType::U8, &shape).unwrap().view(),
            false => {
                let mut bytes = vec![0u8; Self::BYTES];
                let data = bytes.as_mut_ptr();
                // SAFETY: the view owns the vector, which nothing else uses.
                unsafe { View::from_raw(data, DType::U8, &shape, None, true, Some(Arc::new(bytes))) }.unwrap()
            }
        };
        memory.copy_from(&[CANARY; Self::BYTES]).unwrap();
        let data = (memory.layout().dense_address().unwrap() as usize + Self::START) as *mut u8;
        let (strides, owner) = (&Self::STRIDES, Arc::new(memory.clone()));
        // SAFETY: the elements lie in `memory`, which the view keeps.
        let view =
            unsafe { View::from_raw(data, DType::U8, &[4, 2], Some(strides), true, Some(owner)) }.unwrap();
        view.copy_from(&Self::CONTENTS).unwrap();
        Self { memory, view }
    }

    #[track_caller]
    pub fn assert_canaries_live(&self) {
        let elements =
            Layout::strided(Self::START as u64, DType::U8, &[4, 2], Some(&Self::STRIDES)).unwrap().sg_list();
        let mut bytes = self.memory.to_vec();
        elements.runs(0..8).for_each(|(at, _)| bytes[at as usize] = CANARY);
        assert_eq!(bytes, [CANARY; Self::BYTES]);
    }
}

#[track_caller]
pub fn cancel(op: &Op) {
    op.cancel();
    assert!(op.wait(PATIENCE), "a cancelled op hangs");
    // The mock may name any kind of error, but has only short words for it.
    if let Some(error) = op.result().err().filter(|error| error.kind() == ErrorKind::Internal) {
        assert!(!error.message().contains("bug"), "{error}");
    }
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
