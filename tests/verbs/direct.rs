//! Direct hand-offs: unlisted offers, and readers that name their source.

use crate::harness::*;
use crate::promises::recovery::spawn_node;

/// One on each side of every size at which a read changes its way.
const SIZES: [usize; 5] = [SMALL, 100 * KIB, 700 * KIB, 4 * MIB, 4 * MIB + 13];

fn unlisted(number: u64) -> OfferOptions {
    version(number).listed(false)
}

fn from(owner: &Peer) -> FetchOptions {
    waiting().source(owner.contact())
}

#[test]
fn a_send_is_handed_off_once_whichever_side_comes_first() {
    configured(Path::ALL, &|command| _ = command.env_remove("TENSORWIRE_TCP_INLINE"), |site| {
        let [sender, reader] = site.peers();
        for (round, size) in (0..).zip(SIZES.repeat(2)) {
            let (source, target) = (site.source("round", round, size), site.target(size));
            let fetch = || reader.fetch_async([("request", target.view())], &from(&sender)).unwrap();
            let early = (round % 2 == 0).then(fetch);
            let send = sender.send([("request", source.view())], FOREVER, &unlisted(round)).unwrap();
            assert_eq!(ended(&early.unwrap_or_else(fetch)).unwrap().keys[0].version, Some(round));
            target.assert_holds(Payload::of("round", round));
            assert_eq!(ended(&send).unwrap().bytes, size as u64);
            let again = site.fetch(&reader, "request", size, &from(&sender).wait(Duration::ZERO));
            assert_fails(again, ErrorKind::NotFound, &["request"]);
        }
        assert_eq!(sender.stats().unwrap().offers, 0);
    });
}

#[test]
fn the_owners_limit_decides_what_is_inline_on_tcp() {
    configured(&[Path::Tcp], &|command| _ = command.env_remove("TENSORWIRE_TCP_INLINE"), |site| {
        for (limit, inline_bytes) in [("4MiB", 3 * MIB), ("64KiB", 0)] {
            let owner = site.spawn_with(limit.to_owned(), |site, parent, limit| {
                // SAFETY: the process has no peer yet, and so no thread that reads variables.
                let set = |text: &str| unsafe { std::env::set_var("TENSORWIRE_TCP_INLINE", text) };
                set("5MiB");
                assert_fails(
                    Peer::connect(&site.options()),
                    ErrorKind::InvalidArgument,
                    &["TCP_INLINE", "4MiB"],
                );
                set(&limit);
                let (peer, source) = (site.peer(), site.source("k", 0, 3 * MIB));
                peer.publish([("k", source.view())], &unlisted(0)).unwrap();
                parent.say(peer.contact());
                parent.expect("finish");
            });
            let (reader, options) = (site.peer(), waiting().source(owner.hear::<String>()));
            (0..2).for_each(|_| assert_eq!(site.fetch(&reader, "k", 3 * MIB, &options), Ok(0)));
            assert_eq!(site.stats(&reader).inline_bytes, 2 * inline_bytes as u64);
            owner.finish();
        }
    });
}

#[test]
fn an_unlisted_offer_is_seen_only_through_its_source_and_a_listed_one_there_too() {
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        let sources = [1, 2].map(|number| site.source("hidden", number, SMALL));
        (1..).zip(&sources).for_each(|(number, source)| {
            owner.publish([("hidden", source.view())], &unlisted(number)).unwrap()
        });
        let _listed = site.publish(&owner, "shown", 0, SMALL);
        site.assert_missing(&reader, "hidden", SMALL);
        assert!(!exists(&reader, "hidden") && reader.list("").unwrap().len() == 1);
        for _ in 0..2 {
            assert_eq!(site.fetch(&reader, "hidden", SMALL, &from(&owner)), Ok(2));
            assert_eq!(site.fetch(&reader, "hidden", SMALL, &from(&owner).version(1)), Ok(1));
            assert_eq!(site.fetch(&reader, "shown", SMALL, &from(&owner)), Ok(0));
        }
        assert_fails(
            site.fetch(&reader, "hidden", SMALL + 1, &from(&owner)),
            ErrorKind::Mismatch,
            &["hidden"],
        );
        owner.withdraw(["hidden"], Some(2), Duration::ZERO).unwrap();
        sources[1].mark();
        let got = reader.get(["hidden"], &from(&owner)).unwrap();
        assert_same(&got[0].view().to_vec(), &Payload::of("hidden", 1).bytes(SMALL), "the older version");
    });
}

