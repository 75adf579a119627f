//! A panic on any of a peer's threads stops it, and ends its ops.

use std::time::Duration;

use crate::progress::Mailer;
use crate::testing::planted;
use crate::transfer::Connector;
use crate::transport::{Completion, TaskStatus, Workers};
use crate::{ErrorKind, FOREVER, FetchOptions, Node, NodeOptions, Peer, PeerOptions};

/// Requires that a fetch that would wait for ever ends with an error that mentions `cause`.
fn ends_the_ops(cause: &str, plant: impl FnOnce(&Connector, Mailer<()>)) {
    let node = Node::start(&NodeOptions::default().token("test")).unwrap();
    let peer = Peer::connect(&PeerOptions::default().address(node.address()).token("test")).unwrap();
    let op = peer.get_async(["absent"], &FetchOptions::default().wait(FOREVER)).unwrap();
    let shared = peer.support().unwrap().shared;
    let _ = shared.with_engine(|engine| plant(&shared.connector, engine.inbox.mailer(|()| unreachable!())));
    assert!(op.wait(Duration::from_secs(20)), "the op hangs");
    let error = op.result().unwrap_err();
    assert!(error.kind() == ErrorKind::Internal && error.message().contains(cause), "{error}");
    assert_eq!(peer.list("").unwrap_err().kind(), ErrorKind::Internal);
}

#[test]
fn a_panic_in_a_workers_task_ends_the_ops() {
    ends_the_ops("planted", |connector, _| {
        connector.workers.start().unwrap();
        connector.workers.spawn(|| planted::panic());
    });
}

#[test]
fn a_panic_in_dropping_a_workers_task_ends_the_ops() {
    ends_the_ops("planted", |connector, _| {
        let completion = Completion::new(0, |_| planted::panic());
        connector.workers.start().unwrap();
        let task = move || if completion.is_aborted() { TaskStatus::More } else { TaskStatus::Done };
        connector.workers.spawn(task);
    });
}

#[test]
fn a_panic_in_work_offloaded_to_any_threads_ends_the_ops() {
    let jobs = Workers::new(1).unwrap();
    ends_the_ops("planted", |_, mailer| jobs.offload(&mailer, || planted::panic()));
    jobs.stop();
}

#[test]
fn a_panic_on_a_thread_that_owes_the_engine_an_answer_ends_the_ops() {
    ends_the_ops("another thread", |_, mailer| {
        let then = mailer.callback(|_: u8| {});
        let parse = move || then("planted".parse().unwrap());
        assert!(std::thread::spawn(parse).join().is_err());
    });
}

#[test]
fn a_panic_in_a_set_up_task_ends_the_ops() {
    ends_the_ops("planted", |connector, mailer| {
        connector.runtime.spawn(mailer.supervise(async {
            tokio::task::yield_now().await;
            planted::panic();
        }));
    });
}
