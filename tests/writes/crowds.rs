//! Retryable updates and deletes that share a command on a replica set.
//!
//! Whether requests meet is up to the scheduler, so each test goes round until some have.

use std::time::Instant;

use bson::{Document, doc};
use futures::future::join_all;
use shardgate_testkit::{Cluster, PATIENCE, cluster};

use crate::kit::{Connection, Session, Table, codes, delete, essence, insert, number, update, with};
use crate::sharing::at_once;

const CLIENTS: i32 = 48;

/// Clients of the first proxy, which no other test may use.
struct Crowd<'a> {
    table: Table<'a>,
    connections: Vec<Connection>,
    sessions: Vec<Session>,
    round: i32,
    /// The count of shared requests when the latest commands were numbered.
    shared: f64,
    began: Instant,
}

impl<'a> Crowd<'a> {
    async fn new(table: Table<'a>) -> Crowd<'a> {
        let connections = join_all((0..CLIENTS).map(|_| table.proxy(0))).await;
        let sessions = (0..CLIENTS).map(|_| Session::new()).collect();
        Crowd { table, connections, sessions, round: 0, shared: 0.0, began: Instant::now() }
    }

    /// An `_id` for each client, which no earlier round has had.
    fn ids(&mut self) -> Vec<i32> {
        assert!(self.began.elapsed() < PATIENCE, "too few requests shared a command");
        self.round += 1;
        Vec::from_iter(self.round * CLIENTS..(self.round + 1) * CLIENTS)
    }

    /// Gathers with `rehearsal`, which must change nothing, and numbers a command for each client.
    async fn number(&mut self, rehearsal: &Document, commands: &[Document]) -> Vec<Document> {
        let rehearsals = Vec::from_iter(self.sessions.iter_mut().map(|it| it.retryable(rehearsal.clone())));
        at_once(&mut self.connections, &rehearsals).await;
        self.sessions.iter_mut().for_each(Session::skip_ahead);
        self.shared = coalesced(self.table.cluster).await;
        self.sessions.iter_mut().zip(commands).map(|(session, it)| session.retryable(it.clone())).collect()
    }

    async fn has_shared(&self) -> bool {
        coalesced(self.table.cluster).await - self.shared >= f64::from(CLIENTS / 2)
    }
}

async fn coalesced(cluster: &Cluster) -> f64 {
    cluster.proxies[0].metric("shardgate_coalesced_requests_total", &[]).await
}

fn documents(ids: &[i32]) -> Document {
    insert(ids.iter().map(|id| doc! { "_id": id, "k": 1, "n": 0, "s": "text" }))
}

fn change(id: i32, change: Document) -> Document {
    update(doc! { "q": { "_id": id, "k": 1 }, "u": change })
}

fn increment(id: i32) -> Document {
    change(id, doc! { "$inc": { "n": 1 } })
}

fn remove(id: i32) -> Document {
    delete(doc! { "_id": id, "k": 1 }, 1)
}

fn essences(replies: &[Document]) -> Vec<Document> {
    replies.iter().map(essence).collect()
}

#[tokio::test]
async fn each_gets_its_own_counts_and_its_resend_the_same_through_any_proxy_and_after_a_move() {
    let cluster = cluster!().replica_sets(1).separate(1, 2, 1).start().await;
    let mut crowd = Crowd::new(Table::by_k(&cluster).await).await;
    let mut pair = crowd.table.pair().await;
    let mut elsewhere = join_all((0..CLIENTS).map(|_| crowd.table.proxy(1))).await;
    let mixes: [fn(i32) -> Document; 4] = [
        increment,
        |id| if id % 3 == 0 { increment(-id) } else { increment(id) },
        |id| if id % 3 == 0 { remove(-id) } else { remove(id) },
        |id| match id % 12 {
            1 => change(id, doc! { "$set": { "n": 0 } }),
            2 => increment(-id),
            3 => change(id, doc! { "$inc": { "s": 1 } }),
            4 => change(id, doc! { "$nonsense": {} }),
            5 => change(id, doc! { "k": 1, "replaced": true }),
            _ => increment(id),
        },
    ];
    for (mix, to) in mixes.into_iter().zip(["s1", "s0", "s1", "s0"]) {
        let (sent, expected) = loop {
            let ids = crowd.ids();
            pair.same(documents(&ids)).await;
            let (commands, mut expected) = (Vec::from_iter(ids.into_iter().map(mix)), Vec::new());
            for command in &commands {
                expected.push(essence(&pair.oracle.run(command).await));
            }
            let rehearsal = if commands[0].contains_key("delete") { remove(0) } else { increment(0) };
            let sent = crowd.number(&rehearsal, &commands).await;
            assert_eq!(essences(&at_once(&mut crowd.connections, &sent).await), expected);
            if crowd.has_shared().await {
                break (sent, expected);
            }
        };
        assert_eq!(essences(&at_once(&mut elsewhere, &sent).await), expected);
        crowd.table.move_from(doc! { "k": 1 }, to).await;
        assert_eq!(essences(&at_once(&mut elsewhere, &sent).await), expected);
        assert_eq!(essences(&at_once(&mut crowd.connections, &sent).await), expected);
        pair.assert_same_contents("a round").await;
    }
}

#[tokio::test]
async fn a_resend_that_has_to_look_for_its_document_gets_the_first_result_though_that_proxy_is_dead() {
    let cluster = cluster!().replica_sets(1).separate(1, 2, 1).start().await;
    let mut crowd = Crowd::new(Table::unsharded(&cluster)).await;
    crowd.table.shard(doc! { "k": 1 }, &[]).await;
    let by_id = |id: i32| update(doc! { "q": { "_id": id }, "u": { "$inc": { "n": 1 } } });
    let mut other = crowd.table.proxy(1).await;
    let sent = loop {
        let ids = crowd.ids();
        other.ok(&documents(&ids)).await;
        let sent = crowd.number(&by_id(0), &Vec::from_iter(ids.into_iter().map(by_id))).await;
        at_once(&mut crowd.connections, &sent).await;
        if crowd.has_shared().await {
            break sent;
        }
    };
    cluster.split(&crowd.table.namespace, doc! { "k": 100 }).await;
    crowd.table.move_from(doc! { "k": 100 }, "s1").await;
    cluster.proxies[0].kill();
    for command in &sent {
        assert_eq!(number(&other.ok(command).await, "nModified"), 1);
    }
    assert_eq!(other.find(doc! { "n": { "$ne": 1 } }).await, []);
}

#[tokio::test]
async fn a_write_that_waits_for_a_transaction_does_not_keep_the_others_of_its_command_waiting() {
    let cluster = cluster!().shards(1).replica_sets(1).start().await;
    for inserts in [false, true] {
        let mut crowd = Crowd::new(Table::unsharded(&cluster)).await;
        let (mut holder, mut session) = (crowd.table.proxy(0).await, Session::new());
        let mut admin = Connection::new(cluster.raw().await, "admin");
        let write = |id| if inserts { documents(&[id]) } else { increment(id) };
        holder.ok(&documents(&[0])).await;
        loop {
            let ids = crowd.ids();
            if !inserts {
                holder.ok(&documents(&ids)).await;
            }
            let sent = crowd.number(&write(0), &Vec::from_iter(ids.iter().copied().map(write))).await;
            let held = CLIENTS as usize / 2;
            holder.ok(&session.transactional(write(ids[held]), true)).await;
            let (before, rest) = crowd.connections.split_at_mut(held);
            let (waiter, after) = rest.split_first_mut().unwrap();
            let others = async {
                let replies = tokio::join!(at_once(before, &sent[..held]), at_once(after, &sent[held + 1..]));
                admin.ok(&session.transactional(doc! { "abortTransaction": 1 }, false)).await;
                [replies.0, replies.1].concat()
            };
            let (mut replies, waited) = tokio::join!(others, waiter.run(&sent[held]));
            replies.push(waited);
            assert!(replies.iter().all(|it| number(it, "n") == 1 && codes(it).is_empty()), "{replies:?}");
            let once = doc! { "_id": { "$in": &ids }, "n": i32::from(!inserts) };
            assert_eq!(holder.find(once).await.len(), ids.len());
            if crowd.has_shared().await {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_write_concern_is_awaited_past_the_time_limit_of_a_shared_command() {
    let cluster = cluster!().shards(1).replica_sets(2).start().await;
    let mut crowd = Crowd::new(Table::unsharded(&cluster)).await;
    let mut other = crowd.table.proxy(0).await;
    let primary = cluster.shards[0].primary().await.address();
    let secondary = cluster.shards[0].servers.iter().find(|it| it.address() != primary).unwrap();
    let secondary = secondary.client().await.database("admin");
    let on_both = |id: i32| {
        with(
            increment(if id % 4 == 0 { -id } else { id }),
            doc! { "writeConcern": { "w": 2, "wtimeout": 500 } },
        )
    };
    loop {
        let ids = crowd.ids();
        other.ok(&documents(&ids)).await;
        let sent = crowd.number(&on_both(0), &Vec::from_iter(ids.iter().copied().map(on_both))).await;
        secondary.run_command(doc! { "fsync": 1, "lock": true }).await.unwrap();
        let replies = at_once(&mut crowd.connections, &sent).await;
        secondary.run_command(doc! { "fsyncUnlock": 1 }).await.unwrap();
        for (id, reply) in ids.into_iter().zip(replies) {
            let found = other.find(doc! { "_id": id, "n": 1 }).await.len() as i64;
            assert_eq!([found, number(&reply, "nModified")], [i64::from(id % 4 != 0); 2], "{reply}");
            // One that changes nothing waits only for what was written before it, which may be nothing.
            assert!(codes(&reply) == [64] || (found == 0 && codes(&reply).is_empty()), "{reply}");
        }
        if crowd.has_shared().await {
            break;
        }
    }
}

/// A proxy of an earlier release sends an update under its own name, and makes no claim.
#[tokio::test]
async fn the_first_update_that_a_proxy_sees_of_a_session_is_not_shared() {
    let cluster = cluster!().shards(1).replica_sets(1).start().await;
    let mut crowd = Crowd::new(Table::unsharded(&cluster)).await;
    let (mut proxy, mut direct) = (crowd.table.proxy(0).await, crowd.table.on_shard(0).await);
    let ids = crowd.ids();
    proxy.ok(&documents(&ids)).await;
    let sent = Vec::from_iter(ids.iter().map(|&id| Session::new().retryable(increment(id))));
    for command in &sent {
        direct.ok(command).await;
    }
    loop {
        crowd.ids();
        let misses = crowd.number(&increment(0), &vec![increment(0); sent.len()]).await;
        at_once(&mut crowd.connections, &misses).await;
        if crowd.has_shared().await {
            break;
        }
    }
    for reply in at_once(&mut crowd.connections, &sent).await {
        assert_eq!(number(&reply, "nModified"), 1, "{reply}");
    }
    assert_eq!(proxy.find(doc! { "n": { "$ne": 1 } }).await, []);
}
