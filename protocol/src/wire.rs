//! Messages: OP_MSG, OP_COMPRESSED, and the OP_QUERY that some drivers open with.
//!
//! Parsing shares the frame's buffer and checks framing only; [`Command::validate`] checks the BSON.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::raw::{find_nul, read_i32, read_length};
use crate::{Code, Compressor, Doc, Document, Error, MAX_MESSAGE_BYTES, Result};

pub const HEADER_BYTES: usize = 16;

const OP_REPLY: i32 = 1;
const OP_QUERY: i32 = 2004;
const OP_COMPRESSED: i32 = 2012;
const OP_MSG: i32 = 2013;

const CHECKSUM: u32 = 1;
const MORE_TO_COME: u32 = 1 << 1;
const EXHAUST_ALLOWED: u32 = 1 << 16;
/// A receiver must refuse a message with any of these bits that it doesn't know.
const REQUIRED_FLAGS: u32 = 0xffff;

/// The most document sequences in one message; `bulkWrite` has two.
const MAX_SEQUENCES: usize = 8;

/// Everything about a message but its content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub id: i32,
    pub response_to: i32,
    /// On a request: send no reply. On a reply: another follows.
    pub more_to_come: bool,
    pub exhaust_allowed: bool,
    pub checksum: bool,
    pub compressor: Option<Compressor>,
    /// Read from an OP_QUERY, or to be written as an OP_REPLY.
    pub legacy: bool,
}

impl Envelope {
    /// The envelope that answers this one in the same form.
    pub fn reply(self, id: i32) -> Envelope {
        Envelope { id, response_to: self.id, more_to_come: false, exhaust_allowed: false, ..self }
    }
}

/// A command or a reply: its body, and the arrays that travel beside it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Command {
    pub body: Document,
    pub sequences: Vec<Sequence>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequence {
    pub name: String,
    pub documents: Vec<Document>,
}

impl From<Document> for Command {
    fn from(body: Document) -> Command {
        Command { body, sequences: Vec::new() }
    }
}

impl Command {
    pub fn with_sequence(mut self, name: &str, documents: Vec<Document>) -> Command {
        self.sequences.push(Sequence { name: name.into(), documents });
        self
    }

    /// The name of the body's first element.
    pub fn name(&self) -> &str {
        self.body.doc().first().map_or("", |element| element.key())
    }

    /// The documents under `name`, whether they came as a sequence or as an array in the body.
    pub fn documents(&self, name: &str) -> Result<Vec<Document>> {
        let field = || format!("BSON field '{}.{name}'", self.name());
        let mismatch = || Error::new(Code::TYPE_MISMATCH, format!("{} must be an array of objects", field()));
        match (self.sequences.iter().find(|sequence| sequence.name == name), self.body.get(name)) {
            (Some(sequence), None) => Ok(sequence.documents.clone()),
            (None, Some(inline)) => (inline.as_array().ok_or_else(mismatch)?.values())
                .map(|item| item.as_doc().map(|doc| self.body.share(doc)).ok_or_else(mismatch))
                .collect(),
            (Some(_), Some(_)) => Err(Error::new(Code(40413), format!("{} is a duplicate field", field()))),
            (None, None) => {
                Err(Error::new(Code(40414), format!("{} is missing but a required field", field())))
            }
        }
    }

    /// The body with each sequence as an array in it.
    pub fn inlined(&self) -> Document {
        self.sequences.iter().fold(self.body.clone(), |body, seq| body.with(&seq.name, &seq.documents))
    }

    pub fn validate(&self) -> Result<()> {
        self.all_documents().try_for_each(|document| document.doc().validate())
    }

    /// The bytes of all its documents.
    pub fn size(&self) -> usize {
        self.all_documents().map(|document| document.as_bytes().len()).sum()
    }

    fn all_documents(&self) -> impl Iterator<Item = &Document> {
        std::iter::once(&self.body).chain(self.sequences.iter().flat_map(|sequence| &sequence.documents))
    }
}

/// The length of the message that starts `buffer`, once four bytes of it have arrived.
pub fn frame_length(buffer: &[u8]) -> Result<Option<usize>> {
    let Some(length) = read_i32(buffer) else { return Ok(None) };
    match usize::try_from(length) {
        Ok(length @ HEADER_BYTES..=MAX_MESSAGE_BYTES) => Ok(Some(length)),
        _ => Err(malformed(format!(
            "its length, {length}, is not between {HEADER_BYTES} and {MAX_MESSAGE_BYTES}"
        ))),
    }
}

