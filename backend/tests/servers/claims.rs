//! Claims on a real server, against a model of their rules.

use std::collections::HashMap;

use rand::rngs::StdRng;
use rand::seq::index::sample;
use rand::{Rng, SeedableRng};
use shardgate_backend::Options;
use shardgate_backend::records::claims::{self, Claim, SessionKey, Via};
use shardgate_protocol::Id;
use shardgate_testkit::seed;

use crate::{Member, standalone};

#[tokio::test]
async fn a_bid_wins_only_with_a_later_number_and_takes_no_shared_name_under_a_reservation() {
    let member = Member::new(&standalone().await.uri(), Options::default());
    let (server, mut rng) = (member.shard.primary().await.unwrap(), StdRng::seed_from_u64(seed()));
    let sessions = [(); 12].map(|()| SessionKey::new(Id::random(), b"user"));
    let mut model = HashMap::<SessionKey, Claim>::new();
    for round in 0..300 {
        let count = rng.random_range(1..=sessions.len());
        let bids = Vec::from_iter(sample(&mut rng, sessions.len(), count).into_iter().map(|session| {
            let (txn, kind) = (rng.random_range(round..round + 3), rng.random_range(0..3));
            Claim {
                session: sessions[session].clone(),
                txn,
                token: Id::random(),
                member: member.id,
                via: (kind == 0).then(|| Via { session: Id::random(), txn: 1, statement: session }),
                until: (kind == 1).then(|| txn + rng.random_range(0..6)),
            }
        }));
        let standing = claims::claim(&server, &bids, false).await.unwrap();
        for (bid, standing) in bids.into_iter().zip(standing) {
            let known = model.get(&bid.session);
            let reserved = known.and_then(|known| known.until);
            match known.filter(|it| it.txn >= bid.txn || (bid.via.is_some() && reserved >= Some(bid.txn))) {
                Some(known) => assert_eq!(standing, *known),
                None => {
                    assert_eq!(standing, bid);
                    let stored = claims::find(&server, &bid.session).await.unwrap().unwrap();
                    let ahead = |until: Option<i64>| until.filter(|until| *until >= bid.txn);
                    assert_eq!(ahead(stored.until), ahead(reserved.max(bid.until)));
                    assert_eq!(stored, Claim { until: stored.until, ..bid });
                    model.insert(stored.session.clone(), stored);
                }
            }
        }
    }
}
