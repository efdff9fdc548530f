//! Limits how much of the hub one peer may take up, so that a peer that exceeds a limit takes nothing from another. A
//! connection counts against its IP address, as a "stranger", until it shows a certificate. From then on it counts
//! against its cluster, or against the namespace of its viewer.

use std::{
    collections::HashMap,
    io, mem,
    net::IpAddr,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use spokesync_hub_core::queue::RateLimit;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Sleep, sleep, timeout},
};

const STRANGERS_PER_ADDRESS: usize = 128;
const STRANGERS: usize = 4096;
/// The most connections that may wait for a slot of their address. It is large because a fleet behind one load balancer
/// reconnects from one address, and all at once.
const WAITING: usize = 16_384;
/// A waiting connection gives up once no connection from its address has shown a certificate for this long.
const STALL: Duration = Duration::from_secs(2);
/// The most bytes that are read from a connection without a certificate. A handshake and a join need far fewer.
const STRANGER_BYTES: usize = 64 * 1024;
const STRANGER_LIFETIME: Duration = Duration::from_secs(45);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Peer {
    AllStrangers,
    AllWaiting,
    Address(IpAddr),
    Known(Known),
}

/// A peer that has shown a certificate.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Known {
    /// A cluster, identified by its join ID. So a stolen certificate cannot use up the connections of a cluster that has
    /// since joined anew.
    Cluster(String),
    /// A cluster's second connections, which take no room from its stream.
    Answering(String),
    /// The viewers of one namespace.
    Viewers(String),
}

impl Known {
    fn max_connections(&self) -> usize {
        match self {
            Self::Cluster(_) => 32,
            Self::Answering(_) => 8,
            Self::Viewers(_) => 256,
        }
    }
}

#[derive(Clone, Default)]
pub struct ConnectionLimits(Arc<Mutex<HashMap<Peer, Weak<Pool>>>>);

struct Pool {
    permits: Arc<Semaphore>,
    /// How many connections have left this pool by showing a certificate.
    recognised: AtomicUsize,
}

struct Permit {
    pool: Arc<Pool>,
    _taken: OwnedSemaphorePermit,
}

impl Pool {
    fn permit(self: &Arc<Self>) -> Option<Permit> {
        Some(Permit { pool: self.clone(), _taken: self.permits.clone().try_acquire_owned().ok()? })
    }

    async fn wait_for_seat(self: Arc<Self>) -> Option<Permit> {
        let mut turn = pin!(self.permits.clone().acquire_owned());
        loop {
            let before = self.recognised.load(Relaxed);
            match timeout(STALL, &mut turn).await {
                Ok(taken) => return Some(Permit { pool: self.clone(), _taken: taken.ok()? }),
                Err(_) if self.recognised.load(Relaxed) == before => return None,
                Err(_) => {}
            }
        }
    }
}

impl ConnectionLimits {
    fn pool(&self, peer: Peer, permits: usize) -> Arc<Pool> {
        let mut pools = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pools.get(&peer).and_then(Weak::upgrade).unwrap_or_else(|| {
            if pools.len() == pools.capacity() {
                pools.retain(|_, pool| pool.strong_count() > 0);
            }
            let pool = Arc::new(Pool { permits: Semaphore::new(permits).into(), recognised: 0.into() });
            pools.insert(peer, Arc::downgrade(&pool));
            pool
        })
    }

    /// Admits a new connection. Returns `None` if there are too many connections without a certificate, from this
    /// address or in total.
    pub async fn admit(&self, tcp: TcpStream, address: IpAddr) -> Option<LimitedStream> {
        let pool = self.pool(Peer::Address(address), STRANGERS_PER_ADDRESS);
        let permit = match pool.permit() {
            Some(permit) => permit,
            None => {
                let _waiting = self.pool(Peer::AllWaiting, WAITING).permit()?;
                pool.wait_for_seat().await?
            }
        };
        let permits = vec![permit, self.pool(Peer::AllStrangers, STRANGERS).permit()?];
        Some(LimitedStream {
            tcp,
            permits,
            allowance: Some((STRANGER_BYTES, Box::pin(sleep(STRANGER_LIFETIME)))),
        })
    }
}

/// A connection that counts against its peer's limits for as long as it lasts.
pub struct LimitedStream {
    tcp: TcpStream,
    permits: Vec<Permit>,
    /// The bytes and the time that the connection has left. It is `None` once the connection has shown a certificate.
    allowance: Option<(usize, Pin<Box<Sleep>>)>,
}

impl LimitedStream {
    /// Counts the connection against this peer, and lifts the limits for strangers. Returns `None` if the peer has too
    /// many connections.
    pub fn recognise(&mut self, limits: &ConnectionLimits, peer: Known) -> Option<()> {
        let max_connections = peer.max_connections();
        let own_permit = limits.pool(Peer::Known(peer), max_connections).permit()?;
        for permit in mem::replace(&mut self.permits, vec![own_permit]) {
            permit.pool.recognised.fetch_add(1, Relaxed);
        }
        self.allowance = None;
        Some(())
    }

    fn has_overstayed(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        let is_over = self
            .allowance
            .as_mut()
            .is_some_and(|(bytes, end)| *bytes == 0 || end.as_mut().poll(context).is_ready());
        if is_over {
            Err(io::Error::other("the peer has no certificate, and has used its allowance"))
        } else {
            Ok(())
        }
    }
}

impl AsyncRead for LimitedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.has_overstayed(context)?;
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.tcp).poll_read(context, buffer))?;
        if let Some((bytes, _)) = &mut self.allowance {
            *bytes = bytes.saturating_sub(buffer.filled().len() - before);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LimitedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.has_overstayed(context)?;
        Pin::new(&mut self.tcp).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}

/// A rate limit for each peer, on calls that cost the hub a write or a signature, or that could guess at a token. It
/// allows a burst of 100 calls, and then 10 a second.
pub struct Attempts<K>(Mutex<HashMap<K, RateLimit>>);

impl<K> Default for Attempts<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + std::hash::Hash> Attempts<K> {
    pub fn has_exhausted(&self, peer: &K) -> bool {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(peer)
            .is_some_and(|debt| !debt.delay(Instant::now()).is_zero())
    }

    pub fn count(&self, peer: K) {
        let now = Instant::now();
        let mut debts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if debts.len() == debts.capacity() {
            debts.retain(|_, debt| !debt.is_paid(now));
        }
        debts
            .entry(peer)
            .or_insert_with(|| RateLimit::new(Duration::from_secs(10), now))
            .incur(Duration::from_millis(100), now);
    }
}
