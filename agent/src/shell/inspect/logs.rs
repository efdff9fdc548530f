//! Reads the logs of pods, as `kubectl logs` does.

use std::io;

use anyhow::{Context as _, bail, ensure};
use futures::{AsyncBufRead, AsyncBufReadExt, Stream, StreamExt, future::join_all, stream};
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use spokesync_proto::wire::{LogLines, LogQuestion, item::Item};
use spokesync_runtime::{
    Name, RawObject, ResourceType,
    watch::{Pages, Query},
};

use super::{
    Context,
    sight::{CEILING, Masks, Sight},
};
use crate::object::label_selector;

/// The most containers whose logs one question reads. Each takes a connection to the API server.
const MAX_CONTAINERS: usize = 20;
/// A longer line is passed on in parts.
const LONGEST_LINE: usize = 64 * 1024;
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

pub async fn answer(context: &Context<'_>, question: LogQuestion) -> anyhow::Result<()> {
    ensure!(!question.namespace.is_empty(), "logs are read within one namespace");
    let mut containers = Vec::new();
    for pod in pods(context, &question).await? {
        let names = containers_of(&pod.decode()?, &question);
        containers.extend(names.into_iter().map(|container| (pod.name.clone(), container)));
    }
    if containers.len() > MAX_CONTAINERS {
        let note = format!("only the first {MAX_CONTAINERS} containers are read; name a pod for any other");
        context.items.send(Item::Note(note)).await;
        containers.truncate(MAX_CONTAINERS);
    }
    let is_one_of_several = containers.len() > 1;
    let open = async |(pod, container): (Name, String)| {
        let flag = |is_set| if is_set { "true" } else { "" };
        let [tail, since] = [question.tail_lines, question.since_seconds]
            .map(|number| number.map(|number| number.to_string()).unwrap_or_default());
        let options = [
            ("container", container.as_str()),
            ("follow", flag(question.follow)),
            ("previous", flag(question.previous)),
            ("timestamps", flag(question.timestamps)),
            ("tailLines", &tail),
            ("sinceSeconds", &since),
        ];
        let texts = match context.kube.open_log(&pod, &options).await {
            Ok(log) => whole_lines(log).boxed(),
            Err(error) => stream::iter([Err(io::Error::other(error))]).boxed(),
        };
        let source = format!("{}/{container}", pod.name);
        texts.map(move |text| (source.clone(), text))
    };
    let logs = join_all(containers.into_iter().map(open)).await;
    let mut texts =
        if question.follow { stream::select_all(logs).boxed() } else { stream::iter(logs).flatten().boxed() };
    let mut masks = Masks::default();
    while let Some((source, text)) = texts.next().await {
        let mask = masks.of(context, &question.namespace).await?;
        let item = match text {
            Ok(text) => Item::Log(LogLines {
                source,
                is_one_of_several,
                text: mask.bytes(without_colours(&text)).into(),
            }),
            Err(error) => {
                Item::Error(format!("cannot read the log of {source}: {}", mask.text(&error.to_string())))
            }
        };
        context.items.send(item).await;
    }
    Ok(())
}

