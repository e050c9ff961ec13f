//! What this proxy has written to ranges that are moving.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use shardgate_config_store::catalog::Catalog;
use shardgate_config_store::question::{Notes, NotesWanted};
use shardgate_protocol::{Document, Id, Key, Value, doc};

/// Past this many bytes of notes for one move, a full comparison is the cheaper way.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Note {
    /// One document, as `{_id: value}`.
    Id(Document),
    /// Any document with this key.
    Key(Key),
    Anything,
    /// The session of a retryable write, whose retry record has to follow the data.
    Session(Id),
    AnySession,
}

impl Note {
    pub fn id(id: Value<'_>) -> Note {
        Note::Id(doc! { "_id" => id })
    }
}

#[derive(Default)]
pub(crate) struct Notebook(Mutex<HashMap<Id, Page>>);

#[derive(Default)]
struct Page {
    fresh: HashSet<Note>,
    fresh_bytes: usize,
    /// Kept until a later round shows that the migrator has them.
    handed_over: HashSet<Note>,
    round: u64,
}

impl Notebook {
    /// Keeps a page for each listed move and no other.
    pub(super) fn follow(&self, catalog: &Catalog) {
        let listed: HashSet<Id> =
            catalog.collections.values().flat_map(|c| &c.moves).map(|plan| plan.id).collect();
        let mut pages = self.0.lock();
        pages.retain(|id, _| listed.contains(id));
        for id in listed {
            pages.entry(id).or_default();
        }
    }

    pub(super) fn add(&self, move_id: Id, note: Note) {
        let mut pages = self.0.lock();
        let wider = if matches!(note, Note::Session(_)) { Note::AnySession } else { Note::Anything };
        let Some(page) = pages.get_mut(&move_id).filter(|page| !page.fresh.contains(&wider)) else { return };
        let bytes = match &note {
            Note::Id(id) => id.as_bytes().len(),
            Note::Key(key) => key.doc().as_bytes().len(),
            Note::Session(id) => size_of_val(id),
            Note::Anything | Note::AnySession => 0,
        };
        if page.fresh.insert(note) {
            page.fresh_bytes += bytes;
        }
        if page.fresh_bytes > MAX_BYTES {
            page.fresh = HashSet::from([Note::Anything, Note::AnySession]);
        }
    }

    pub fn hand_over(&self, wanted: NotesWanted) -> Notes {
        let mut pages = self.0.lock();
        let Some(page) = pages.get_mut(&wanted.move_id) else {
            return Notes::lost();
        };
        if wanted.round > page.round {
            *page =
                Page { handed_over: std::mem::take(&mut page.fresh), round: wanted.round, ..Page::default() };
        }
        // A question that was asked again may be answered twice, and only one answer is read. What
        // a repeat adds therefore stays fresh for the next round too.
        let mut notes = Notes::default();
        for note in page.handed_over.union(&page.fresh).cloned() {
            match note {
                Note::Id(id) => notes.ids.push(id),
                Note::Key(key) => notes.keys.push(key),
                Note::Anything => notes.anything = true,
                Note::Session(id) => notes.sessions.push(id),
                Note::AnySession => notes.any_session = true,
            }
        }
        notes
    }
}
