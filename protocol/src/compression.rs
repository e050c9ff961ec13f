//! The compressors of OP_COMPRESSED.

use std::io::{Read, Write};

use crate::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Compressor {
    Noop = 0,
    Snappy = 1,
    Zlib = 2,
    Zstd = 3,
}

impl Compressor {
    /// Reads a name from a handshake's `compression` list.
    pub fn from_name(name: &str) -> Option<Compressor> {
        match name {
            "snappy" => Some(Compressor::Snappy),
            "zlib" => Some(Compressor::Zlib),
            "zstd" => Some(Compressor::Zstd),
            _ => None,
        }
    }

    pub(crate) fn from_id(id: u8) -> Option<Compressor> {
        [Compressor::Noop, Compressor::Snappy, Compressor::Zlib, Compressor::Zstd]
            .get(usize::from(id))
            .copied()
    }

    pub(crate) fn compress(self, plain: &[u8]) -> std::io::Result<Vec<u8>> {
        match self {
            Compressor::Noop => Ok(plain.to_vec()),
            Compressor::Snappy => Ok(snap::raw::Encoder::new().compress_vec(plain)?),
            Compressor::Zlib => {
                let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(plain)?;
                encoder.finish()
            }
            Compressor::Zstd => zstd::bulk::compress(plain, 1),
        }
    }

    /// Fills `plain` exactly, so that a message can never expand past the size that it declared.
    pub(crate) fn expand(self, packed: &[u8], plain: &mut [u8]) -> Result<()> {
        let fills = |mut reader: Box<dyn Read + '_>, plain: &mut [u8]| {
            reader.read_exact(plain).is_ok() && reader.read(&mut [0]).is_ok_and(|more| more == 0)
        };
        let size = plain.len();
        let exact = match self {
            Compressor::Noop => fills(Box::new(packed), plain),
            Compressor::Zlib => fills(Box::new(flate2::bufread::ZlibDecoder::new(packed)), plain),
            Compressor::Snappy => {
                snap::raw::Decoder::new().decompress(packed, plain).is_ok_and(|n| n == size)
            }
            Compressor::Zstd => zstd::bulk::decompress_to_buffer(packed, plain).is_ok_and(|n| n == size),
        };
        if exact {
            Ok(())
        } else {
            Err(Error::new(
                Code::PROTOCOL_ERROR,
                "a compressed message does not expand to the size it declares",
            ))
        }
    }
}
