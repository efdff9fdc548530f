use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use spokesync_api::{Compliance, DeliveryStatus, Facade, Source, names::annotation};
use spokesync_runtime::{Kube, Name, ResourceType};

use super::{Owner, caveat, ensure_status, readiness};
use crate::{
    output::{self, count, plain},
    until::{UNREPORTED, until},
};

pub async fn run(
    kube: &Kube,
    (resource, name): (&ResourceType, &Name),
    timeout: Duration,
    tolerates_absence: bool,
    bar: ProgressBar,
) -> anyhow::Result<()> {
    ensure_status(kube, resource).await?;
    let check = async |owner: Owner| {
        let (status, metadata) = (owner.status().unwrap_or_default(), owner.metadata);
        let (summary, request) =
            (&status.summary, metadata.annotations.unwrap_or_default().remove(annotation::RECONCILE_AT));
        bar.update(|state| {
            state.set_len(summary.selected.unsigned_abs());
            state.set_pos(summary.compliant.unsigned_abs());
        });
        let is_current = metadata.generation == Some(status.observed_generation)
            && request.unwrap_or_default() == status.last_handled_reconcile_at;
        let lacks_only_the_absent = status.compliance_state == Some(Compliance::Unknown)
            && summary.pending == 0
            && summary.compliant > 0;
        Ok(
            match status.compliance_state == Some(Compliance::Compliant)
                || tolerates_absence && lacks_only_the_absent
            {
                _ if !is_current => Err(UNREPORTED.into()),
                false => Err(readiness(&status.conditions).1.into()),
                true if has_current_inputs(kube, &name.namespace, &status.observed_inputs).await? => {
                    Ok(status)
                }
                true => Err(UNREPORTED.into()),
            },
        )
    };
    let DeliveryStatus { summary, conditions, .. } = until(kube, (resource, name), timeout, check).await?;
    bar.finish_and_clear();
    let rest =
        if summary.compliant < summary.selected { "; the rest are disconnected or suspended" } else { "" };
    let caveat = caveat(&conditions).map(|caveat| format!(", but {}", plain(caveat))).unwrap_or_default();
    output::print(&format!(
        "{} is ready on {} of {}{caveat}{rest}.\n",
        name.name,
        summary.compliant,
        count(summary.selected as usize, "cluster")
    ))
}

pub async fn has_current_inputs(
    kube: &Kube,
    namespace: &str,
    inputs: &BTreeMap<String, String>,
) -> anyhow::Result<bool> {
    // A tenant may see nothing but its instances. It then cannot have changed the rest either.
    let is_of_an_instance = inputs.keys().any(|input| input.starts_with("Facade/"));
    for (input, known) in inputs {
        let (kind, name) = input.split_once('/').unwrap_or_default();
        let resource = match kind {
            "Source" => ResourceType::of::<Source>(),
            "Secret" => ResourceType::of::<Secret>(),
            "Facade" => ResourceType::of::<Facade>(),
            _ => ResourceType::of::<ConfigMap>(),
        };
        let place = Name::new(if kind == "Facade" { "" } else { namespace }, name);
        let found = match kube.get(&resource, &place).await {
            Err(error) if error.code() == Some(403) && is_of_an_instance => continue,
            found => found.with_context(|| format!("cannot read {kind} {name}"))?,
        };
        let is_current = match (found, kind) {
            (Some(found), "Source") => {
                let Source { metadata, status, .. } = found.decode()?;
                let status = status.unwrap_or_default();
                let request = metadata
                    .annotations
                    .unwrap_or_default()
                    .remove(annotation::RECONCILE_AT)
                    .unwrap_or_default();
                let revision = status.artifact.map(|artifact| artifact.revision).unwrap_or_default();
                *known == format!("{} {revision} {request}", found.generation)
            }
            (Some(found), "Facade") => *known == found.generation.to_string(),
            (found, _) => *known == found.map(|found| found.resource_version).unwrap_or_default(),
        };
        if !is_current {
            return Ok(false);
        }
    }
    Ok(true)
}
