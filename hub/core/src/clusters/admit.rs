//! Validates what agents send. A cluster may report only on what it was sent, and any other report is dropped here.

use bytes::Bytes;
use prost::Message;
use spokesync_api::names::is_label_value;
use spokesync_proto::{
    Digest, HubAddress, LookupResult, MAX_STATUS_BYTES, ObjectKey, ProtocolError, REMOVAL_SAMPLE,
    REMOVAL_SHARES, Sender, UnitId, wire,
};
use spokesync_runtime::abbreviate;

use crate::model::{AgentInfo, Holdings, Listing, ObjectProblem, ObjectStatus, Remains, Report, UnitReport};

const MAX_PROBLEMS: usize = 10;
const MAX_SILENT_APIS: usize = 50;

pub fn admit(frame: wire::AgentFrame, told: &Sender) -> Result<Report, ProtocolError> {
    let mut report = Report {
        cluster: frame.cluster,
        facts: frame.facts.map(Box::new),
        holdings: frame.holdings.map(holdings),
        ..Report::default()
    };
    let changed = holdings(wire::Holdings { units: frame.changed_holdings })
        .into_iter()
        .map(|(id, holding)| (id, Some(holding)));
    let ended = frame.ended_holdings.iter().map(|id| (UnitId::from(id.as_str()), None));
    report.changed_holdings = changed.chain(ended).collect();
    if let Some(cluster) = &mut report.cluster {
        let listing = |listing: Option<wire::Listing>| {
            let wire::Listing { count, sample } = listing.unwrap_or_default();
            Ok::<_, ProtocolError>(Listing { count, sample: problems(&sample, REMOVAL_SAMPLE)? })
        };
        let remains = Remains {
            blocked: listing(cluster.blocked.take())?,
            left_in_place: listing(cluster.left_in_place.take())?,
        };
        report.remains = Some(remains.into());
    }
    if let Some(removals) = report.cluster.as_mut().and_then(|cluster| cluster.removals.as_mut()) {
        removals.id = abbreviate(&removals.id, 64);
        removals.shares.truncate(REMOVAL_SHARES);
        for share in &mut removals.shares {
            share.unit = abbreviate(&share.unit, 1000);
        }
        removals.sample =
            removals.sample.iter().take(REMOVAL_SAMPLE).map(|name| abbreviate(name, 400)).collect();
    }
    if let Some(facts) = report.facts.as_deref_mut() {
        let wire::Facts {
            server_version,
            server_platform,
            nodes: _,
            platform,
            image,
            managed_by,
            apis,
            silent_apis,
        } = facts;
        for word in [server_version, server_platform, platform, managed_by] {
            *word = abbreviate(word, 64);
        }
        *image = abbreviate(image, 400);
        // The names in `apis` become arguments to helm and fields of clauses, so only plain words are accepted.
        let is_word = |word: &&String| {
            word.len() <= 253 && word.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        };
        apis.retain(|api| {
            [&api.group, &api.version, &api.kind, &api.resource].iter().all(is_word)
                && !api.version.is_empty()
                && !api.resource.is_empty()
        });
        silent_apis.truncate(MAX_SILENT_APIS);
        silent_apis.retain(|name| {
            let (group, version) = name.split_once('/').unwrap_or_default();
            let api = wire::Api { group: group.into(), version: version.into(), ..wire::Api::default() };
            let is_sound = [&api.group, &api.version].iter().all(|word| is_word(word) && !word.is_empty());
            // A registered API version counts as present, even if its kinds have never been discovered.
            if is_sound && !apis.iter().any(|known| known.group == group && known.version == version) {
                apis.push(api);
            }
            is_sound
        });
    }
    for wire::Answer { id, finding } in frame.answers {
        report.answers.push((id, admit_finding(finding)?));
    }
    for unit in frame.units {
        if let Some(id) = told.unit_id(&unit.unit) {
            report.units.push((id.clone(), Some(unit_report(unit)?)));
        }
    }
    for status in frame.statuses {
        let key = ObjectKey::from_wire(status.object.as_ref())?;
        if status.json.len() > MAX_STATUS_BYTES {
            return Err(ProtocolError::StatusTooLarge);
        } else if status.retracted {
            report.statuses.push((key, None));
        } else if told.has_object(&key) {
            let status = ObjectStatus {
                // A slice would keep the whole frame alive.
                json: Bytes::copy_from_slice(&status.json),
                generation: status.generation,
                applied: Digest::from_wire(&status.applied_digest),
                changed_at: None,
            };
            report.statuses.push((key, Some(status)));
        }
    }
    Ok(report)
}

pub fn admit_finding(finding: Option<LookupResult>) -> Result<LookupResult, ProtocolError> {
    match finding {
        Some(LookupResult::Fields(json)) if json.len() <= MAX_STATUS_BYTES => Ok(LookupResult::Fields(json)),
        Some(LookupResult::Absent(what)) => Ok(LookupResult::Absent(abbreviate(&what, 600))),
        Some(LookupResult::Error(error)) => Ok(LookupResult::Error(abbreviate(&error, 600))),
        _ => Err(ProtocolError::Malformed("answer")),
    }
}

