//! Stands in for the one part of a kubelet that serves logs. The API server dials it on loopback.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
};

use rustls::{ServerConnection, StreamOwned};

use crate::{Api, Tls};

type WriteLog = dyn Fn(&str, &mut dyn Write) -> io::Result<()> + Send + Sync;

/// Its Node goes when it is dropped.
pub struct LogServer<'a> {
    api: &'a Api,
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    write_log: Box<WriteLog>,
    readers: AtomicUsize,
    has_ended: AtomicBool,
}

impl<'a> LogServer<'a> {
    /// The name of its Node.
    pub const NODE: &'static str = "logs";

    /// `write_log` is given `NAMESPACE/POD/CONTAINER?OPTIONS`, and the log ends when it returns.
    pub fn start(
        api: &'a Api,
        write_log: impl Fn(&str, &mut dyn Write) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let config = Tls::new(false).config();
        let shared =
            Arc::new(Shared { write_log: Box::new(write_log), readers: 0.into(), has_ended: false.into() });
        let own = shared.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !own.has_ended.load(Ordering::Relaxed))
            {
                let stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
                let shared = own.clone();
                thread::spawn(move || shared.answer(stream));
            }
        });
        let (node, port) = (Self::NODE, address.port());
        api.apply(&format!("{{apiVersion: v1, kind: Node, metadata: {{name: {node}}}}}"));
        api.patch_status(
            &format!("nodes/{node}"),
            &format!(
                "{{addresses: [{{type: InternalIP, address: 127.0.0.1}}], daemonEndpoints: {{kubeletEndpoint: {{Port: {port}}}}}}}"
            ),
        );
        Self { api, address, shared }
    }

    /// How many logs are being read.
    pub fn readers(&self) -> usize {
        self.shared.readers.load(Ordering::Relaxed)
    }
}

impl Shared {
    fn answer(&self, mut stream: StreamOwned<ServerConnection, TcpStream>) -> io::Result<()> {
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()).take(100));
        let target = head.first().and_then(|line| line.split(' ').nth(1)?.strip_prefix("/containerLogs/"));
        let Some(target) = target else { return Ok(()) };
        stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n")?;
        self.readers.fetch_add(1, Ordering::Relaxed);
        let written = (self.write_log)(target, &mut stream);
        self.readers.fetch_sub(1, Ordering::Relaxed);
        stream.conn.send_close_notify();
        written.and(stream.flush())
    }
}

impl Drop for LogServer<'_> {
    fn drop(&mut self) {
        self.shared.has_ended.store(true, Ordering::Relaxed);
        let _ = TcpStream::connect(self.address);
        let _ = self.api.try_kubectl(&["delete", "node", Self::NODE], "");
    }
}
