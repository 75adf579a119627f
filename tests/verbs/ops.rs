//! Ops and completion queues: waiting, cancelling, dropping, and how long memory is held.

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::harness::*;

fn is_readable(queue: &Queue, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

#[test]
fn a_wait_that_expires_cancels_nothing() {
    scenario(|site| {
        let ([owner, reader], target) = (site.peers(), site.target(LARGE));
        let op = reader.fetch_async([("late", target.view())], &waiting()).unwrap();
        assert!(!op.wait(Duration::ZERO) && !op.wait(MOMENT) && !op.is_done());
        assert!(!op.wait_keys(&[0], MOMENT).unwrap());
        assert!(op.wait_keys(&[], PATIENCE).unwrap());
        assert_fails(op.wait_keys(&[1], PATIENCE), ErrorKind::InvalidArgument, &["1"]);
        assert!(op.len() == 1 && op.key(0).is_none() && op.key(1).is_none());

        site.publish(&owner, "late", 0, LARGE);
        assert!(op.wait(FOREVER) && op.wait(Duration::ZERO) && op.is_done());
        op.cancel();
        assert_eq!(op.result().unwrap().bytes, LARGE as u64);
        target.assert_holds(Payload::of("late", 0));
    });
}

#[test]
fn a_cancel_keeps_the_keys_that_have_landed_and_fails_the_rest() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        site.publish(&owner, "early", 0, LARGE);
        let (early, late) = (site.target(LARGE), site.target(SMALL));
        let batch = [("late", late.view()), ("early", early.view())];
        let op = reader.fetch_async(batch, &waiting()).unwrap();
        assert!(op.wait_keys(&[1], PROMPTLY).unwrap());
        op.cancel();
        op.cancel();
        assert_fails(ended(&op), ErrorKind::Cancelled, &["late"]);
        assert_eq!(op.key(1).unwrap().error, None);
        early.assert_holds(Payload::of("early", 0));

        site.publish(&owner, "late", 0, SMALL);
        site.read(&reader, "late", SMALL);
        late.assert_untouched();
    });
}

#[test]
fn dropping_a_send_ends_it_unless_it_was_detached() {
    scenario(|site| {
        let [sender, reader] = site.peers();
        let sources = ["dropped", "detached"].map(|key| (key, site.source(key, 0, LARGE)));
        let [dropped, detached] = sources
            .each_ref()
            .map(|(key, source)| sender.send([(key, source.view())], PATIENCE, &version(0)).unwrap());
        detached.detach();
        promptly(|| drop((dropped, detached)));
        assert!(!sources[0].1.is_in_use() && sources[1].1.is_in_use());
        site.assert_missing(&reader, "dropped", LARGE);
        site.read(&reader, "detached", LARGE);
        eventually("the send lets go", || !sources[1].1.is_in_use());
    });
}

#[test]
fn dropping_a_finished_publish_leaves_its_offers_standing() {
    scenario(|site| {
        let ([owner, reader], source) = (site.peers(), site.source("weights", 0, LARGE));
        let op = owner.publish_async([("weights", source.view())], &version(0)).unwrap();
        ended(&op).unwrap();
        op.cancel();
        drop((op, source));
        assert_eq!(site.fetch(&reader, "weights", LARGE, &not_waiting()), Ok(0));
    });
}

#[test]
fn a_fetch_holds_its_memory_while_it_runs_and_no_longer() {
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        for (round, size) in [SMALL, LARGE].repeat(10).into_iter().enumerate() {
            let (key, target) = (round.to_string(), site.target(size));
            let op = reader.fetch_async([(&key, target.view())], &waiting()).unwrap();
            assert!(target.is_in_use());
            site.publish(&owner, &key, 0, size);
            ended(&op).unwrap();
            assert!(!target.is_in_use(), "an ended op still holds its view");
            target.assert_holds(Payload::of(&key, 0));
        }
    });
}

#[test]
fn an_owner_that_calls_its_peer_when_it_is_dropped_does_not_deadlock() {
    struct Reporter(Arc<Peer>, std::sync::mpsc::Sender<u64>);
    impl Drop for Reporter {
        fn drop(&mut self) {
            self.1.send(self.0.stats().unwrap().offers).unwrap();
        }
    }

    scenario(|site| {
        let (sender, reader) = (Arc::new(site.peer()), site.peer());
        let (report, reports) = std::sync::mpsc::channel();
        let source = site.source("request", 0, SMALL);
        let (data, shape) = (source.as_ptr(), [SMALL as u64]);
        let owner = Arc::new((source, Reporter(sender.clone(), report)));
        // SAFETY: `owner` holds the buffer, which is as long as the view.
        let view = unsafe { View::from_raw(data, DType::U8, &shape, None, false, Some(owner)) };
        let op = sender.send([("request", view.unwrap())], PATIENCE, &version(0)).unwrap();
        site.read(&reader, "request", SMALL);
        assert_eq!(reports.recv_timeout(PROMPTLY), Ok(0));
        ended(&op).unwrap();
    });
}

