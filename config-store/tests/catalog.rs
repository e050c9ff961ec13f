//! The catalog's chunks and zones, against a model that lists every key's owner.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardgate_config_store::catalog::{
    Catalog, Change, Collection, CollectionChange, MoveChange, Shard, ShardName, TopologyChange, ZoneChange,
};
use shardgate_protocol::{Code, Id, Key, KeyPattern, KeyRange, Namespace, Value, doc};

const SHARDS: [&str; 3] = ["a", "b", "c"];
const KEYS: usize = 30;

fn namespace() -> Namespace {
    Namespace::new("db", "c")
}

fn key(k: usize) -> Key {
    Key::from(doc! { "k" => k })
}

fn range(min: usize, max: usize) -> KeyRange {
    KeyRange { min: key(min), max: key(max) }
}

/// A collection keyed by `k`, all on shard `a`.
fn catalog() -> Catalog {
    let add = |name: &str| TopologyChange::AddShard(Shard::new(name.into(), name.into(), name.into())).into();
    let pattern = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
    let create =
        CollectionChange::Create(Box::new(Collection::new(namespace(), Id::random(), pattern, "a".into())));
    Catalog::default()
        .apply(&Change::All(SHARDS.map(add).into_iter().chain([create.into()]).collect()))
        .unwrap()
}

fn change() -> impl Strategy<Value = Change> {
    (0..3, 0..KEYS, 1..10usize, 0..SHARDS.len()).prop_map(|(kind, min, length, shard)| {
        let (namespace, range) = (namespace(), range(min, min + length));
        match kind {
            0 => CollectionChange::Split { namespace, at: vec![range.min, range.max] }.into(),
            1 => CollectionChange::Merge { namespace, range }.into(),
            _ => MoveChange::Assign { namespace, range, owner: SHARDS[shard].into() }.into(),
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn chunks_cover_every_key_once_and_only_a_move_changes_an_owner(changes in prop::collection::vec(change(), 0..40)) {
        let (mut catalog, mut owners) = (catalog(), vec![ShardName::from("a"); KEYS]);
        for change in changes {
            match catalog.apply(&change) {
                Ok(next) => catalog = next,
                Err(error) => prop_assert_eq!(error.code, Code::ILLEGAL_OPERATION),
            }
            if let Change::Move(MoveChange::Assign { range, owner, .. }) = change {
                (0..KEYS).filter(|k| range.contains(key(*k).order())).for_each(|k| owners[k] = owner.clone());
            }
        }
        let longer = KeyPattern::parse(doc! { "k" => 1, "j" => 1 }.doc()).unwrap();
        let refined = catalog.apply(&CollectionChange::Refine { namespace: namespace(), key: longer }.into()).unwrap();
        for catalog in [catalog, refined] {
            let collection = catalog.collection(&namespace()).unwrap();
            let chunks = Vec::from_iter(collection.chunks.iter());
            prop_assert!(chunks[0].range.min.is_min() && chunks[chunks.len() - 1].range.max.is_max());
            prop_assert!(chunks.windows(2).all(|pair| pair[0].range.max == pair[1].range.min));
            for shard in SHARDS.map(ShardName::from) {
                let counted = collection.chunks.owners().find(|(owner, _)| **owner == shard).map_or(0, |it| it.1);
                prop_assert_eq!(counted, chunks.iter().filter(|chunk| chunk.owner == shard).count());
            }
            let runs = collection.chunks.runs(&collection.key.whole_range());
            for (k, owner) in owners.iter().enumerate() {
                let key = collection.key.pad(key(k).doc(), Value::NULL);
                prop_assert_eq!(&collection.chunks.find(key.order()).owner, owner);
                prop_assert_eq!(runs.iter().find(|(run, _)| run.contains(key.order())).unwrap().1, owner);
            }
        }
    }
}

#[test]
fn zones_cut_the_key_space_and_keep_their_last_shard() {
    let zone = |range| ZoneChange::SetRange { namespace: namespace(), range, zone: Some("z".into()) }.into();
    let join = ZoneChange::AddShard { shard: "b".into(), zone: "z".into() }.into();
    let catalog =
        catalog().apply(&Change::All(vec![join, zone(range(20, 30)), zone(range(10, 20))])).unwrap();
    let segments = catalog.segments(catalog.collection(&namespace()).unwrap());
    assert_eq!(Vec::from_iter(segments.iter().map(|(_, zone)| *zone)), [None, Some("z"), Some("z"), None]);
    assert_eq!(segments[1].0, range(10, 20));

    let drain = |shard: &str| {
        catalog.apply(&TopologyChange::SetDraining { shard: shard.into(), draining: true }.into())
    };
    assert_eq!(drain("b").unwrap_err().code, Code::ZONE_STILL_IN_USE);
    let draining = drain("a").unwrap();
    assert_eq!(draining.shards_for(None), ["b", "c"].map(ShardName::from));
    assert_eq!(draining.shards_for(Some("z")), [ShardName::from("b")]);
}
