//! Winds up whatever the previous migrator left in the catalog. It has been fenced by now.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use shardgate_config_store::catalog::{Catalog, Hold, MoveChange, Scope};
use shardgate_protocol::{Id, Namespace, Result, doc};
use tracing::info;

use super::cutover::{Steps, drive};
use super::machine::{Action, Event, Migration};
use super::side::Requests;
use super::{clean, receipts, restore};
use crate::context::Context;
use crate::fence::{living, shut_out_strangers};

/// Locks everything that is unfinished at once, ahead of any new work, and finishes it in the background.
pub(crate) fn recover(cx: &Context) {
    let catalog = cx.catalog();
    let holds: Vec<Arc<Hold>> =
        catalog.holds.values().filter(|hold| hold.arbiter.is_some()).cloned().collect();
    let held = cx.locks.claim(holds.iter().flat_map(|hold| hold.scopes.clone()).collect());
    for (namespace, by) in unfinished(&catalog) {
        let (lock, cx) = (cx.locks.claim(vec![Scope::Collection(namespace.clone())]), cx.clone());
        cx.clone().spawn(async move {
            cx.until_verified().await;
            info!(%namespace, "winding up a move that the previous migrator left");
            wind_up(&cx, Inherited { cx: &cx, hold: None, listed: Some((&namespace, by)) }).await;
            clean::behind(cx, namespace, by, async {}).await;
            drop(lock);
        });
    }
    let cx = cx.clone();
    cx.clone().spawn(async move {
        // Requests are waiting for these, so they come before anything that needs every shard.
        join_all(
            holds.iter().map(|hold| wind_up(&cx, Inherited { cx: &cx, hold: Some(hold), listed: None })),
        )
        .await;
        cx.persist("fence members that the catalog does not list", || shut_out_strangers(&cx)).await;
        cx.persist("make sure that the catalog is as new as the shards", || restore::bring_forward(&cx))
            .await;
        let catalog = cx.catalog();
        let in_use: Vec<Id> = unfinished(&catalog).into_iter().map(|(_, by)| by).collect();
        let shards = Vec::from_iter(living(&catalog).cloned());
        receipts::discard(&cx, &shards, doc! { "$nin" => in_use }).await;
        cx.verified.send_replace(true);
        drop(held);
        clean::watch_stranded(cx).await;
    });
}

/// Each move or key change that has a copy to its name. A listed move always has.
fn unfinished(catalog: &Catalog) -> BTreeSet<(Namespace, Id)> {
    let hidden =
        catalog.collections.values().flat_map(|it| it.hidden.iter().map(|hidden| (&it.namespace, hidden)));
    hidden
        .filter(|(_, hidden)| !hidden.stranded)
        .map(|(namespace, hidden)| (namespace.clone(), hidden.by))
        .collect()
}

struct Inherited<'a> {
    cx: &'a Context,
    hold: Option<&'a Hold>,
    listed: Option<(&'a Namespace, Id)>,
}

async fn wind_up(cx: &Context, mut steps: Inherited<'_>) {
    let machine = Migration::inherited(steps.hold.is_some());
    drive(cx, machine, &mut steps, &Requests::new()).await.expect("no step of winding up fails");
}

impl Steps for Inherited<'_> {
    async fn perform(&mut self, action: Action) -> Result<Event> {
        if let (Action::End, Some((namespace, id))) = (action, self.listed) {
            self.cx.record(MoveChange::End { namespace: namespace.clone(), id }).await;
        }
        Ok(Event::Done)
    }

    fn hold(&self) -> Option<&Hold> {
        self.hold
    }
}
