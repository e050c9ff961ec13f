//! Which shard gives how many bytes to which.
//!
//! A move that evens out never takes as much as the gap between its two shards. So each one lowers the
//! sum of the squares of the shards' bytes, and no run of them can return to where it began.

use shardgate_config_store::catalog::ShardName;

/// One shard's share of one zone of a collection. What lies in no zone counts as a zone of all shards.
#[derive(Clone, Debug)]
pub(super) struct Holding {
    pub shard: ShardName,
    pub bytes: u64,
    /// It owns a range, perhaps an empty one.
    pub owns: bool,
    /// It is in the zone, and not draining.
    pub allowed: bool,
    pub can_give: bool,
    pub can_take: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Transfer {
    pub from: ShardName,
    pub to: ShardName,
    /// The bytes that it would best take.
    pub aim: u64,
    /// The most that it may take. Without a limit, the donor must give up everything, empty ranges too.
    pub limit: Option<u64>,
}

/// The moves to start now, most urgent first. No shard is in two of them.
pub(super) fn plan(holdings: &[Holding], chunk_bytes: u64) -> Vec<Transfer> {
    let allowed = holdings.iter().filter(|holding| holding.allowed).count() as u64;
    let Some(ideal) = holdings.iter().map(|holding| holding.bytes).sum::<u64>().checked_div(allowed) else {
        return Vec::new();
    };
    let threshold = threshold(ideal, chunk_bytes);
    let mut takers =
        Vec::from_iter(holdings.iter().filter(|it| it.allowed && it.can_take && it.bytes <= ideal));
    takers.sort_by_key(|holding| holding.bytes);
    // A collection that fits in one chunk stays together.
    let has_too_much = |it: &Holding| if it.allowed { it.bytes > ideal.max(chunk_bytes) } else { it.owns };
    let mut givers = Vec::from_iter(holdings.iter().filter(|it| it.can_give && has_too_much(it)));
    givers.sort_by_key(|holding| (holding.allowed, std::cmp::Reverse(holding.bytes)));

    let transfer = |(giver, taker): (&Holding, &Holding)| {
        let (from, to, lack) = (giver.shard.clone(), taker.shard.clone(), ideal - taker.bytes);
        if !giver.allowed {
            return Some(Transfer { from, to, aim: lack.clamp(chunk_bytes / 4, chunk_bytes), limit: None });
        }
        let gap = giver.bytes - taker.bytes;
        let aim = lack.min(giver.bytes - ideal).max(threshold / 4).min(chunk_bytes);
        (gap > threshold).then(|| Transfer { from, to, aim, limit: Some(gap - threshold / 2) })
    };
    givers.into_iter().zip(takers).filter_map(transfer).collect()
}

/// Shards that differ by no more than this count as even.
fn threshold(ideal: u64, chunk_bytes: u64) -> u64 {
    (ideal / 20).max(chunk_bytes / 4)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CHUNK: u64 = 64 << 20;

    fn holdings(megabytes: &[u64]) -> Vec<Holding> {
        let holding = |(number, megabytes): (usize, &u64)| Holding {
            shard: number.to_string().as_str().into(),
            bytes: megabytes << 20,
            owns: *megabytes > 0,
            allowed: true,
            can_give: true,
            can_take: true,
        };
        megabytes.iter().enumerate().map(holding).collect()
    }

    fn pairs(holdings: &[Holding]) -> Vec<String> {
        plan(holdings, CHUNK).iter().map(|transfer| format!("{}>{}", transfer.from, transfer.to)).collect()
    }

    /// Carries out plans until there is none, each move taking `percent` of its aim. Returns the bytes moved.
    fn settle(holdings: &mut [Holding], percent: u64) -> u64 {
        let mut moved = 0;
        for _ in 0..5000 {
            let transfers = plan(holdings, CHUNK);
            if transfers.is_empty() {
                return moved;
            }
            let shards: HashSet<_> = transfers.iter().flat_map(|it| [&it.from, &it.to]).collect();
            assert_eq!(shards.len(), 2 * transfers.len(), "a shard is in two moves");
            for Transfer { from, to, aim, limit } in &transfers {
                let place = |name: &ShardName| name.as_str().parse::<usize>().unwrap();
                let (from, to) = (place(from), place(to));
                let bytes = (aim * percent / 100).min(limit.unwrap_or(u64::MAX)).min(holdings[from].bytes);
                assert!(holdings[to].allowed);
                assert!(limit.is_none_or(|limit| limit < holdings[from].bytes - holdings[to].bytes));
                holdings[from].bytes -= bytes;
                holdings[from].owns = holdings[from].bytes > 0;
                (holdings[to].bytes, holdings[to].owns) = (holdings[to].bytes + bytes, true);
                moved += bytes;
            }
        }
        panic!("the balancer never comes to rest: {holdings:?}");
    }

    #[test]
    fn different_pairs_move_at_once() {
        assert_eq!(pairs(&holdings(&[900, 0, 700, 100])), ["0>1", "2>3"]);
    }

    #[test]
    fn a_small_gap_or_a_small_collection_is_left_alone() {
        assert_eq!(pairs(&holdings(&[1000, 1040])), [""; 0]);
        assert_eq!(pairs(&holdings(&[60, 0])), [""; 0]);
    }

    #[test]
    fn shards_that_lack_data_wait_for_the_one_that_has_too_much() {
        let mut holdings = holdings(&[800, 200, 0]);
        holdings[0].can_give = false;
        assert_eq!(pairs(&holdings), [""; 0]);
    }

    #[test]
    fn an_empty_range_leaves_a_shard_that_may_not_have_it_first() {
        let mut holdings = holdings(&[900, 0, 0]);
        (holdings[2].owns, holdings[2].allowed) = (true, false);
        assert_eq!(pairs(&holdings), ["2>1"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_comes_to_rest_evenly_however_badly_moves_are_sized(
            megabytes in prop::collection::vec(prop_oneof![Just(0), 0..4000u64], 2..9),
            barred in prop::collection::vec(prop::bool::weighted(0.2), 8),
            percent in prop_oneof![20..200u64, Just(100_000)],
        ) {
            let mut holdings = holdings(&megabytes);
            holdings[1..].iter_mut().zip(barred).for_each(|(holding, barred)| holding.allowed = !barred);
            settle(&mut holdings, percent);
            prop_assert!(holdings.iter().all(|holding| holding.allowed || !holding.owns));
            let bytes = Vec::from_iter(holdings.iter().filter(|it| it.allowed).map(|it| it.bytes));
            let (least, most) = (*bytes.iter().min().unwrap(), *bytes.iter().max().unwrap());
            let ideal = bytes.iter().sum::<u64>() / bytes.len() as u64;
            prop_assert!(most <= CHUNK || most - least <= threshold(ideal, CHUNK));
        }

        #[test]
        fn it_moves_hardly_more_than_the_excess(megabytes in prop::collection::vec(0..4000u64, 2..9)) {
            let mut holdings = holdings(&megabytes);
            let ideal = holdings.iter().map(|it| it.bytes).sum::<u64>() / holdings.len() as u64;
            let excess: u64 = holdings.iter().map(|it| it.bytes.saturating_sub(ideal)).sum();
            let slack = holdings.len() as u64 * threshold(ideal, CHUNK) / 4;
            prop_assert!(settle(&mut holdings, 100) <= excess + slack);
        }
    }
}
