//! The key service that the process which reads a file talks to. It passes on the requests that the keyring permits.

use std::{
    io,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use spokesync_proto::sops::{
    Locked, Unlocked,
    key_service_client::KeyServiceClient,
    key_service_server::{KeyService, KeyServiceServer},
    master_key::Kind,
};
use spokesync_runtime::abbreviate;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    Request, Response, Status,
    transport::{Channel, Server},
};

use super::keyring::Keyring;

/// The most master keys that are tried for one file.
const MAX_KEYS: usize = 200;

#[derive(Clone)]
pub struct Gate {
    keyring: Keyring,
    holder: KeyServiceClient<Channel>,
    attempts: Arc<Mutex<Attempts>>,
}

#[derive(Default)]
struct Attempts {
    /// Each master key that has not opened the file, with the cause if it is more than a missing key.
    failures: Vec<String>,
    has_asked_a_server: bool,
}

fn title(key: &Kind) -> String {
    let title = match key {
        Kind::Age(key) => key.recipient.clone(),
        Kind::Pgp(key) => format!("PGP key {}", key.fingerprint),
        Kind::Aws(key) => key.arn.clone(),
        Kind::Google(key) => key.resource.clone(),
        Kind::Azure(key) => format!("{} in {}", key.name, key.vault_url),
        Kind::Vault(key) => format!("{} in {}", key.name, key.address),
    };
    abbreviate(&title, 120)
}

impl Gate {
    pub fn new(keyring: Keyring, holder: KeyServiceClient<Channel>) -> Self {
        Self { keyring, holder, attempts: Arc::default() }
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Listens on `socket` at once. The returned future answers the requests.
    pub fn serve(
        &self,
        socket: &Path,
    ) -> io::Result<impl Future<Output = Result<(), tonic::transport::Error>> + use<>> {
        let incoming = UnixListenerStream::new(UnixListener::bind(socket)?);
        Ok(Server::builder().serve_with_incoming(KeyServiceServer::new(self.clone()), incoming))
    }

    pub fn has_asked_a_server(&self) -> bool {
        self.attempts().has_asked_a_server
    }

    /// Why the file could not be opened.
    pub fn explain(&self) -> String {
        let failures = self.attempts().failures.join(", ");
        format!("no key in Secret {} opens it; it is encrypted for {failures}", self.keyring.secret)
    }

    async fn pass_on(&self, locked: Locked) -> Result<Response<Unlocked>, String> {
        let key = locked.key.as_ref().and_then(|key| key.kind.clone());
        let key = key.ok_or("a type of key that is not supported")?;
        self.keyring.permit(&key).map_err(|why| format!("{} ({why})", title(&key)))?;
        let is_remote = !matches!(key, Kind::Age(_) | Kind::Pgp(_));
        self.attempts().has_asked_a_server |= is_remote;
        self.holder.clone().decrypt(locked).await.map_err(|status| {
            if is_remote {
                format!("{} ({})", title(&key), abbreviate(status.message(), 300))
            } else {
                title(&key)
            }
        })
    }
}

#[tonic::async_trait]
impl KeyService for Gate {
    async fn decrypt(&self, request: Request<Locked>) -> Result<Response<Unlocked>, Status> {
        if self.attempts().failures.len() >= MAX_KEYS {
            return Err(Status::resource_exhausted("too many keys"));
        }
        self.pass_on(request.into_inner()).await.map_err(|failure| {
            self.attempts().failures.push(failure);
            Status::permission_denied("not with this key")
        })
    }
}