/// Reads what an agent's `Hello` says about the agent. The caller fills in the fields that come from the agent's
/// certificate and clock.
pub fn agent_info(hello: &wire::Hello) -> AgentInfo {
    let units = hello.units.iter().map(|known| UnitId::from(known.unit.as_str()));
    let address = hello.hub_address.as_str();
    AgentInfo {
        instance: abbreviate(&hello.instance, 64),
        holdings: holdings(hello.holdings.clone().unwrap_or_default()),
        bindings: units.filter(|id| id.as_binding().is_some_and(|name| name.len() <= 253)).collect(),
        version: abbreviate(&hello.agent_version, 40),
        protocol_version: hello.protocol_version,
        ceiling: hello.ceiling(),
        hub_address: (address.len() <= 300 && address.parse::<HubAddress>().is_ok()).then(|| address.into()),
        ..AgentInfo::default()
    }
}

/// Validates an agent's holdings and bounds their size. Holdings tell only what the hub's own Deliveries have left on
/// the agent's cluster.
fn holdings(holdings: wire::Holdings) -> Holdings {
    let entry = |holding: wire::Holding| {
        let id = UnitId::from(holding.unit.as_str());
        let is_sound = id.as_component().is_some_and(|(delivery, component)| {
            delivery.len() <= 400 && is_label_value(component) && !component.is_empty()
        });
        if !is_sound {
            return None;
        }
        let bounded = wire::Holding {
            unit: String::new(),
            obstacle: abbreviate(&holding.obstacle, 500),
            install_inputs: Bytes::copy_from_slice(holding.install_inputs.get(..32).unwrap_or_default()),
            package: abbreviate(&holding.package, 200),
            ready_package: abbreviate(&holding.ready_package, 200),
            rendition: holding.rendition.as_ref().and_then(rendition),
            ..holding
        };
        Some((id, bounded))
    };
    holdings.units.into_iter().filter_map(entry).collect()
}

fn rendition(reported: &wire::Rendition) -> Option<wire::Rendition> {
    let expiry = |expiry: &wire::Expiry| wire::Expiry { place: abbreviate(&expiry.place, 1000), ..*expiry };
    let warnings = reported.warnings.iter().take(MAX_PROBLEMS);
    Some(wire::Rendition {
        inputs: Digest::from_wire(&reported.inputs)?.to_wire(),
        digest: Digest::from_wire(&reported.digest)?.to_wire(),
        objects: reported.objects,
        warnings: warnings.map(|warning| abbreviate(warning, 400)).collect(),
        expiry: reported.expiry.as_ref().map(expiry),
    })
}

fn unit_report(unit: wire::UnitReport) -> Result<UnitReport, ProtocolError> {
    Ok(UnitReport {
        digest: Digest::from_wire(&unit.digest).ok_or(ProtocolError::Malformed("digest"))?,
        applying: unit.applying,
        failed: unit.failed,
        unready: unit.unready,
        drifted: unit.drifted,
        last_pruned: unit.last_pruned,
        timed_out: unit.timed_out,
        problems: problems(&unit.problems, MAX_PROBLEMS)?,
        unhealthy: problems(&unit.unhealthy, MAX_PROBLEMS)?,
        is_deferred: unit.deferred,
        removing: unit.removing,
        forecast: abbreviate(&unit.forecast, 1000).into(),
        reverted_to: abbreviate(&unit.reverted_to, 1000),
        reversion: unit.reversion(),
        revision: unit.revision,
        ..UnitReport::default()
    })
}

fn problems(reported: &[wire::Problem], most: usize) -> Result<Vec<ObjectProblem>, ProtocolError> {
    let problem = |wire::Problem { object, reason, message }: &wire::Problem| {
        let object = ObjectKey::from_wire(object.as_ref().filter(|key| key.encoded_len() <= 2048))?;
        Ok(ObjectProblem {
            object,
            reason: abbreviate(reason, 64).as_str().into(),
            message: abbreviate(message, 1024),
        })
    };
    reported.iter().take(most).map(problem).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use spokesync_proto::{Clause, DesiredState, Directive, GroupKind, Manifest, Unit};

    use super::*;

    #[test]
    fn only_what_a_cluster_was_asked_about_is_admitted() {
        let key = |name: &str| GroupKind::new("", "Pod").object("shop", name);
        let clause = |name, want_status| {
            let manifest = Arc::new(Manifest::new(key(name), "v1", "pods", name.into()));
            Clause { want_status, ..Clause::new(manifest) }
        };
        let unit = Unit::from_iter([clause("asked", true), clause("sent", false)]);
        let mut told = Sender::new(&wire::Hello::default());
        told.update(
            &DesiredState::from([("own".into(), Directive::set(unit).into())]),
            &wire::Orders::default(),
        );

        let digest = Digest::default().to_wire();
        let units = ["own", "other"].map(|unit| wire::UnitReport {
            unit: unit.into(),
            digest: digest.clone(),
            ..Default::default()
        });
        let statuses = ["asked", "sent", "other"]
            .map(|name| wire::StatusReport { object: Some(key(name).to_wire()), ..Default::default() });
        let report = admit(
            wire::AgentFrame { units: units.into(), statuses: statuses.into(), ..Default::default() },
            &told,
        )
        .unwrap();
        assert_eq!(Vec::from_iter(report.units.into_iter().map(|(id, _)| id)), ["own".into()]);
        assert_eq!(Vec::from_iter(report.statuses.into_iter().map(|(key, _)| key)), [key("asked")]);
    }
}
