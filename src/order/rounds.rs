//! Pairwise rounds: every two ranks meet once, and no rank has two partners in a round.

/// The partner of `rank` in each round; `None` in the round that it sits out, if `size` is odd.
///
/// An odd number of ranks pair up by their sum, so each meets itself once. One more rank takes those turns.
pub(crate) fn rounds(rank: u32, size: u32) -> impl Iterator<Item = Option<u32>> {
    let odd = size - 1 + size % 2;
    (0..odd).map(move |round| {
        if rank == odd {
            return Some(if round % 2 == 0 { round / 2 } else { (round + odd) / 2 });
        }
        let partner = (round + odd - rank) % odd;
        if partner == rank { (odd < size).then_some(odd) } else { Some(partner) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_and_partners_agree_on_the_round() {
        for size in 1..48 {
            let all: Vec<Vec<_>> = (0..size).map(|rank| rounds(rank, size).collect()).collect();
            for (rank, partners) in (0..).zip(&all) {
                assert_eq!(partners.len() as u32, size - 1 + size % 2);
                let mut met: Vec<_> = partners.iter().flatten().copied().collect();
                met.sort_unstable();
                assert_eq!(met, (0..size).filter(|&other| other != rank).collect::<Vec<_>>());
                for (round, partner) in partners.iter().enumerate() {
                    assert!(partner.is_none_or(|partner| all[partner as usize][round] == Some(rank)));
                }
            }
        }
    }
}