#[test]
fn a_send_ends_when_its_readers_have_read_or_skipped_it() {
    on_every_path(|site| {
        let [sender, reader, skipper] = site.peers();
        for skips_first in [true, false] {
            let (source, options) = (site.source("request", 0, SMALL), from(&sender).readers(2));
            let skip = || skipper.skip(["request"], &options).unwrap();
            skips_first.then(skip);
            let send = sender.send([("request", source.view())], FOREVER, &unlisted(0)).unwrap();
            assert_eq!(site.fetch(&reader, "request", SMALL, &options), Ok(0));
            if !skips_first {
                assert_running(&send);
                skip();
            }
            ended(&send).unwrap();
        }
    });
}

#[test]
fn a_skip_after_a_read_waits_for_another_senders_send_and_not_for_the_same_ones_next() {
    scenario(|site| {
        let ([early, late, reader], source) = (site.peers(), site.source("k", 0, SMALL));
        let send = |sender: &Peer| sender.send([("k", source.view())], FOREVER, &unlisted(0)).unwrap();
        let first = send(&early);
        assert_eq!(site.fetch(&reader, "k", SMALL, &from(&early)), Ok(0));
        ended(&first).unwrap();
        [&early, &late].into_iter().for_each(|sender| reader.skip(["k"], &from(sender)).unwrap());
        ended(&send(&late)).unwrap();
        assert_running(&send(&early));
    });
}

#[test]
fn a_batch_has_a_result_for_each_key() {
    on_every_path(|site| {
        let ([owner, reader], keys) = (site.peers(), (0..3000).map(|n| format!("k{n}")).collect::<Vec<_>>());
        let size = |n: usize| 8 + n % 7 * 500;
        let sources: Vec<_> = keys.iter().enumerate().map(|(n, key)| site.source(key, 0, size(n))).collect();
        owner.publish(keys.iter().zip(sources.iter().map(Buffer::view)).skip(1), &unlisted(0)).unwrap();
        for _ in 0..2 {
            let targets: Vec<_> = (0..keys.len()).map(|n| site.target(size(n))).collect();
            let batch = keys.iter().zip(targets.iter().map(Buffer::view));
            let receipt = reader.fetch_async(batch, &from(&owner).wait(Duration::ZERO)).unwrap().receipt();
            assert_eq!(receipt.keys.iter().filter(|key| key.error.is_some()).count(), 1);
            targets[0].assert_untouched();
            keys.iter()
                .zip(&targets)
                .skip(1)
                .for_each(|(key, target)| target.assert_holds(Payload::of(key, 0)));
        }
    });
}

#[test]
fn hand_offs_go_on_when_the_node_is_gone() {
    on_every_path(|site| {
        let (mut node, site) = spawn_node(site, &private_address(), SHORT_TIMEOUT);
        let [sender, reader] = site.peers();
        node.kill();
        std::thread::sleep(2 * SHORT_TIMEOUT);
        for size in [SMALL, LARGE] {
            let source = site.source("k", 0, size);
            let send = sender.send([("k", source.view())], FOREVER, &unlisted(0)).unwrap();
            assert_eq!(promptly(|| site.fetch(&reader, "k", size, &from(&sender))), Ok(0));
            ended(&send).unwrap();
            sender.publish([("k", source.view())], &unlisted(0)).unwrap();
            (0..2).for_each(|_| assert_eq!(site.fetch(&reader, "k", size, &from(&sender)), Ok(0)));
            promptly(|| sender.withdraw(["k"], None, PATIENCE)).unwrap();
        }
    });
}

#[test]
fn a_wait_ends_with_its_time_a_cancel_or_its_source() {
    on_every_path(|site| {
        let ([owner, reader], target) = (site.peers(), site.target(SMALL));
        let fetch = |options: &FetchOptions| reader.fetch_async([("k", target.view())], options).unwrap();
        let start = Instant::now();
        assert_fails(ended(&fetch(&from(&owner).wait(MOMENT))), ErrorKind::NotFound, &["k"]);
        assert!(start.elapsed() >= MOMENT);

        let cancelled = fetch(&from(&owner));
        cancelled.cancel();
        assert_fails(ended(&cancelled), ErrorKind::Cancelled, &[]);

        let (waits, options) = (fetch(&from(&owner)), from(&owner));
        assert_running(&waits);
        owner.close();
        assert_fails(ended(&waits), ErrorKind::PeerLost, &["source"]);
        assert_fails(ended(&fetch(&options)), ErrorKind::PeerLost, &["source"]);
        target.assert_untouched();
        let malformed = reader.fetch([("k", target.view())], &waiting().source("10.0.0.1:7000"));
        assert_fails(malformed, ErrorKind::InvalidArgument, &["contact"]);
    });
}