#[test]
fn closing_a_peer_ends_its_ops_wakes_their_waiters_and_refuses_further_calls() {
    scenario(|site| {
        let [peer, observer] = site.peers();
        let published = site.publish(&peer, "published", 0, SMALL);
        let (sent, queue) = (site.send(&peer, "sent", SMALL), Queue::new().unwrap());
        sent.notify(&queue, 1);
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| peer.get(["absent"], &waiting().wait(FOREVER)));
            eventually("the get runs", || peer.stats().unwrap().ops == 2);
            promptly(|| peer.close());
            assert_fails(blocked.join().unwrap(), ErrorKind::Closed, &[]);
        });
        assert_eq!(queue.poll(8, Duration::ZERO).unwrap(), [1]);
        assert!(!published.is_in_use());
        assert_fails(peer.list(""), ErrorKind::Closed, &["closed"]);
        let refused = peer.publish([("new", published.view())], &version(0));
        assert_fails(refused, ErrorKind::Closed, &["closed"]);
        peer.close();
        drop(peer);
        assert_fails(sent.result(), ErrorKind::Closed, &[]);
        eventually("its keys go", || observer.list("").unwrap().is_empty());
    });
}

#[test]
fn a_queues_descriptor_is_readable_exactly_while_tags_wait() {
    on_every_path(|site| {
        let ([owner, reader], queue) = (site.peers(), Queue::new().unwrap());
        let fetches = ["a", "b", "c"].map(|key| {
            let target = site.target(LARGE);
            (reader.fetch_async([(key, target.view())], &waiting()).unwrap(), target)
        });
        for (tag, (op, _)) in (0..).zip(&fetches) {
            op.notify(&queue, u64::MAX - tag);
        }
        assert!(!is_readable(&queue, MOMENT));
        assert_eq!(queue.poll(8, Duration::ZERO).unwrap(), []);

        // Nobody calls the reader meanwhile, so this also shows that it works on its own.
        site.publish(&owner, "c", 0, LARGE);
        assert!(is_readable(&queue, PROMPTLY));
        assert!(fetches[2].0.is_done());
        fetches[2].1.assert_holds(Payload::of("c", 0));
        fetches[0].0.cancel();
        assert!(fetches[0].0.wait(PROMPTLY));

        assert_eq!(queue.poll(1, Duration::ZERO).unwrap(), [u64::MAX - 2]);
        assert!(is_readable(&queue, PROMPTLY));
        assert_eq!(queue.poll(8, FOREVER).unwrap(), [u64::MAX]);
        assert!(!is_readable(&queue, Duration::ZERO));
    });
}

#[test]
fn an_op_notifies_each_of_its_queues_once_also_after_it_has_ended() {
    scenario(|site| {
        let peer = site.peer();
        let queues = [Queue::new().unwrap(), Queue::new().unwrap()];
        let op = peer.get_async(["absent"], &waiting().wait(MOMENT)).unwrap();
        op.notify(&queues[0], 1);
        op.notify(&queues[1].clone(), 2);
        assert_eq!(queues[0].poll(8, PROMPTLY).unwrap(), [1]);
        assert_eq!(queues[1].poll(8, PROMPTLY).unwrap(), [2]);
        op.notify(&queues[0], 3);
        assert_eq!(queues[0].poll(8, Duration::ZERO).unwrap(), [3]);
        drop(op);
        assert_eq!(queues[0].poll(8, MOMENT).unwrap(), []);
    });
}

#[test]
fn one_queue_collects_thousands_of_ops_from_several_peers() {
    const REQUESTS: u64 = 2000;
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let ([sender, reader], queue) = (site.peers(), Queue::new().unwrap());
        let requests: Vec<_> = (0..REQUESTS)
            .map(|index| {
                let (key, target) = (index.to_string(), site.target(SMALL));
                let fetch = reader.fetch_async([(&key, target.view())], &waiting()).unwrap();
                let send = site.send(&sender, &key, SMALL);
                fetch.notify(&queue, 2 * index);
                send.notify(&queue, 2 * index + 1);
                (key, target, [fetch, send])
            })
            .collect();
        let mut tags = Vec::new();
        while tags.len() < 2 * requests.len() {
            let batch = queue.poll(100, PROMPTLY).unwrap();
            assert!((1..=100).contains(&batch.len()), "after {} tags", tags.len());
            tags.extend(batch);
        }
        tags.sort_unstable();
        assert!(tags.into_iter().eq(0..2 * REQUESTS));
        for (key, target, ops) in &requests {
            assert!(ops.iter().all(|op| op.is_done() && op.result().is_ok()));
            target.assert_holds(Payload::of(key, 0));
        }
    });
}
