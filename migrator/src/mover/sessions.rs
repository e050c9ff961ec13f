//! Keeps the recipient told of the sessions that have written on the donor, so that a write which a
//! driver sends again after the move is still recognised.

use std::collections::HashSet;

use shardgate_backend::records::carried;
use shardgate_config_store::question::Notes;
use shardgate_protocol::{Id, Result};

use super::copy::Pair;

/// All of them are carried once. After that only the noted ones are, so a hold is as short on a
/// server with many sessions as on one with few.
#[derive(Default)]
pub(super) struct Sessions {
    /// Those that have written since they were last carried. `None` if any may have.
    behind: Option<HashSet<Id>>,
}

impl Sessions {
    pub fn note(&mut self, notes: &Notes) {
        match &mut self.behind {
            Some(behind) if !notes.any_session => behind.extend(&notes.sessions),
            _ => self.behind = None,
        }
    }

    pub async fn carry(&mut self, Pair { donor, recipient, .. }: &Pair) -> Result<()> {
        match self.behind.take().map(Vec::from_iter) {
            Some(some) => carried::carry_only(&donor.shard, &recipient.shard, &some).await?,
            None => carried::carry(&donor.shard, &recipient.shard).await?,
        }
        self.behind = Some(HashSet::new());
        Ok(())
    }
}
