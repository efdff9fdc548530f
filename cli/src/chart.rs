//! `chart`: packages one of the charts that are built into this program.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Context;
use flate2::{Compression, write::GzEncoder};
use spokesync_hub::charts::{AGENT_CHART, ChartFiles, HUB_CHART};
use tempfile::NamedTempFile;

use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  helm install spokesync-hub \"$(spokesync chart hub)\" --set mode=store")]
pub struct Chart {
    /// The program that the chart installs
    program: Program,
    /// The folder to write the chart into [default: spokesync in your cache folder]
    #[arg(long, env = "SPOKESYNC_DESTINATION", value_name = "FOLDER")]
    destination: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Program {
    Hub,
    Agent,
}

impl Chart {
    pub fn run(self) -> anyhow::Result<()> {
        let (name, files) = match self.program {
            Program::Hub => ("spokesync-hub", HUB_CHART),
            Program::Agent => ("spokesync-agent", AGENT_CHART),
        };
        let folder = self.destination.or_else(|| Some(dirs::cache_dir()?.join("spokesync")));
        let folder = folder.context("you have no cache folder; give --destination")?;
        let path = folder.join(format!("{name}-{}.tgz", env!("CARGO_PKG_VERSION")));
        let save = || {
            fs::create_dir_all(&folder)?;
            // Several installs may run at once, and none of them may see half a file.
            let mut file = NamedTempFile::new_in(&folder)?;
            file.write_all(&package(name, files)?)?;
            file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            io::Result::Ok(file.persist(&path)?)
        };
        save().with_context(|| format!("cannot write {}", path.display()))?;
        output::print(&format!("{}\n", path.display()))
    }
}

/// The archive that `helm package` would make. It has no timestamps, so the same files give the same bytes.
fn package(name: &str, files: ChartFiles) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, format!("{name}/{path}"), content.as_bytes())?;
    }
    archive.into_inner()?.finish()
}
