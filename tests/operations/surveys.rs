//! A survey shows every peer from outside, also those that cannot answer.

use tensorwire::{Awaited, PeerInfo};

use crate::cluster::fixture::*;

#[track_caller]
fn of_process(peers: Vec<PeerInfo>, process: &Process) -> PeerInfo {
    peers.into_iter().find(|peer| peer.pid == process.id()).expect("the process is listed")
}

#[test]
fn a_process_that_hangs_in_a_call_answers_and_a_frozen_one_is_still_named() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [leader, joined] = cluster(site, [plan("", ""), plan("", "")]);
        let hung = joined.site.spawn(|site, parent| {
            let peer = site.peer();
            site.publish(&peer, "mine", 0, SMALL);
            parent.say("waiting");
            site.read(&peer, "awaited", SMALL);
        });
        hung.expect("waiting");
        let operator = leader.site.peer();
        let activity = || of_process(operator.survey(PROMPTLY).unwrap(), &hung).activity.unwrap();
        eventually("its fetch shows", || activity().ops.len() == 1);
        let said = activity();
        assert_eq!((said.offers, said.op_count), (1, 1));
        assert_eq!((said.ops[0].key.as_deref(), said.ops[0].waits_for), (Some("awaited"), Awaited::Offer));
        let all = operator.survey(PROMPTLY).unwrap();
        assert!(all.iter().all(|peer| peer.activity.is_some() && !peer.host.is_empty()), "{all:?}");
        assert_eq!((all.len(), all.iter().filter(|peer| peer.is_store).count()), (4, 2));

        hung.stop();
        let mut frozen = None;
        eventually("the leader answers in a moment", || frozen.insert(operator.survey(MOMENT)).is_ok());
        let frozen = of_process(frozen.unwrap().unwrap(), &hung);
        assert!(frozen.activity.is_none() && frozen.program.starts_with("black_box"), "{frozen:?}");
        hung.resume();
        site.publish(&operator, "awaited", 0, SMALL);
        hung.join();
        eventually("it has left", || operator.survey(PROMPTLY).unwrap().len() == 3);

        leader.process.stop();
        assert_fails(operator.survey(MOMENT), ErrorKind::Unavailable, &["leader"]);
        leader.process.resume();
        finish([joined, leader]);
    });
}

#[test]
fn an_answer_is_bounded_and_counts_the_ops_that_it_leaves_out() {
    scenario(|site| {
        let [busy, operator] = site.peers();
        let key = |number| format!("{number}/{}", "é".repeat(2000));
        let _ops: Vec<_> =
            (0..100).map(|number| busy.get_async([key(number)], &waiting()).unwrap()).collect();
        let peers = operator.survey(PROMPTLY).unwrap();
        let said = peers.into_iter().find(|peer| peer.id == busy.id()).unwrap().activity.unwrap();
        assert_eq!((said.op_count, said.ops.len()), (100, limits::SURVEY_OPS_MAX));
        assert_eq!(said.ops[0].key, Some(format!("0/{}...", "é".repeat(127))));
        assert_eq!(busy.ops().unwrap()[99].key, Some(key(99)));
    });
}
