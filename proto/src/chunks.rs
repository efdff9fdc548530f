//! Messages of any size as a series of small chunks, so that the hub can pass them on with little memory.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;

use crate::{ProtocolError, wire::Chunk};

const CHUNK_BYTES: usize = 32 * 1024;
/// The largest message that either end of an `Inspect` connection accepts.
pub const MAX_CHUNK_BYTES: usize = 2 * CHUNK_BYTES;
/// The most bytes that a varint takes.
const LONGEST_PREFIX: usize = 10;

/// Splits bytes into chunks, without copying them.
pub fn split(mut bytes: Bytes) -> impl Iterator<Item = Chunk> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| Chunk { data: bytes.split_to(bytes.len().min(CHUNK_BYTES)) })
    })
}

/// The chunks that carry these messages.
pub fn of<M: Message>(messages: &[M]) -> impl Iterator<Item = Chunk> + use<M> {
    let mut bytes = Vec::new();
    for message in messages {
        bytes.append(&mut message.encode_length_delimited_to_vec());
    }
    split(bytes.into())
}

/// Puts messages together again from the chunks that `of` has made.
pub struct Assembler {
    buffer: BytesMut,
    max_bytes: usize,
}

impl Assembler {
    /// `max_bytes` is the size limit of one message.
    pub fn new(max_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), max_bytes }
    }

    pub fn push(&mut self, data: &[u8]) {
        self.buffer.extend_from_slice(data);
    }

    /// The next message, once all of it has come.
    pub fn pop<M: Message + Default>(&mut self) -> Result<Option<M>, ProtocolError> {
        let mut rest = &self.buffer[..];
        let length = match prost::decode_length_delimiter(&mut rest) {
            Ok(length) if length > self.max_bytes => {
                return Err(ProtocolError::TooLarge(self.max_bytes >> 20));
            }
            Ok(length) if length <= rest.len() => length,
            Err(_) if self.buffer.len() >= LONGEST_PREFIX => return Err(ProtocolError::Malformed("chunk")),
            _ => return Ok(None),
        };
        self.buffer.advance(self.buffer.len() - rest.len());
        let message = M::decode(self.buffer.split_to(length).freeze());
        message.map(Some).map_err(|_| ProtocolError::Malformed("chunk"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_whole_however_their_bytes_are_cut() {
        let sent = [0, 1, 127, 128, 3 * CHUNK_BYTES].map(|length| Chunk { data: vec![7; length].into() });
        let bytes = Vec::from_iter(of(&sent).flat_map(|chunk| chunk.data));
        for cut in [1, 2, 129, CHUNK_BYTES] {
            let mut assembler = Assembler::new(1 << 20);
            let mut received = Vec::<Chunk>::new();
            for part in bytes.chunks(cut) {
                assembler.push(part);
                received.extend(std::iter::from_fn(|| assembler.pop().unwrap()));
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn a_message_past_the_limit_is_refused_before_it_has_come() {
        let mut assembler = Assembler::new(1 << 20);
        assembler.push(&of(&[Chunk { data: vec![0; 2 << 20].into() }]).next().unwrap().data);
        assert_eq!(assembler.pop::<Chunk>(), Err(ProtocolError::TooLarge(1)));
        let mut assembler = Assembler::new(1 << 20);
        assembler.push(&[0xff; 11]);
        assert_eq!(assembler.pop::<Chunk>(), Err(ProtocolError::Malformed("chunk")));
    }
}
