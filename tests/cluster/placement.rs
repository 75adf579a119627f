//! Which node a request gets. The numbered cases are those of Ray's label scheduling.

use super::fixture::*;

/// `expected` are the positions of the nodes that may be granted; none means pending.
#[track_caller]
fn check(peer: &Peer, members: &[Member], case: &str, (require, prefer): (&str, &str), expected: &[usize]) {
    let options = asking(require, prefer, "");
    if expected.is_empty() {
        return assert_fails(peer.reserve(&options.wait(MOMENT)), ErrorKind::Timeout, &["no node matches"]);
    }
    // Held together, so that they go round the tier.
    let grants: Vec<_> = members.iter().map(|_| try_reserve(peer, &options).unwrap()).collect();
    let mut granted: Vec<_> = grants
        .iter()
        .map(|grant| members.iter().position(|member| member.id == node_of(grant)).unwrap())
        .collect();
    granted.sort_unstable();
    granted.dedup();
    assert_eq!(granted, expected, "{case}");
}

#[track_caller]
fn check_setup(peer: &Peer, members: &[Member]) {
    for (number, member) in (1..).zip(members) {
        let reservation = try_reserve(peer, &asking("", "", &format!("worker{number}=1"))).unwrap();
        assert_eq!(node_of(&reservation), member.id);
    }
}

#[test]
fn p1_to_p5_on_one_node() {
    scenario(|site| {
        let members = cluster(site, [plan("gpu_type=A100,region=us", "")]);
        let peer = members[0].site.peer();
        check(&peer, &members, "P1", ("gpu_type in (A100,T100),region", ""), &[0]);
        check(&peer, &members, "P2", ("gpu_type notin (A100)", ""), &[]);
        check(&peer, &members, "P3", ("!gpu_type", "gpu_type in (A100)"), &[]);
        check(&peer, &members, "P4", ("gpu_type in (T100)", ""), &[]);
        check(&peer, &members, "P5", ("", "gpu_type in (nobody)"), &[0]);
        finish(members);
    });
}

#[test]
fn p6_to_p18_on_four_nodes() {
    scenario(|site| {
        let members = cluster(
            site,
            [
                plan("gpu_type=A100,azone=azone-1", "cpu=3,worker1=1"),
                plan("gpu_type=T100,azone=azone-1", "cpu=3,worker2=1"),
                plan("gpu_type=T100,azone=azone-2", "cpu=3,worker3=1"),
                plan("", "cpu=3,worker4=1"),
            ],
        );
        let (peer, by_id) = (members[2].site.peer(), format!("tensorwire/node-id in ({})", members[3].id));
        check_setup(&peer, &members);
        let cases: [(&str, (&str, &str), &[usize]); 14] = [
            ("P6", ("gpu_type in (A100)", ""), &[0]),
            ("P7", (&by_id, ""), &[3]),
            ("P8", ("gpu_type in (T100)", ""), &[1, 2]),
            ("P9", ("azone in (azone-1,azone-2)", ""), &[0, 1, 2]),
            ("P10", ("gpu_type in (T100),azone in (azone-1)", ""), &[1]),
            ("P11", ("gpu_type notin (A100)", ""), &[1, 2, 3]),
            ("P12", ("!gpu_type", ""), &[3]),
            ("P13", ("gpu_type", ""), &[0, 1, 2]),
            ("P14", ("azone in (azone-1)", "gpu_type in (T100)"), &[1]),
            ("P15", ("azone in (azone-1)", "gpu_type in (H100)"), &[0, 1]),
            ("P16", ("", "gpu_type"), &[0, 1, 2]),
            ("P17", ("", "gpu_type in (H100)"), &[0, 1, 2, 3]),
            ("P18", ("azone in (azone-3)", "gpu_type in (T100)"), &[]),
            ("half of prefer earns nothing", ("", "gpu_type=A100,azone=azone-2"), &[0, 1, 2, 3]),
        ];
        cases
            .into_iter()
            .for_each(|(case, selectors, expected)| check(&peer, &members, case, selectors, expected));
        finish(members);
    });
}

