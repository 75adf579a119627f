//! A forked child can connect afresh, and never disturbs its parent.

use std::net::TcpStream;

use crate::harness::*;

#[test]
fn inherited_objects_fail_cleanly_in_a_forked_child_and_go_on_working_in_the_parent() {
    on_every_path(|site| {
        let node = Node::start(&NodeOptions::default()).unwrap();
        let site = site.at(node.address());
        let [owner, reader] = site.peers();
        site.publish(&owner, "before", 0, LARGE);
        site.read(&reader, "before", LARGE);
        let (queue, target) = (Queue::new().unwrap(), site.target(LARGE));
        let waiter = reader.fetch_async([("after", target.view())], &waiting()).unwrap();
        waiter.notify(&queue, 7);

        let mut inherited = Some((waiter, queue, owner, reader, node));
        join_fork(fork(|| {
            let (waiter, queue, owner, reader, node) = inherited.take().unwrap();
            assert_fails(reader.list(""), ErrorKind::Closed, &["fork"]);
            assert_fails(reader.get(["before"], &waiting()), ErrorKind::Closed, &["fork"]);
            let withdrawal = owner.withdraw(["before"], None, Duration::ZERO);
            assert_fails(withdrawal, ErrorKind::Closed, &["fork"]);
            assert_fails(owner.stats(), ErrorKind::Closed, &["fork"]);
            assert_fails(ended(&waiter), ErrorKind::Closed, &["fork"]);
            assert_fails(queue.poll(1, PATIENCE), ErrorKind::Closed, &["fork"]);
            waiter.cancel();
            owner.close();
            node.close();
        }));

        let (waiter, queue, owner, reader, _node) = inherited.unwrap();
        assert_running(&waiter);
        site.read(&reader, "before", LARGE);
        site.read(&site.peer(), "before", LARGE);
        site.publish(&owner, "after", 0, LARGE);
        assert_eq!(queue.poll(8, PROMPTLY).unwrap(), [7]);
        ended(&waiter).unwrap();
        target.assert_holds(Payload::of("after", 0));
    });
}

#[test]
fn a_forked_child_connects_afresh_and_trades_with_its_parent() {
    on_every_path(|site| {
        let parent = site.peer();
        site.publish(&parent, "down", 0, LARGE);
        let parent_id = parent.id();
        let child = fork(|| {
            let peer = site.peer();
            assert_ne!(peer.id(), parent_id);
            site.read(&peer, "down", LARGE);
            site.assert_path_taken(&peer);
            ended(&site.send(&peer, "up", LARGE)).unwrap();
        });
        site.read(&parent, "up", LARGE);
        site.assert_path_taken(&parent);
        join_fork(child);
    });
}

#[test]
fn a_forked_child_that_frees_and_allocates_tensors_leaves_its_parents_alone() {
    on_paths(&[Path::Mapped], |site| {
        let sizes = [SMALL, LARGE, 8 * MIB];
        let mut tensors = Vec::from(sizes.map(|size| site.source("parent", 0, size)));
        join_fork(fork(|| {
            tensors.clear();
            for size in sizes {
                site.source("child", 0, size).assert_holds(Payload::of("child", 0));
            }
        }));
        for tensor in &tensors {
            tensor.assert_holds(Payload::of("parent", 0));
        }
    });
}

#[test]
fn forking_again_and_again_during_transfers_disturbs_neither_side() {
    on_every_path(|site| {
        let (owner, _) = site.spawn_owner(&[("weights", 4 * MIB), ("note", SMALL)]);
        let (reader, target) = (site.peer(), site.buffer(4 * MIB));
        for _ in 0..10 {
            target.mark();
            let op = reader.fetch_async([("weights", target.view())], &waiting()).unwrap();
            let child = fork(|| assert_eq!(site.read(&site.peer(), "note", SMALL), 0));
            ended(&op).unwrap();
            target.assert_holds(Payload::of("weights", 0));
            join_fork(child);
        }
        owner.finish();
    });
}

#[test]
fn a_forked_child_does_not_keep_a_killed_parents_sockets_open() {
    on_every_path(|site| {
        // The orphan becomes this process's child, so that its exit status can be checked.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
        let mut owner = site.spawn(|site, pipe| {
            let node = Node::start(&NodeOptions::default().listen(private_address())).unwrap();
            let peer = site.peer();
            site.publish(&peer, "first", 0, LARGE);
            let _send = site.send(&peer, "weights", LARGE);
            eventually("the send is listed", || exists(&peer, "weights"));
            pipe.expect("fork");
            fork(|| {
                pipe.say((std::process::id() as i32, node.local_address()));
                pipe.expect("finish");
            });
            loop {
                std::thread::park();
            }
        });
        let reader = site.peer();
        site.read(&reader, "first", LARGE);
        owner.say("fork");
        let (orphan, node_address): (i32, std::net::SocketAddr) = owner.hear();
        owner.stop();
        let target = site.target(LARGE);
        let op = reader.fetch_async([("weights", target.view())], &waiting()).unwrap();
        assert_running(&op);
        owner.kill();

        assert_fails(ended(&op), ErrorKind::PeerLost, &["weights"]);
        eventually("the node notices", || !exists(&reader, "weights"));
        assert!(TcpStream::connect(node_address).is_err(), "the port is open");
        owner.say("finish");
        join_fork(orphan);
    });
}

#[test]
fn a_child_can_offer_a_tensor_that_it_inherited() {
    on_paths(&[Path::Mapped], |site| {
        let source = site.source("inherited", 0, LARGE);
        let view = source.view();
        join_fork(fork(|| {
            let [owner, reader] = site.peers();
            owner.publish([("inherited", view)], &version(0)).unwrap();
            site.read(&reader, "inherited", LARGE);
        }));
    });
}