/// The size that [`parse`] will hold for `frame`: more than its length if it is compressed.
pub fn expanded_length(frame: &[u8]) -> usize {
    match (frame.get(12..).and_then(read_i32), frame.get(20..).and_then(read_length)) {
        (Some(OP_COMPRESSED), Some(size)) => HEADER_BYTES + size,
        _ => frame.len(),
    }
}

/// Enough of the envelope of a message that won't be parsed to refuse it.
pub fn peek_envelope(start: &[u8]) -> Envelope {
    let word = |at: usize| start.get(at..).and_then(read_i32).unwrap_or_default();
    let more_to_come = word(12) == OP_MSG && word(16) as u32 & MORE_TO_COME != 0;
    Envelope { id: word(4), more_to_come, legacy: word(12) == OP_QUERY, ..Envelope::default() }
}

/// Reads one whole message. After an error the connection can't be trusted and must close.
pub fn parse(frame: Bytes) -> Result<(Envelope, Command)> {
    let word = |at: usize| frame.get(at..).and_then(read_i32).ok_or_else(truncated);
    let mut envelope = Envelope { id: word(4)?, response_to: word(8)?, ..Envelope::default() };
    let (mut opcode, mut frame) = (word(12)?, frame.clone());
    if opcode == OP_COMPRESSED {
        let compressor = frame.get(24).ok_or_else(truncated)?;
        let compressor = Compressor::from_id(*compressor).ok_or_else(|| malformed("unknown compressor"))?;
        (opcode, envelope.compressor) = (word(16)?, Some(compressor));
        frame = expand(&frame, opcode, compressor)?;
    }
    let command = match opcode {
        OP_MSG => parse_msg(frame, &mut envelope)?,
        OP_QUERY => {
            envelope.legacy = true;
            parse_query(frame)?
        }
        other => return Err(malformed(format!("opcode {other} is not supported"))),
    };
    Ok((envelope, command))
}

fn expand(frame: &[u8], opcode: i32, compressor: Compressor) -> Result<Bytes> {
    let length = expanded_length(frame);
    if length > MAX_MESSAGE_BYTES {
        return Err(malformed(format!("it expands past {MAX_MESSAGE_BYTES} bytes")));
    }
    // A checksum covers the header that the message had before it was compressed.
    let mut plain = vec![0; length];
    plain[..4].copy_from_slice(&(length as i32).to_le_bytes());
    plain[4..12].copy_from_slice(&frame[4..12]);
    plain[12..16].copy_from_slice(&opcode.to_le_bytes());
    compressor.expand(&frame[25..], &mut plain[HEADER_BYTES..])?;
    Ok(plain.into())
}

fn parse_msg(mut frame: Bytes, envelope: &mut Envelope) -> Result<Command> {
    let flags = read_i32(&frame[HEADER_BYTES..]).ok_or_else(truncated)? as u32;
    if flags & REQUIRED_FLAGS & !(CHECKSUM | MORE_TO_COME) != 0 {
        return Err(malformed("it sets an unknown required flag"));
    }
    envelope.more_to_come = flags & MORE_TO_COME != 0;
    envelope.exhaust_allowed = flags & EXHAUST_ALLOWED != 0;
    envelope.checksum = flags & CHECKSUM != 0;
    if envelope.checksum {
        let sum = frame.split_off(frame.len() - 4);
        if crc32c::crc32c(&frame).to_le_bytes() != sum[..] {
            return Err(malformed("its checksum does not match"));
        }
    }
    take(&mut frame, HEADER_BYTES + 4)?;
    let (mut body, mut sequences) = (None, Vec::<Sequence>::new());
    while !frame.is_empty() {
        match take(&mut frame, 1)?[0] {
            0 if body.is_none() => body = Some(take_document(&mut frame)?),
            1 if sequences.len() < MAX_SEQUENCES => {
                let sequence = take_sequence(&mut frame)?;
                if sequences.iter().any(|earlier| earlier.name == sequence.name) {
                    return Err(malformed("two document sequences have one name"));
                }
                sequences.push(sequence);
            }
            _ => return Err(malformed("it has an unknown section, or too many")),
        }
    }
    Ok(Command { body: body.ok_or_else(|| malformed("it has no body"))?, sequences })
}

fn take_sequence(frame: &mut Bytes) -> Result<Sequence> {
    let length = read_length(frame).ok_or_else(truncated)?;
    let mut section = take(frame, length)?;
    take(&mut section, 4)?;
    let name = take_name(&mut section)?;
    let mut documents = Vec::new();
    while !section.is_empty() {
        // One past the batch limit still earns an error reply; far past it, a handle per empty
        // document would cost several times the message's size.
        if documents.len() == 2 * crate::MAX_WRITE_BATCH {
            return Err(malformed("a document sequence is far longer than a batch may be"));
        }
        documents.push(take_document(&mut section)?);
    }
    Ok(Sequence { name, documents })
}