#[test]
fn p19_to_p23_with_resources() {
    scenario(|site| {
        let members = cluster(site, [plan("gpu_type=A100", "cpu=1,worker1=1"), plan("", "cpu=1,worker2=1")]);
        let peer = members[1].site.peer();
        check_setup(&peer, &members);
        let p19 = peer.reserve(&asking("gpu_type in (A100)", "", "cpu=2").wait(MOMENT));
        assert_fails(p19, ErrorKind::Timeout, &["a total of cpu=2", "the largest is cpu=1"]);
        let p20 = peer.reserve(&asking("gpu_type in (A100)", "", "cpu=1")).unwrap();
        assert_eq!(node_of(&p20), members[0].id);
        let preferring = asking("", "gpu_type in (A100)", "cpu=1");
        let p21 = peer.reserve(&preferring).unwrap();
        assert_eq!(node_of(&p21), members[1].id);
        let (p22, op) = peer.reserve_async(&preferring).unwrap();
        assert_running(&op);

        // A busy node that is preferred goes before one that is not.
        for (prefer, awaited) in [("gpu_type", &members[0]), ("!gpu_type", &members[1])] {
            let outcome = try_reserve(&peer, &asking("", prefer, "cpu=1"));
            assert_fails(
                outcome,
                ErrorKind::Timeout,
                &[&format!("waits for node {}", awaited.id), "cpu=0 free"],
            );
        }
        p20.release();
        ended(&op).unwrap();
        assert_eq!((node_of(&p22), p22.is_held(), p20.is_held()), (members[0].id.clone(), true, false));
        finish(members);
    });
}

#[test]
fn a_pending_request_says_why_and_is_granted_when_its_node_joins() {
    scenario(|site| {
        let leader = plan("gpu_type=A100,region=us", "").start(site);
        let peer = leader.site.peer();
        let (request, op) = peer.reserve_async(&asking("region,gpu_type in (T100)", "", "")).unwrap();
        assert_eq!(request.why_pending().unwrap().unwrap(), "no node matches `gpu_type=T100` of require");
        let misfit = plan("gpu_type=T100", "").join(&leader);
        assert_eq!(
            request.why_pending().unwrap().unwrap(),
            "no node matches all of require, `region,gpu_type=T100`"
        );
        assert_eq!((request.node_id(), request.is_held()), (None, false));

        let fit = plan("gpu_type=T100,region=eu", "").join(&leader);
        assert_eq!(ended(&op).unwrap().nodes[0].address, fit.site.address);
        assert_eq!((node_of(&request), request.why_pending()), (fit.id.clone(), Ok(None)));
        finish([fit, misfit, leader]);
    });
}

#[test]
fn slots_are_granted_together_on_few_nodes_and_hold_up_nobody_meanwhile() {
    scenario(|site| {
        let members = cluster(site, [plan("", "cpu=2"), plan("", "cpu=4"), plan("", "cpu=3")]);
        let (peer, one) = (members[0].site.peer(), asking("", "", "cpu=1"));
        let six = peer.reserve(&one.clone().count(6)).unwrap();
        let nodes: Vec<_> = six.nodes().iter().map(|node| node.id.to_string()).collect();
        assert_eq!(nodes, [1, 1, 1, 1, 2, 2].map(|index| members[index].id.clone()));
        assert_fails(try_reserve(&peer, &one.clone().count(10)), ErrorKind::Timeout, &["only 9 of 10 slots"]);

        let (four, op) = peer.reserve_async(&one.clone().count(4)).unwrap();
        assert!(four.why_pending().unwrap().unwrap().starts_with("only 3 of 4 slots of cpu=1 are free"));
        let _three = try_reserve(&peer, &one.count(3)).unwrap();
        drop(six);
        assert_eq!(ended(&op).unwrap().nodes.len(), 4);
        finish(members);
    });
}

#[test]
fn a_request_without_terms_or_with_a_wrong_count_is_refused() {
    scenario(|site| {
        let (peer, one) = (site.peer(), asking("", "", "cpu=1"));
        assert_fails(
            peer.reserve_async(&asking("", "", "")),
            ErrorKind::InvalidArgument,
            &["require", "prefer"],
        );
        assert_fails(peer.reserve_async(&one.clone().count(0)), ErrorKind::InvalidArgument, &["count"]);
        assert_fails(
            peer.reserve_async(&one.count(limits::SLOTS_MAX + 1)),
            ErrorKind::LimitExceeded,
            &["slots"],
        );
    });
}
