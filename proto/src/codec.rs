//! A protobuf codec with small buffers. With tonic's default sizes, each stream would keep up to 70 KiB.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::frames::FRAME_BYTES;

#[derive(Default)]
pub struct SmallBuffers<Out, In>(PhantomData<(Out, In)>);

fn settings() -> BufferSettings {
    BufferSettings::new(1024, FRAME_BYTES)
}

impl<Out: Message + 'static, In: Message + Default + 'static> Codec for SmallBuffers<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = ProstEncoder<Out>;
    type Decoder = ProstDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(settings())
    }
}
