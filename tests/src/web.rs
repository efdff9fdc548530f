//! A small web server on loopback: a folder's files, and git's own HTTP backend for the repositories in it.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use spokesync_proto::Digest;

use crate::git::git;

/// A CA, and a certificate from it that serves for 127.0.0.1 and for a client. All in PEM.
#[derive(Clone)]
pub struct Tls {
    pub authority: String,
    pub certificate: String,
    pub key: String,
    pub wants_client: bool,
}

impl Tls {
    pub fn new(wants_client: bool) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "lab CA");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &issuer).unwrap();
        Self {
            authority: issuer.pem(),
            certificate: certificate.pem(),
            key: key.serialize_pem(),
            wants_client,
        }
    }

    pub(crate) fn config(&self) -> Arc<ServerConfig> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        let der = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        roots.add(der(&self.authority)).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients =
            if self.wants_client { clients } else { clients.allow_unauthenticated() }.build().unwrap();
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        builder
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![der(&self.certificate)], key)
            .unwrap()
            .into()
    }
}

pub struct Web {
    pub url: String,
    address: SocketAddr,
    site: Arc<Site>,
}

struct Site {
    folder: PathBuf,
    authorization: Option<String>,
    log: Mutex<Vec<String>>,
    posts: Mutex<Vec<String>>,
    last_authorization: Mutex<String>,
    delay: Mutex<Duration>,
    has_ended: AtomicBool,
}

impl Web {
    /// `authorization` is the header that it insists on.
    pub fn start(folder: &Path, tls: Option<&Tls>, authorization: Option<&str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let config = tls.map(Tls::config);
        let site = Arc::new(Site {
            folder: folder.into(),
            authorization: authorization.map(String::from),
            log: Mutex::default(),
            posts: Mutex::default(),
            last_authorization: Mutex::default(),
            delay: Mutex::default(),
            has_ended: false.into(),
        });
        let own = site.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !own.has_ended.load(Ordering::Relaxed))
            {
                let site = own.clone();
                let config = config.clone();
                thread::spawn(move || match config {
                    Some(config) => {
                        site.answer(StreamOwned::new(ServerConnection::new(config).unwrap(), socket))
                    }
                    None => site.answer(socket),
                });
            }
        });
        Self { url: format!("{}://{address}", if tls.is_some() { "https" } else { "http" }), address, site }
    }

    /// The `Authorization` header of the last request.
    pub fn last_authorization(&self) -> String {
        self.site.last_authorization.lock().unwrap().clone()
    }

    /// Each answer from now on takes this long.
    pub fn slow_down(&self, delay: Duration) {
        *self.site.delay.lock().unwrap() = delay;
    }

    /// The body of each POST to a file that exists.
    pub fn posts(&self) -> Vec<String> {
        self.site.posts.lock().unwrap().clone()
    }

    /// Each request so far, as its path and the status of its answer.
    pub fn log(&self) -> Vec<String> {
        self.site.log.lock().unwrap().clone()
    }
}

impl Drop for Web {
    fn drop(&mut self) {
        self.site.has_ended.store(true, Ordering::Relaxed);
        let _ = TcpStream::connect(self.address);
    }
}

impl Site {
    fn answer(&self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let head: Vec<_> = (&mut stream)
            .lines()
            .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
            .take(100)
            .collect::<Result<_, _>>()?;
        let headers = BTreeMap::from_iter(
            head.iter()
                .filter_map(|line| line.split_once(": "))
                .map(|(name, value)| (name.to_lowercase(), value)),
        );
        let [method, target, _] =
            Vec::from_iter(head.first().into_iter().flat_map(|line| line.split(' ')))[..]
        else {
            return Ok(());
        };
        let header = |name: &str| headers.get(name).copied().unwrap_or_default();
        let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
        stream.read_exact(&mut body)?;
        *self.last_authorization.lock().unwrap() = header("authorization").into();
        let delay = *self.delay.lock().unwrap();
        thread::sleep(delay);
        let (path, query) = target.split_once('?').unwrap_or((target, ""));

        let (status, more, content) = if self
            .authorization
            .as_deref()
            .is_some_and(|wanted| wanted != header("authorization"))
        {
            ("401".into(), "WWW-Authenticate: Basic realm=\"lab\"".into(), Vec::new())
        } else if path.ends_with("/info/refs") || path.ends_with("/git-upload-pack") {
            let mut backend = git(&self.folder);
            backend.arg("http-backend").env("GIT_PROJECT_ROOT", &self.folder).env("GIT_HTTP_EXPORT_ALL", "1");
            backend.envs([
                ("REQUEST_METHOD", method),
                ("PATH_INFO", path),
                ("QUERY_STRING", query),
                ("CONTENT_TYPE", header("content-type")),
            ]);
            backend.envs([
                ("GIT_PROTOCOL", header("git-protocol")),
                ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ]);
            let mut child =
                backend.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
            child.stdin.take().unwrap().write_all(&body)?;
            let mut output = child.wait_with_output()?.stdout;
            let content =
                output.split_off(output.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
            let more = String::from_utf8(output).unwrap().trim_end().to_owned();
            (more.split_once("Status: ").map_or("200", |(_, rest)| &rest[..3]).to_owned(), more, content)
        } else {
            match fs::read(self.folder.join(&path[1..]))
                .map(|content| (format!("\"{}\"", Digest::of(&content)), content))
            {
                Ok((tag, _)) if tag == header("if-none-match") => {
                    ("304".into(), format!("ETag: {tag}"), Vec::new())
                }
                Ok((tag, content)) => {
                    if method == "POST" {
                        self.posts.lock().unwrap().push(String::from_utf8_lossy(&body).into());
                    }
                    ("200".into(), format!("ETag: {tag}"), content)
                }
                Err(_) => ("404".into(), "Content-Type: text/plain".into(), Vec::new()),
            }
        };
        let is_download = body.windows(13).any(|bytes| bytes == b"command=fetch");
        self.log.lock().unwrap().push(format!("{path} {status}{}", if is_download { " pack" } else { "" }));
        let head = format!(
            "HTTP/1.1 {status} Lab\r\nConnection: close\r\nContent-Length: {}\r\n{more}\r\n\r\n",
            content.len()
        );
        stream.get_mut().write_all(&[head.as_bytes(), &content].concat())?;
        stream.get_mut().flush()
    }
}
