//! Any bytes are an error or a message, and a message survives being written and read again.

#![no_main]

use bytes::{Bytes, BytesMut};
use libfuzzer_sys::fuzz_target;
use shardgate_protocol::wire::{self, Envelope};

const OPCODES: [i32; 3] = [2013, 2004, 2012];

fuzz_target!(|data: &[u8]| {
    let _ = (wire::frame_length(data), wire::expanded_length(data), wire::peek_envelope(data));
    read(data.to_vec());

    // With a true header, more inputs reach the sections.
    let Some((&choice, rest)) = data.split_first() else { return };
    let header =
        [(wire::HEADER_BYTES + rest.len()) as i32, 1, 0, OPCODES[usize::from(choice) % OPCODES.len()]];
    read(header.iter().flat_map(|word| word.to_le_bytes()).chain(rest.iter().copied()).collect());
});

fn read(frame: Vec<u8>) {
    // Clearing a buffer of many megabytes for each input would take most of the run.
    if (1 << 20..=shardgate_protocol::MAX_MESSAGE_BYTES).contains(&wire::expanded_length(&frame)) {
        return;
    }
    let Ok((envelope, command)) = wire::parse(Bytes::from(frame)) else { return };
    let _ = (command.name(), command.documents("documents"), command.inlined());
    if command.validate().is_err() {
        return;
    }
    let envelope = Envelope { legacy: false, ..envelope };
    let mut written = BytesMut::new();
    wire::encode(envelope, &command, &mut written);
    assert_eq!(wire::frame_length(&written), Ok(Some(written.len())));
    assert_eq!(wire::parse(written.freeze()), Ok((envelope, command)));
}
