//! Puts one question to all clusters in a viewer's reach, a bounded number at a time.

use std::convert::Infallible;

use futures::{StreamExt, stream};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    model::Viewer,
    requests::{Reach, Target},
};
use spokesync_proto::wire::{Question, Reply, reply::Part};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{Relay, watch_reach};

/// How many clusters are asked at a time, and so how many can be followed.
const WIDTH: usize = 64;
/// How many clusters one reply names. It keeps that reply below the size limit.
const NAMES_AT_A_TIME: usize = 500;

/// Sends the replies as they come. Returns when all clusters have ended, or with the reason why the whole call ends
/// early. A cluster that leaves the viewer's reach ends alone.
pub async fn fan_out(
    relay: &Relay,
    viewer: &Viewer,
    reach: Reach,
    question: Question,
    replies: mpsc::Sender<Reply>,
) -> Result<(), String> {
    let Reach { targets, is_a_tenants, .. } = reach;
    let askable = targets.values().filter(|target| target.obstacle.is_none()).count();
    if question.follows() && askable > WIDTH {
        return Err(format!("{askable} clusters match, and at most {WIDTH} can be followed at once"));
    }
    let question = Question { is_one_of_many: askable > WIDTH, ..question };
    let tenant = is_a_tenants.then_some(viewer.namespace.as_str());
    let current = watch::Sender::new(targets.clone());
    let (question, replies, current) = (&question, &replies, &current);

    let ask = async |(cluster, target): (ClusterName, Target)| {
        let reply = |part| Reply { cluster: cluster.to_string(), part: Some(part), ..Reply::default() };
        let pass_on = async {
            let mut answer = relay.ask(tenant, (&cluster, &target), question.clone()).await?;
            loop {
                let _ = replies.send(reply(Part::Data(answer.next().await?))).await;
            }
        };
        let mut current = current.subscribe();
        let revoked = async {
            drop(current.wait_for(|now| now.get(&cluster).is_none_or(|now| !target.still_holds(now))).await);
        };
        let Err(reason): Result<Infallible, String> = tokio::select! {
            biased;
            () = revoked => Err("it is no longer in reach".into()),
            ended = pass_on => ended,
        };
        let _ = replies.send(reply(Part::Ended(reason))).await;
    };
    let ask_all = async {
        for names in Vec::from_iter(targets.keys().map(ClusterName::to_string)).chunks(NAMES_AT_A_TIME) {
            let _ = replies.send(Reply { clusters: names.to_vec(), ..Reply::default() }).await;
        }
        // Clusters that cannot be asked come first, as those that are followed keep their places.
        let mut targets = Vec::from_iter(targets);
        targets.sort_by_key(|(_, target)| target.obstacle.is_none());
        stream::iter(targets).for_each_concurrent(WIDTH, ask).await;
    };
    let observe = |reach: Reach| {
        current.send_replace(reach.targets);
        Ok(())
    };
    let time_limit = question.time_limit();
    tokio::select! {
        () = ask_all => Ok(()),
        reason = watch_reach(relay.engine(), viewer, observe) => Err(reason),
        () = sleep(time_limit) => Err(format!("a read ends after {}", humantime::format_duration(time_limit))),
    }
}