/// The pods that the question is about, and that may be seen.
async fn pods(context: &Context<'_>, question: &LogQuestion) -> anyhow::Result<Vec<RawObject>> {
    let pods = ResourceType::of::<Pod>();
    let mut sight = Sight::new(context);
    let mut labels = question.label_selector.clone();
    if !question.name.is_empty() {
        let typed = question.r#type.to_lowercase();
        let discovery = context.discovery_that(|known| known.find(&typed).is_ok()).await?;
        let served = discovery.find(&typed).map_err(anyhow::Error::msg)?;
        ensure!(served.namespaced, "a {} has no pods", served.resource.kind);
        let name = Name::new(&question.namespace, &question.name);
        let object = match context.kube.get(&served.resource, &name).await? {
            Some(object)
                if sight.of(&served.resource, &object).await.map(|lineage| sight.shows(lineage))? =>
            {
                object
            }
            _ => bail!(sight.missing(&served.resource, &name)),
        };
        if served.resource == pods {
            return Ok(vec![object]);
        }
        labels = pod_selector(&object.decode()?)
            .with_context(|| format!("a {} selects no pods", served.resource.kind))?;
    }
    ensure!(!labels.is_empty(), "name a pod or a workload, or give a selector");
    let query = Query { namespace: question.namespace.clone(), labels, ..Query::all(pods.clone()) };
    let mut pages = Pages::new(&context.kube, &query);
    let mut found = Vec::new();
    while found.len() <= MAX_CONTAINERS
        && let Some(page) = pages.next().await?
    {
        for pod in page.objects {
            if sight.of(&pods, &pod).await.map(|lineage| sight.shows(lineage))? {
                found.push(pod);
            }
        }
    }
    let ceiling = if sight.is_limited() { format!("; {CEILING}") } else { String::new() };
    ensure!(!found.is_empty(), "no pod in namespace {} matches{ceiling}", question.namespace);
    Ok(found)
}

/// The label selector of a workload, or of a Service, whose selector is a plain map.
fn pod_selector(object: &Value) -> Option<String> {
    let selector = &object["spec"]["selector"];
    let spellings = [label_selector(selector), label_selector(&serde_json::json!({"matchLabels": selector}))];
    spellings.into_iter().find(|labels| !labels.is_empty())
}

fn containers_of(pod: &Value, question: &LogQuestion) -> Vec<String> {
    let names = |list: &str| {
        let containers = pod["spec"][list].as_array().into_iter().flatten();
        containers.filter_map(|container| container["name"].as_str())
    };
    if question.all_containers {
        return names("initContainers").chain(names("containers")).map(String::from).collect();
    }
    let default = pod["metadata"]["annotations"][DEFAULT_CONTAINER].as_str().or(names("containers").next());
    let given = Some(question.container.as_str()).filter(|name| !name.is_empty());
    given.or(default).map(String::from).into_iter().collect()
}

/// Drops the sequences that set a colour. One in the middle of a secret value would keep that from being masked.
fn without_colours(text: &[u8]) -> Vec<u8> {
    let mut parts = text.split(|byte| *byte == 0x1b);
    let mut plain = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let codes = part.iter().skip(1).take_while(|byte| byte.is_ascii_digit() || **byte == b';').count();
        match part.split_at_checked(codes + 2) {
            Some(([b'[', .., b'm'], rest)) => plain.extend(rest),
            _ => plain.extend([0x1b].iter().chain(part)),
        }
    }
    plain
}

/// The log in pieces that end at the end of a line, so that no secret value is cut in two before it is masked.
fn whole_lines(log: impl AsyncBufRead + Unpin) -> impl Stream<Item = io::Result<Vec<u8>>> {
    stream::try_unfold((log, Vec::new()), async |(mut log, mut text): (_, Vec<u8>)| {
        loop {
            let read = log.fill_buf().await?;
            if read.is_empty() {
                return Ok((!text.is_empty()).then(|| (text, (log, Vec::new()))));
            }
            let length = read.len().min(LONGEST_LINE);
            let end_of_line =
                read[..length].iter().rposition(|byte| *byte == b'\n').map(|at| text.len() + at + 1);
            text.extend_from_slice(&read[..length]);
            log.consume_unpin(length);
            if let Some(end) = end_of_line.or((text.len() >= LONGEST_LINE).then_some(text.len())) {
                let rest = text.split_off(end);
                return Ok(Some((text, (log, rest))));
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn a_log_is_cut_only_at_the_end_of_a_line_or_of_the_log() {
        let log = stream::iter(["a\nhun", "ter22", "\nb\nc"].map(io::Result::Ok)).into_async_read();
        let pieces: Vec<_> = whole_lines(log).try_collect().await.unwrap();
        assert_eq!(pieces, ["a\n", "hunter22\nb\n", "c"].map(Vec::from));
    }
}
