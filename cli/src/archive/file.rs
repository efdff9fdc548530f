//! The format of a backup file: two lines of JSON, compressed with gzip. The first line names the format and its
//! version. Gzip's checksum shows whether a file is whole.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use anyhow::{Context, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Item;

/// Every file of gzip starts with this.
pub const MAGIC: &[u8] = b"\x1f\x8b";
const FORMAT: &str = "spokesync-backup";
const VERSION: u32 = 1;
/// The size limit of a backup after decompression. It is more than etcd can hold.
const MAX_BYTES: u64 = 8 << 30;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub created: Timestamp,
    /// The CA's Secret.
    pub authority: Box<RawValue>,
    pub items: Vec<Item>,
}

pub fn write(contents: &Contents, file: impl Write) -> io::Result<()> {
    let mut packed = BufWriter::new(GzEncoder::new(file, Compression::default()));
    serde_json::to_writer(&mut packed, &Header { format: FORMAT.into(), version: VERSION })?;
    writeln!(packed)?;
    serde_json::to_writer(&mut packed, contents)?;
    packed.into_inner()?.finish()?.flush()
}

/// Reads a backup. Errors quote none of it, as the file holds private keys.
pub fn read(file: impl Read) -> anyhow::Result<Contents> {
    let mut unpacked = BufReader::new(GzDecoder::new(file).take(MAX_BYTES));
    let mut line = String::new();
    let header = (&mut unpacked)
        .take(256)
        .read_line(&mut line)
        .ok()
        .and_then(|_| serde_json::from_str::<Header>(&line).ok());
    let Header { version, .. } =
        header.filter(|header| header.format == FORMAT).context("it is not a spokesync backup")?;
    ensure!(
        version == VERSION,
        "it has format version {version}, which this program does not know; upgrade it"
    );
    serde_json::from_reader(unpacked).ok().context("it is cut short or damaged; use another copy of it")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(text: &str) -> Vec<u8> {
        let mut packed = GzEncoder::new(Vec::new(), Compression::default());
        packed.write_all(text.as_bytes()).unwrap();
        packed.finish().unwrap()
    }

    const VERSION_1: &str = r#"{"format":"spokesync-backup","version":1}
{"created":"2026-01-01T00:00:00Z","authority":{"kind":"Secret"},"items":[{"resource":{"group":"","version":"v1","kind":"ConfigMap","plural":"configmaps"},"digest":"00","object":{"metadata":{"name":"a"}}}]}"#;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        let mut written = Vec::new();
        write(&read(&packed(VERSION_1)[..]).unwrap(), &mut written).unwrap();
        assert_eq!(io::read_to_string(GzDecoder::new(&written[..])).unwrap(), VERSION_1);
    }

    #[test]
    fn a_file_that_is_cut_anywhere_or_is_foreign_or_newer_is_refused() {
        let whole = packed(VERSION_1);
        assert!((0..whole.len()).all(|length| read(&whole[..length]).is_err()));
        let error = |bytes: &[u8]| read(bytes).err().unwrap().to_string();
        assert!(error(b"apiVersion: v1").contains("not a spokesync backup"));
        assert!(error(&packed("{}\n")).contains("not a spokesync backup"));
        assert!(error(&packed(&VERSION_1.replace(":1}", ":2}"))).contains("version 2"));
    }
}
