//! One stream to the hub, from its opening to its end.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures::stream::unfold;
use spokesync_proto::{
    HEARTBEAT_INTERVAL, LONGEST_LULL, SILENCE_LIMIT,
    wire::{AgentFrame, HubFrame, link_client::LinkClient},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tonic::{Streaming, transport::Channel};

use super::{
    Fault, Link,
    dial::{DialError, connect_to_any, link_client},
    second::SecondLink,
};
use crate::metrics::METRICS;

pub enum LinkEvent {
    /// A new stream has opened, and awaits its `Hello`. No more frames of an older stream follow.
    Opened(Uplink),
    Frame(HubFrame),
    /// All writing must stop.
    Revoked,
}

/// The sending end of one stream to the hub. Dropping it ends the stream.
pub struct Uplink {
    pub frames: mpsc::Sender<AgentFrame>,
    pub second: Arc<SecondLink>,
    _kept: oneshot::Sender<Infallible>,
}

struct Stream {
    hub: LinkClient<Channel>,
    inbound: Streaming<HubFrame>,
    given_up: oneshot::Receiver<Infallible>,
    lull_ends: watch::Sender<Instant>,
}

impl Link {
    /// Runs streams, one per certificate, until one fails.
    pub(super) async fn converse(&mut self, events: &mpsc::Sender<LinkEvent>) -> Fault {
        let mut previous = None;
        while let Some(passport) = self.passport.clone() {
            METRICS.certificate_expiry.set(passport.certificate.expiry_seconds());
            let opened = async {
                let (channel, address) = connect_to_any(&self.hubs, passport.tls.clone()).await?;
                let second = SecondLink::new(address.clone(), passport.tls.clone());
                Stream::open(link_client(channel), second.into(), events).await
            };
            let mut stream = match opened.await {
                Ok(stream) => stream,
                // In TLS 1.3, a certificate that is refused shows as a connection that breaks at once.
                Err(Fault::Passing(cause) | Fault::Dial(DialError::Unreachable(cause)))
                    if passport.time_to_renewal().is_zero() || cause.contains("fatal alert") =>
                {
                    return Fault::Unauthenticated("the certificate has lapsed".into());
                }
                Err(fault) => return fault,
            };
            self.remember_revocation(false).await;
            // The older stream stays open until here, so the cluster never counts as disconnected.
            if previous.take().is_none() {
                tracing::info!(cluster = %self.cluster, "connected to the hub");
            }
            METRICS.connected.set(1);
            self.complaints = Default::default();

            let mut hub = stream.hub.clone();
            let (ask, mut asked) = watch::channel(false);
            if !passport.time_to_renewal().is_zero() {
                self.renewals.reset();
            }
            let renewal = async {
                // The wait is made in steps, because a timer does not run while the machine sleeps.
                loop {
                    let due = passport.time_to_renewal().min(Duration::from_secs(600));
                    let is_asked = timeout(due, asked.wait_for(|asked| *asked)).await.is_ok();
                    if is_asked || passport.time_to_renewal().is_zero() {
                        // Renewals back off, because an agent whose clock is far ahead of the hub's finds each new
                        // certificate due.
                        sleep(self.renewals.next_delay()).await;
                        let Err(fault) = self.renew(&mut hub, passport.identity.clone()).await else { break };
                        self.complaints.make(&format!("cannot renew the certificate: {fault}"));
                    }
                }
            };
            tokio::select! {
                Err(fault) = stream.listen(events, &ask) => return fault,
                () = renewal => {}
            }
            previous = Some(stream);
        }
        Fault::Refused("this cluster has not joined".into())
    }
}

impl Stream {
    async fn open(
        mut hub: LinkClient<Channel>,
        second: Arc<SecondLink>,
        events: &mpsc::Sender<LinkEvent>,
    ) -> Result<Self, Fault> {
        let (frames, outbound) = mpsc::channel(1);
        let (kept, given_up) = oneshot::channel();
        let _ = events.send(LinkEvent::Opened(Uplink { frames, second, _kept: kept })).await;
        let (lull_ends, lull) = watch::channel(Instant::now());
        let outbound = unfold((outbound, lull), async |(mut outbound, lull)| {
            Some((next_frame(&mut outbound, &lull).await, (outbound, lull)))
        });
        let response = timeout(SILENCE_LIMIT, hub.sync(outbound)).await.map_err(|_| silence())??;
        Ok(Self { hub, inbound: response.into_inner(), given_up, lull_ends })
    }

    async fn listen(
        &mut self,
        events: &mpsc::Sender<LinkEvent>,
        renew: &watch::Sender<bool>,
    ) -> Result<Infallible, Fault> {
        loop {
            let frame = tokio::select! {
                frame = timeout(SILENCE_LIMIT, self.inbound.message()) => frame.map_err(|_| silence())??,
                _ = &mut self.given_up => return Err(Fault::Passing("opening a new stream to the hub".into())),
            };
            let frame = frame.ok_or_else(|| Fault::Passing("the hub closed the stream".into()))?;
            if frame.renew {
                renew.send_replace(true);
            }
            if frame.commit {
                let lull = Duration::from_millis(frame.lull_millis.into()).min(LONGEST_LULL);
                self.lull_ends.send_replace(Instant::now() + lull);
            }
            let _ = events.send(LinkEvent::Frame(frame)).await;
        }
    }
}

async fn next_frame(
    reports: &mut mpsc::Receiver<AgentFrame>,
    lull_ends: &watch::Receiver<Instant>,
) -> AgentFrame {
    let Ok(report) = timeout(HEARTBEAT_INTERVAL, reports.recv()).await else { return AgentFrame::default() };
    // The outbound stream is not ended here, because the hub would see that before the next stream has taken over.
    let Some(report) = report else { return pending().await };
    // The end of the lull is read only once, so that steady edits cannot put a report off for ever.
    let lull_ends = *lull_ends.borrow();
    // A timer that is already due would still take until the next millisecond.
    if Instant::now() < lull_ends {
        sleep_until(lull_ends).await;
    }
    report
}

fn silence() -> Fault {
    Fault::Passing(format!("the hub has been silent for {} s; reconnecting", SILENCE_LIMIT.as_secs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_report_waits_out_the_lull_that_it_finds_and_no_later_one() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let (reports, mut outbound) = mpsc::channel(1);
        let (lull_ends, lull) = watch::channel(start + second);
        let report = AgentFrame { cluster: Some(Default::default()), ..AgentFrame::default() };
        reports.send(report.clone()).await.unwrap();
        let prolong = async {
            sleep(second / 2).await;
            lull_ends.send_replace(start + 5 * second);
        };
        let (sent, ()) = tokio::join!(next_frame(&mut outbound, &lull), prolong);
        assert_eq!((sent, start.elapsed()), (report, second));
    }
}
