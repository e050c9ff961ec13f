//! Cluster-wide settings.

use serde::{Deserialize, Serialize};
use shardgate_protocol::Result;

use super::Catalog;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub balancer_stopped: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SettingsChange {
    BalancerStopped(bool),
}

impl SettingsChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            SettingsChange::BalancerStopped(stopped) => catalog.settings.balancer_stopped = *stopped,
        }
        Ok(())
    }
}
