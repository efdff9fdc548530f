//! What a release has stored and said, as its own programs left it. See `tests/releases/README.md`.

mod record;
mod tap;

use std::{
    fs,
    path::{Path, PathBuf},
};

use flate2::read::GzDecoder;
use prost::Message;
pub use record::record;
use serde_json::Value;
use spokesync_agent::link::{Identity, StoredIdentity};

use crate::{Api, Lab, Repository, Web, etcd::Contents, repository};

pub const NAMESPACE: &str = "spokesync-system";
pub const CLUSTER: &str = "oslo";
/// Stands in the stored Source for the git server, whose port differs each time.
const GIT_SERVER: &str = "http://git.invalid";

pub struct Recording {
    pub folder: PathBuf,
}

/// Serves the folder `repository` of a recording.
fn serve_git(recording: &Path, scratch: &Path) -> Web {
    let repository = Repository::create(scratch.join("repo"));
    let mut copy = std::process::Command::new("cp");
    crate::run(copy.arg("-R").arg(recording.join("repository/.")).arg(&repository.folder)).unwrap();
    repository.commit(&[]);
    Web::start(scratch, None, None)
}

fn move_git_server(contents: &mut Contents, from: &str, to: &str) {
    for (_, source) in contents.0.iter_mut().filter(|(key, _)| key.contains("/spokesync.io/sources/")) {
        *source = String::from_utf8_lossy(source).replace(from, to).into_bytes();
    }
}

/// The one that the agent on this cluster has stored.
pub fn identity(cluster: &Api) -> Identity {
    let template = r#"--output=go-template={{index .data "record.json" | base64decode}}"#;
    let record = cluster.on(&format!("secrets/{NAMESPACE}/spokesync-agent-identity"), "get", &[template]);
    serde_json::from_str::<StoredIdentity>(&record).unwrap().identity.unwrap()
}

impl Recording {
    pub fn of(release: &str) -> Self {
        Self { folder: repository().join("tests/releases").join(release) }
    }

    /// Starts API servers with what was stored on the hub and on the cluster, and the git server in `scratch`.
    pub fn restore(&self, scratch: &Path) -> (Lab, Web) {
        let file = fs::File::open(self.folder.join("etcd.json.gz")).unwrap();
        let mut contents =
            Contents::from_json(&serde_json::from_reader::<_, Value>(GzDecoder::new(file)).unwrap());
        let web = serve_git(&self.folder, scratch);
        move_git_server(&mut contents, GIT_SERVER, &web.url);
        (Lab::start_on("kube-apiserver", &[CLUSTER], &contents), web)
    }

    /// The messages that one end has sent on one stream.
    pub fn frames<M: Message + Default>(&self, name: &str) -> Vec<M> {
        let bytes = fs::read(self.folder.join(format!("{name}.grpc"))).unwrap();
        let mut rest = &bytes[..];
        let mut frames = Vec::new();
        while let [_is_compressed, a, b, c, d, more @ ..] = rest {
            let (message, more) = more.split_at(u32::from_be_bytes([*a, *b, *c, *d]) as usize);
            frames.push(M::decode(message).unwrap());
            rest = more;
        }
        frames
    }
}
