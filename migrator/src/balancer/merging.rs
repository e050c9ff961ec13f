//! Which neighbouring chunks become one.
//!
//! A merged chunk has at most a quarter of the chunk size, and a split leaves halves, so neither undoes
//! the other. Small chunks alone are no reason to merge: an operator may have just split them by hand.

use shardgate_config_store::catalog::Chunk;
use shardgate_protocol::KeyRange;

/// A chunk, and what has been seen of it.
pub(super) struct Piece<'a> {
    pub chunk: &'a Chunk,
    pub bytes: u64,
    /// The most that it has been seen to hold.
    pub peak: u64,
    /// Its bounds have stood for a long time.
    pub is_old: bool,
    /// Its lower bound must stay, as a zone's does.
    pub stands_apart: bool,
}

/// The ranges to merge, with the greatest peak in each. `pieces` are a collection's chunks, in order.
pub(super) fn plan(pieces: &[Piece<'_>], chunk_bytes: u64) -> Vec<(KeyRange, u64)> {
    let mut bytes = None;
    let groups = pieces.chunk_by(|before, next| {
        let together = bytes.unwrap_or(before.bytes) + next.bytes;
        let joins =
            before.chunk.owner == next.chunk.owner && !next.stands_apart && together <= chunk_bytes / 4;
        bytes = joins.then_some(together);
        joins
    });
    let has_shrunk = |piece: &Piece<'_>| piece.peak > chunk_bytes / 8 && piece.bytes <= piece.peak / 2;
    let merged = groups.filter(|group| {
        group.len() > 1 && (group.iter().any(has_shrunk) || group.iter().all(|piece| piece.is_old))
    });
    let describe = |group: &[Piece<'_>]| {
        let range = KeyRange {
            min: group[0].chunk.range.min.clone(),
            max: group[group.len() - 1].chunk.range.max.clone(),
        };
        (range, group.iter().map(|piece| piece.peak).max().unwrap_or(0))
    };
    merged.map(describe).collect()
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Key, doc};

    use super::*;

    /// Each chunk is `(owner, bytes, peak)`, and a chunk's size is 100.
    fn merged(chunks: &[(&str, u64, u64)], edit: impl Fn(usize, &mut Piece<'_>)) -> Vec<(i64, i64)> {
        let key = |at: usize| Key::from(doc! { "k" => at });
        let chunk = |(at, (owner, ..)): (usize, &(&str, u64, u64))| Chunk {
            range: KeyRange { min: key(at), max: key(at + 1) },
            owner: (*owner).into(),
            jumbo: false,
            version: 0,
        };
        let listed = Vec::from_iter(chunks.iter().enumerate().map(chunk));
        let piece =
            |(chunk, &(_, bytes, peak))| Piece { chunk, bytes, peak, is_old: false, stands_apart: false };
        let mut pieces = Vec::from_iter(listed.iter().zip(chunks).map(piece));
        pieces.iter_mut().enumerate().for_each(|(at, piece)| edit(at, piece));
        let number = |key: &Key| key.doc().get_i64("k").unwrap();
        plan(&pieces, 100).iter().map(|(range, _)| (number(&range.min), number(&range.max))).collect()
    }

    #[test]
    fn shrunken_neighbours_merge_up_to_a_quarter_of_the_size() {
        let chunks = [("a", 10, 50), ("a", 10, 50), ("a", 10, 50), ("a", 5, 50), ("b", 0, 50), ("b", 50, 50)];
        assert_eq!(merged(&chunks, |_, _| ()), [(0, 2), (2, 4)]);
    }

    #[test]
    fn chunks_split_by_hand_stay_until_they_are_old() {
        let chunks = [("a", 0, 0), ("a", 0, 3), ("a", 3, 3)];
        assert_eq!(merged(&chunks, |_, _| ()), []);
        assert_eq!(merged(&chunks, |_, piece| piece.is_old = true), [(0, 3)]);
    }

    #[test]
    fn a_zone_bound_is_kept() {
        let chunks = [("a", 0, 50); 4];
        assert_eq!(merged(&chunks, |at, piece| piece.stands_apart = at == 2), [(0, 2), (2, 4)]);
    }
}
