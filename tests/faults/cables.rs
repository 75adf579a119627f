//! Skips that meet a broken connection to the leader.

use super::*;
use crate::cluster::cable::Cable;

#[test]
fn a_skip_that_the_owner_never_heard_is_said_again_when_it_returns() {
    scenario(|site| {
        let cable = Cable::to(&site.address);
        let (sender, skipper) = (site.at(&cable.address).peer(), site.peer());
        let send = site.send(&sender, "unwanted", SMALL);
        eventually("its sender has heard that it is listed", || exists(&sender, "unwanted"));
        cable.swallow();
        let skip = skipper.skip_async(["unwanted"], &not_waiting()).unwrap();
        assert!(exists(&skipper, "unwanted"));
        cable.cut();
        ended(&skip).unwrap();
        assert_running(&send);
        cable.mend();
        ended(&send).unwrap();
    });
}

#[test]
fn a_skip_that_comes_while_the_owner_is_away_counts_when_it_returns() {
    scenario(|site| {
        let cable = Cable::to(&site.address);
        let (sender, skipper) = (site.at(&cable.address).peer(), site.peer());
        let send = site.send(&sender, "unwanted", SMALL);
        eventually("its sender has heard that it is listed", || exists(&sender, "unwanted"));
        cable.cut();
        eventually("it is hidden", || !exists(&skipper, "unwanted"));
        skipper.skip(["unwanted"], &waiting()).unwrap();
        cable.mend();
        ended(&send).unwrap();
    });
}

#[test]
fn a_reader_that_loses_the_leader_still_releases_the_shards_that_it_did_not_need() {
    scenario(|site| {
        let cable = Cable::to(&site.address);
        let shard = |buffer: &Buffer, start: usize| {
            buffer.view().shard(&[start as u64], &[2 * SMALL as u64]).unwrap()
        };
        let needed = site.spawn(|site, parent| {
            let (peer, half) = (site.peer(), site.source("half", 0, SMALL));
            let view = half.view().shard(&[0], &[2 * SMALL as u64]).unwrap();
            let send = peer.send([("halves", view)], PATIENCE, &version(0)).unwrap();
            parent.expect("finish");
            ended(&send).unwrap();
        });
        let (sender, reader) = (site.peer(), site.at(&cable.address).peer());
        let unneeded = sender
            .send([("halves", shard(&site.source("half", 1, SMALL), SMALL))], PATIENCE, &version(0))
            .unwrap();
        eventually("both are listed", || exists(&sender, "halves"));

        needed.stop();
        let target = site.target(SMALL);
        let fetch = reader.fetch_async([("halves", shard(&target, 0))], &waiting()).unwrap();
        assert!(exists(&reader, "halves"));
        cable.swallow();
        needed.resume();
        ended(&fetch).unwrap();
        target.assert_holds(Payload::of("half", 0));
        assert_running(&unneeded);
        cable.cut();
        cable.mend();
        ended(&unneeded).unwrap();
        needed.finish();
    });
}
