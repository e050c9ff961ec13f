use futures::FutureExt;
use shardgate_config_store::catalog::{
    Collection, CollectionChange, Move, MoveChange, Scope, Shard, TopologyChange,
};
use shardgate_config_store::question::NotesWanted;
use shardgate_protocol::{KeyPattern, KeySet, Namespace, Value, doc};

use super::*;

const MOVE: Id = Id::from_bytes([7; 16]);

fn namespace(collection: &str) -> Namespace {
    Namespace::new("db", collection)
}

/// A gate whose catalog has `db.c` moving whole.
fn gate() -> Arc<Gate> {
    let key = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
    let shard =
        |name: &str| TopologyChange::AddShard(Shard::new(name.into(), name.into(), name.into())).into();
    let plan = Move { id: MOVE, range: key.whole_range(), from: "a".into(), to: "b".into() };
    let create =
        CollectionChange::Create(Collection::new(namespace("c"), Id::random(), key, "a".into()).into());
    let begin = MoveChange::Begin { namespace: namespace("c"), plan };
    let gate = Gate::new(Arc::default());
    let changes = Change::All(vec![shard("a"), shard("b"), create.into(), begin.into()]);
    gate.advance(Catalog::default().apply(&changes).unwrap().into());
    gate
}

fn ticket(gate: &Arc<Gate>, access: Access, collection: &str) -> Ticket {
    let ticket = gate.enter(0, access, None);
    ticket.narrow(vec![Touch::whole(&namespace(collection))]);
    ticket
}

/// Advances the catalog, and returns whether a barrier on `db.c` for that version passes at once.
fn passes(gate: &Gate, waits_for: WaitsFor) -> bool {
    let version = gate.catalog().version + 1;
    let barrier =
        Barrier { version, scopes: vec![Scope::Collection(namespace("c"))], waits_for, notes: None };
    assert!(gate.pass(&barrier).now_or_never().is_none(), "it waits for its version");
    gate.advance(Catalog { version, ..(*gate.catalog()).clone() }.into());
    gate.pass(&barrier).now_or_never().is_some()
}

#[test]
fn a_barrier_waits_for_the_older_tickets_that_it_concerns() {
    let gate = gate();
    let _elsewhere = ticket(&gate, Access::Write, "other");
    let kinds = [WaitsFor::Nothing, WaitsFor::Writes, WaitsFor::Requests, WaitsFor::Everything];
    let passed = || kinds.map(|kind| passes(&gate, kind));
    assert_eq!(passed(), [true; 4]);

    let read = ticket(&gate, Access::Read, "c");
    assert_eq!(passed(), [true, true, false, false]);
    read.rest();
    assert_eq!(passed(), [true, true, true, false]);
    drop(read);

    let unplanned = gate.enter(0, Access::Write, None);
    assert_eq!(passed(), [true, false, false, false]);
    let pin = unplanned.pin();
    drop(unplanned);
    assert_eq!(passed(), [true, false, false, false]);
    drop(pin);
    assert_eq!(passed(), [true; 4]);
}

#[test]
fn a_write_is_noted_once_it_has_ended_and_until_a_later_round() {
    let gate = gate();
    let notes = |round| gate.notes.hand_over(NotesWanted { move_id: MOVE, round });
    let write = ticket(&gate, Access::Write, "c");
    write.note(&namespace("c"), &KeySet::all(), Note::id(Value::NULL));
    assert_eq!(notes(1), Default::default());
    drop(write);
    for _asked_again in 0..2 {
        assert_eq!(notes(2).ids, [doc! { "_id" => Value::NULL }]);
    }
    assert_eq!(notes(3), Default::default());

    drop(ticket(&gate, Access::Write, "c"));
    assert!(notes(4).anything, "a write that doesn't describe itself may have changed anything");
}