fn parse_query(mut frame: Bytes) -> Result<Command> {
    take(&mut frame, HEADER_BYTES + 4)?;
    let namespace = take_name(&mut frame)?;
    take(&mut frame, 8)?;
    let query = take_document(&mut frame)?;
    let db =
        namespace.strip_suffix(".$cmd").ok_or_else(|| malformed("OP_QUERY is only for the handshake"))?;
    let wrapped = query.doc().first().filter(|first| matches!(first.key(), "$query" | "query"));
    let body: Doc<'_> = wrapped.and_then(|first| first.value.as_doc()).unwrap_or(query.doc());
    Ok(body.with("$db", db).into())
}

fn take(frame: &mut Bytes, length: usize) -> Result<Bytes> {
    if length <= frame.len() { Ok(frame.split_to(length)) } else { Err(truncated()) }
}

fn take_document(frame: &mut Bytes) -> Result<Document> {
    let length = read_length(frame).ok_or_else(truncated)?;
    Document::from_bytes(take(frame, length)?)
}

fn take_name(frame: &mut Bytes) -> Result<String> {
    let name = frame.split_to(find_nul(frame).ok_or_else(truncated)? + 1);
    String::from_utf8(name[..name.len() - 1].to_vec()).map_err(|_| malformed("a name is not UTF-8"))
}

fn truncated() -> Error {
    malformed("it ends too soon")
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(Code::PROTOCOL_ERROR, format!("malformed message: {why}"))
}

/// Appends one message to `out`.
pub fn encode(envelope: Envelope, command: &Command, out: &mut BytesMut) {
    let start = out.len();
    out.reserve(command.size() + 64);
    let opcode = if envelope.legacy { OP_REPLY } else { OP_MSG };
    for word in [0, envelope.id, envelope.response_to, opcode] {
        out.put_i32_le(word);
    }
    if envelope.legacy {
        // Flags, cursor id and starting position, then the count of documents.
        out.put_bytes(0, 16);
        out.put_i32_le(1);
        out.put_slice(command.body.as_bytes());
        set_length(out, start, 0);
    } else {
        encode_sections(envelope, command, out);
        set_length(out, start, if envelope.checksum { 4 } else { 0 });
        if envelope.checksum {
            out.put_u32_le(crc32c::crc32c(&out[start..]));
        }
    }
    let Some(compressor) = envelope.compressor else { return };
    let plain = &out[start + HEADER_BYTES..];
    // A peer accepts a plain message at any time.
    let Ok(packed) = compressor.compress(plain) else { return };
    let size = plain.len() as i32;
    out.truncate(start + 12);
    for word in [OP_COMPRESSED, opcode, size] {
        out.put_i32_le(word);
    }
    out.put_u8(compressor as u8);
    out.put_slice(&packed);
    set_length(out, start, 0);
}

/// One message with only a body, which isn't copied unless the envelope needs that.
pub fn encode_shared(envelope: Envelope, body: Document) -> impl Buf {
    let mut head = BytesMut::new();
    if envelope.checksum || envelope.compressor.is_some() {
        encode(envelope, &body.into(), &mut head);
        return head.chain(Bytes::new());
    }
    let empty = Command::default();
    encode(envelope, &empty, &mut head);
    head.truncate(head.len() - empty.size());
    set_length(&mut head, 0, body.as_bytes().len());
    head.chain(body.into_bytes())
}

fn encode_sections(envelope: Envelope, command: &Command, out: &mut BytesMut) {
    out.put_u32_le(
        u32::from(envelope.checksum) * CHECKSUM
            + u32::from(envelope.more_to_come) * MORE_TO_COME
            + u32::from(envelope.exhaust_allowed) * EXHAUST_ALLOWED,
    );
    out.put_u8(0);
    out.put_slice(command.body.as_bytes());
    for sequence in &command.sequences {
        out.put_u8(1);
        let start = out.len();
        out.put_i32_le(0);
        out.put_slice(sequence.name.as_bytes());
        out.put_u8(0);
        for document in &sequence.documents {
            out.put_slice(document.as_bytes());
        }
        set_length(out, start, 0);
    }
}

fn set_length(out: &mut BytesMut, start: usize, to_come: usize) {
    let length = (out.len() - start + to_come) as i32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}
