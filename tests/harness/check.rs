//! Assertions whose failures say what was seen.

use std::fmt::Display;

use tensorwire::{Receipt, Result};

use super::*;

/// The call failed with `kind`, and its message contains each of `mentions`.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, mentions: &[&str]) {
    let Err(error) = outcome else {
        panic!("expected {kind:?}, but the call succeeded");
    };
    assert_eq!(error.kind(), kind, "{error}");
    for mention in mentions {
        let found = error.message().contains(mention);
        assert!(found, "{mention:?} is missing from: {error}");
    }
}

#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8], what: impl Display) {
    assert_eq!(actual.len(), expected.len(), "the length of {what}");
    if actual != expected {
        let wrong = || (0..actual.len()).filter(|&at| actual[at] != expected[at]);
        let (first, count) = (wrong().next().unwrap(), wrong().count());
        let (actual, expected) = (actual[first], expected[first]);
        panic!("{what}: {count} bytes differ; byte {first} is {actual:#x}, not {expected:#x}");
    }
}

/// The op's result, which must come promptly.
#[track_caller]
pub fn ended(op: &Op) -> Result<Arc<Receipt>> {
    assert!(op.wait(PROMPTLY), "the op is still running");
    op.result()
}

#[track_caller]
pub fn assert_running(op: &Op) {
    assert!(!op.wait(MOMENT), "the op ended: {:?}", op.receipt().error);
}

#[track_caller]
pub fn promptly<T>(call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = call();
    assert!(start.elapsed() < PROMPTLY, "it took {:?}", start.elapsed());
    value
}

/// For conditions that offer no event to wait on.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    let happened = happens_within(PROMPTLY, condition);
    assert!(happened, "waited in vain until {what}");
}

pub fn happens_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        let pause = start.elapsed() / 20;
        std::thread::sleep(pause.clamp(Duration::from_micros(50), Duration::from_millis(10)));
    }
    true
}

#[track_caller]
pub fn exists(peer: &Peer, key: &str) -> bool {
    peer.exists([key], None, std::time::Duration::ZERO).unwrap()[0]
}

#[track_caller]
pub fn stat(peer: &Peer, key: &str) -> tensorwire::Stat {
    let found = peer.stat([key], None).unwrap().remove(0);
    found.expect("the key is listed")
}
