//! Zones: key ranges that must live on certain shards.

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Doc, Error, KeyPattern, KeyRange, Namespace, Result};

use super::{Catalog, Collection, ShardName, extended};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    pub name: String,
    pub range: KeyRange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ZoneChange {
    AddShard {
        shard: ShardName,
        zone: String,
    },
    RemoveShard {
        shard: ShardName,
        zone: String,
    },
    /// The bounds may name only the shard key's first fields. `None` removes exactly this range.
    SetRange {
        namespace: Namespace,
        range: KeyRange,
        zone: Option<String>,
    },
    /// Fits ranges that were set earlier to the key of a collection that has just been sharded.
    Fit(Namespace),
}

impl Catalog {
    pub fn zones_of(&self, namespace: &Namespace) -> &[Zone] {
        self.zones.get(namespace).map_or(&[], |zones| zones)
    }

    /// The collection's key space, cut at its zones' bounds, with the zone of each part.
    pub fn segments(&self, collection: &Collection) -> Vec<(KeyRange, Option<&str>)> {
        let (KeyRange { mut min, max }, mut segments) = (collection.key.whole_range(), Vec::new());
        for zone in self.zones_of(&collection.namespace) {
            segments.push((KeyRange { min, max: zone.range.min.clone() }, None));
            segments.push((zone.range.clone(), Some(&*zone.name)));
            min = zone.range.max.clone();
        }
        segments.push((KeyRange { min, max }, None));
        segments.retain(|(range, _)| range.min < range.max);
        segments
    }

    /// The shards on which a zone's ranges, or those in no zone, may be placed.
    pub fn shards_for(&self, zone: Option<&str>) -> Vec<ShardName> {
        let open = self.shards.values().filter(|shard| !shard.draining);
        let fitting =
            open.filter(|shard| zone.is_none_or(|zone| shard.zones.iter().any(|name| name == zone)));
        fitting.map(|shard| shard.name.clone()).collect()
    }

    /// Checks that the zone is unused, or keeps a shard without `leaving`.
    pub(super) fn check_zone_survives(&self, zone: &String, leaving: &ShardName) -> Result<()> {
        let mut others = self.shards.values().filter(|shard| shard.name != *leaving && !shard.draining);
        let mut ranges = self.zones.values().flat_map(|zones| zones.iter());
        if !others.any(|shard| shard.zones.contains(zone)) && ranges.any(|range| range.name == *zone) {
            let message =
                format!("shard {leaving} is the only one in zone {zone}, which still has a key range");
            return Err(Error::new(Code::ZONE_STILL_IN_USE, message));
        }
        Ok(())
    }
}

impl ZoneChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            ZoneChange::AddShard { shard, zone } => {
                let zones = &mut catalog.shard_mut(shard)?.zones;
                if !zones.contains(zone) {
                    zones.push(zone.clone());
                }
            }
            ZoneChange::RemoveShard { shard, zone } => {
                if catalog.shard(shard)?.zones.contains(zone) {
                    catalog.check_zone_survives(zone, shard)?;
                }
                catalog.shard_mut(shard)?.zones.retain(|name| name != zone);
            }
            ZoneChange::SetRange { namespace, range, zone } => {
                let zones = with_range(catalog, namespace, range, zone.as_ref())?;
                set(catalog, namespace, zones);
            }
            ZoneChange::Fit(namespace) => {
                let key = &catalog.collection(namespace)?.key;
                let fitted =
                    |zone: &Zone| Ok(Zone { name: zone.name.clone(), range: fit(&zone.range, key)? });
                let zones = catalog.zones_of(namespace).iter().map(fitted).collect::<Result<_>>()?;
                set(catalog, namespace, zones);
            }
        }
        Ok(())
    }
}

fn set(catalog: &mut Catalog, namespace: &Namespace, zones: Vec<Zone>) {
    if zones.is_empty() {
        catalog.zones.remove(namespace);
    } else {
        catalog.zones.insert(namespace.clone(), zones.into());
    }
}

fn with_range(
    catalog: &Catalog,
    namespace: &Namespace,
    range: &KeyRange,
    name: Option<&String>,
) -> Result<Vec<Zone>> {
    if !names(range.min.doc()).eq(names(range.max.doc())) || range.min >= range.max {
        let message = "min must be less than max and name the same fields";
        return Err(Error::new(Code::FAILED_TO_PARSE, message));
    }
    let range = match catalog.sharded(namespace) {
        Ok(collection) => fit(range, &collection.key)?,
        Err(_) => range.clone(),
    };
    let mut zones = catalog.zones_of(namespace).to_vec();
    let Some(name) = name else {
        zones.retain(|zone| zone.range != range);
        return Ok(zones);
    };
    if !catalog.shards.values().any(|shard| shard.zones.contains(name)) {
        return Err(Error::new(Code::ZONE_NOT_FOUND, format!("zone {name} does not exist")));
    }
    match zones.iter().find(|zone| zone.range.overlaps(&range)) {
        Some(same) if same.range == range && same.name == *name => {}
        Some(other) => {
            let KeyRange { min, max } = &other.range;
            let message = format!("the range overlaps [{min:?}, {max:?}) of zone {}", other.name);
            return Err(Error::new(Code::RANGE_OVERLAP_CONFLICT, message));
        }
        None => {
            let place = zones.partition_point(|zone| zone.range < range);
            zones.insert(place, Zone { name: name.clone(), range });
        }
    }
    Ok(zones)
}

fn fit(range: &KeyRange, key: &KeyPattern) -> Result<KeyRange> {
    let given = names(range.min.doc()).count();
    if !names(range.min.doc()).eq(key.fields().iter().take(given).map(|field| &field.path[..])) {
        let message = format!("the zone bound {:?} is not a prefix of the shard key {key}", range.min);
        return Err(Error::new(Code::SHARD_KEY_NOT_FOUND, message));
    }
    let KeyRange { min, max } = extended(range, key);

    Ok(KeyRange { min: key.bound(min.doc())?, max: key.bound(max.doc())? })
}

fn names(bound: Doc<'_>) -> impl Iterator<Item = &str> {
    bound.iter().map(|element| element.key())
}
