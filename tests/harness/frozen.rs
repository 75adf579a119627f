//! A reader that is stopped in the middle of a transfer, so that a test can act at that point.

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use super::*;

/// Takes many milliseconds to move, and is more than rings and socket buffers hold.
pub const LONG_READ: usize = 48 * MIB;

const ATTEMPTS_MAX: u64 = 25;

/// Repeats `attempt` until it says that it caught a transfer in flight: on a busy machine one can
/// finish first. Each attempt gets a key of its own, and must check either outcome.
#[track_caller]
pub fn until_caught(mut attempt: impl FnMut(&str) -> bool) {
    let caught = (0..ATTEMPTS_MAX).any(|number| attempt(&format!("attempt/{number}")));
    assert!(caught, "no attempt showed a transfer in flight");
}

/// Starts a fetch of `LONG_READ` bytes, and returns once the first of them have landed.
#[track_caller]
pub fn begin_long_read(reader: &Peer, key: &str, options: &FetchOptions) -> (Op, Buffer) {
    let target = Buffer::ordinary(LONG_READ);
    let op = reader.fetch_async([(key, target.view())], options).unwrap();
    eventually("bytes land", || target.has_begun_to_fill() || op.is_done());
    (op, target)
}

/// The error that a read in another process ended with.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    kind: String,
    message: String,
}

impl Failure {
    #[track_caller]
    pub fn assert_is(&self, kind: ErrorKind, mention: &str) {
        assert_eq!(self.kind, format!("{kind:?}"), "{}", self.message);
        assert!(self.message.contains(mention), "no {mention:?} in {self:?}");
    }
}

pub struct FrozenRead(Process);

impl FrozenRead {
    /// Returns once a process that fetches `LONG_READ` bytes of `key` has stopped itself.
    pub fn start(site: &Site, key: &str) -> Self {
        Self::start_before(site, key, || ())
    }

    /// The same for a short-lived offer, which `offer` makes once the reader has connected.
    pub fn start_before(site: &Site, key: &str, offer: impl FnOnce()) -> Self {
        let reader = site.spawn_with(key.to_owned(), |site, parent, key| {
            let peer = site.peer();
            parent.say("connected");
            let (op, target) = begin_long_read(&peer, &key, &waiting());
            kill_process(getpid(), Signal::STOP).unwrap();
            parent.say(match ended(&op) {
                Ok(receipt) => {
                    let version = receipt.keys[0].version.unwrap();
                    target.assert_holds(Payload::of(&key, version));
                    site.assert_path_taken(&peer);
                    Ok(version)
                }
                Err(error) => {
                    target.assert_unspoiled(0, Payload::of(&key, 0));
                    Err(Failure { kind: format!("{:?}", error.kind()), message: error.to_string() })
                }
            });
        });
        reader.expect("connected");
        offer();
        reader.wait_until_stopped();
        Self(reader)
    }

    /// Lets the read end. Success carries the version, against which the bytes have been checked. After a
    /// failure, they have been checked to hold nothing but zeros and version 0.
    #[track_caller]
    pub fn resume(self) -> Result<u64, Failure> {
        self.0.resume();
        let outcome = self.0.hear();
        self.0.join();
        outcome
    }

    #[track_caller]
    pub fn kill(mut self) {
        self.0.kill();
    }
}
