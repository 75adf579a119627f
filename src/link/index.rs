//! The leader's index: a seqlock table in which the peers of its machine find the directory's simple answers.

use std::sync::Arc;

use tokio::task::AbortHandle;

use super::{Acceptor, Conn};
use crate::error::{Result, ensure, error};
use crate::id::{NodeId, PeerId};
use crate::memory::SeqlockTable;
use crate::os::socket::{self, Listener};
use crate::wire::directory::{Contact, IndexChange, IndexEntry, WholeOffer, key_tag};
use crate::wire::handshake::Secret;
use crate::wire::message::Greeting;

/// It has an entry for each key, and one for each owner's contact. A slot takes a key of about 70 bytes.
type Answers = SeqlockTable<131_072, 16, { 1 << 19 }>;

#[derive(Debug)]
pub(crate) struct Index(Answers, Option<AbortHandle>);

impl Drop for Index {
    fn drop(&mut self) {
        if let Some(acceptor) = &self.1 {
            self.0.clear();
            acceptor.abort();
        }
    }
}

fn owner_tag(owner: PeerId) -> u64 {
    owner.0 >> 1
}

fn socket_name(node: NodeId, term: u64) -> String {
    format!("tensorwire-index-{node}-{term}")
}

impl Index {
    /// Makes an empty index, and starts a task that hands it to whoever proves the token. Dropping it empties it.
    pub fn serve(node: NodeId, term: u64, secret: Secret) -> Result<Self> {
        let (answers, memory) = Answers::create()?;
        let acceptor = Acceptor { listener: Listener::abstract_name(&socket_name(node, term))?, secret };
        let memory = Arc::new(memory);
        let give = move |mut conn: Conn, greeting| {
            conn.link().queue_fd(Arc::clone(&memory));
            async move {
                ensure!(matches!(greeting, Greeting::Node), Io, "it took the index for a peer");
                conn.send(&()).await
            }
        };
        Ok(Self(answers, Some(tokio::spawn(acceptor.run(give)).abort_handle())))
    }

    pub async fn open(node: NodeId, term: u64, secret: &Secret) -> Result<Self> {
        let socket = socket::connect_abstract(&socket_name(node, term)).await;
        let socket =
            socket.map_err(|cause| error!(Unavailable, "the leader is not on this machine: {cause}"))?;
        let mut conn = Conn::dial(socket, secret, &Greeting::Node).await?;
        conn.receive::<()>().await?;
        Answers::open(&conn.link().take_fd()?).map(|answers| Self(answers, None))
    }

    pub fn apply(&self, change: &IndexChange) {
        match change {
            IndexChange::Answer(answer) => {
                let IndexEntry { key, offer, owner } = &**answer;
                if self.0.is_crowded() {
                    self.0.grow();
                }
                if self.contact(owner.peer).as_ref() != Some(owner) {
                    self.0.insert(owner_tag(owner.peer), owner);
                }
                self.0.insert(key_tag(key), &(key, offer));
            }
            IndexChange::NoAnswer(key) => self.0.remove(key_tag(key)),
            IndexChange::Departed(peer) => self.0.remove(owner_tag(*peer)),
            IndexChange::All => self.0.clear(),
        }
    }

    /// Speeds up a lookup that is about to follow.
    pub fn warm(&self, key: &str) {
        self.0.warm(key_tag(key));
    }

    #[inline]
    pub fn find(&self, key: &str) -> Option<WholeOffer> {
        self.0.read_with(key_tag(key), |entry| WholeOffer::decode(entry, key)).map(|read| read.0)
    }

    pub fn contact(&self, owner: PeerId) -> Option<Contact> {
        self.0.read(owner_tag(owner)).map(|read| read.0).filter(|contact: &Contact| contact.peer == owner)
    }
}
