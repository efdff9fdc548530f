//! Takes over a release that Helm, or Flux's helm-controller, has installed.

use std::io::Read;

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::GzDecoder;
use serde::Deserialize;
use serde_json::{Value, json};
use spokesync_api::names::{annotation, label};
use spokesync_proto::{
    Clause, Unit,
    wire::{Api, ObjectQuery},
};
use tokio::task::block_in_place;

use super::{
    Prepared,
    output::{Placement, is_hook},
    record::{Origin, Past, Record},
    view::{Address, View},
};
use crate::{
    render::{MAX_OUTPUT_BYTES, Reader},
    yaml,
};

const FLUX_GROUP: &str = "helm.toolkit.fluxcd.io";

/// The objects of a Helm release that the unit taking it over may inherit.
pub struct Estate {
    /// The objects of the release's last revision, without its hooks.
    objects: Vec<Address>,
    /// The objects that are inherited in any case: the release's hooks, Helm's records, and the HelmRelease.
    certain: Vec<Clause>,
}

/// The part of Helm's record that matters.
#[derive(Default, Deserialize)]
#[serde(default)]
struct HelmRecord {
    namespace: String,
    manifest: String,
    hooks: Option<Vec<HelmHook>>,
}

#[derive(Deserialize)]
struct HelmHook {
    manifest: String,
}

pub struct Takeover<'a> {
    pub stage: &'a Prepared,
    pub reader: &'a Reader,
    pub identity: &'a str,
    pub apis: &'a [Api],
}

pub fn is_marked_by_helm(object: &Value, stage: &Prepared) -> bool {
    let annotations = &object["metadata"]["annotations"];
    annotations[annotation::HELM_RELEASE_NAME] == *stage.name
        && annotations[annotation::HELM_RELEASE_NAMESPACE] == *stage.namespace
}

fn secrets() -> Api {
    Api {
        version: "v1".into(),
        kind: "Secret".into(),
        resource: "secrets".into(),
        namespaced: true,
        ..Api::default()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn address_of(record: &Value) -> Address {
    let metadata = &record["metadata"];
    Address {
        api: secrets(),
        namespace: text(&metadata["namespace"]).into(),
        name: text(&metadata["name"]).into(),
    }
}

/// Makes the clause that claims a live object by its UID, and sets `members` on it. Returns `None` for an object that
/// some agent has written, as an apply without the object's content would empty it.
fn claim(address: &Address, live: &Value, mut members: Value) -> Option<Clause> {
    if !live["metadata"]["labels"][label::MANAGED].is_null() {
        return None;
    }
    members["metadata"]["uid"] = live["metadata"]["uid"].clone();
    Some(address.clause(members, None))
}

fn decode(secret: &Value) -> anyhow::Result<HelmRecord> {
    let packed = BASE64_STANDARD.decode(BASE64_STANDARD.decode(text(&secret["data"]["release"]))?)?;
    let mut json = Vec::new();
    GzDecoder::new(&packed[..]).take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut json)?;
    // The parser's error is dropped, as it could quote the record.
    serde_json::from_slice(&json).ok().context("it is not a release")
}

impl Takeover<'_> {
    /// Searches Helm's records in `namespace` for the release. An empty namespace means all namespaces, as Flux may
    /// keep the records elsewhere.
    pub async fn find(&self, namespace: &str, view: &mut View<'_>) -> anyhow::Result<Option<Past>> {
        let mut records = self.records(namespace).await?;
        let revision =
            |record: &Value| text(&record["metadata"]["labels"]["version"]).parse::<u32>().unwrap_or(0);
        records.sort_by_key(|record| (address_of(record).namespace, revision(record)));
        let histories = Vec::from_iter(
            records.chunk_by(|one, other| one["metadata"]["namespace"] == other["metadata"]["namespace"]),
        );
        for history in histories {
            let status = |record: &Value| text(&record["metadata"]["labels"]["status"]).to_owned();
            let Some(last) = history.last().filter(|last| status(last) != "uninstalled") else { continue };
            // After a failed upgrade, the cluster has objects of both the failed revision and the last deployed one.
            let deployed = history.iter().rfind(|record| status(record) == "deployed" && *record != last);
            let mut contents = Vec::new();
            for address in Vec::from_iter([last].into_iter().chain(deployed).map(address_of)) {
                view.load(vec![address.clone()]).await?;
                let secret =
                    view.one(&address).context("Helm has just changed the release; it is read again")?;
                contents.push(
                    block_in_place(|| decode(secret))
                        .with_context(|| format!("Helm's record {}", address.key()))?,
                );
            }
            if contents.iter().all(|content| content.namespace == self.stage.namespace) {
                let mut past = self.past(history, &contents, view).await?;
                past.record = Record { revision: revision(last), ..Record::default() };
                return Ok(Some(past));
            }
        }
        Ok(None)
    }

    async fn records(&self, namespace: &str) -> anyhow::Result<Vec<Value>> {
        ensure!(
            !self.stage.name.contains([',', '=', '!', '(', ' ']),
            "{:?} is not the name of a release",
            self.stage.name
        );
        let query = ObjectQuery {
            api: Some(secrets()),
            namespace: namespace.into(),
            label_selector: format!("owner=helm,name={}", self.stage.name),
            metadata_only: true,
            ..ObjectQuery::default()
        };
        self.reader.objects(self.identity, query).await
    }

    async fn past(
        &self,
        history: &[Value],
        contents: &[HelmRecord],
        view: &mut View<'_>,
    ) -> anyhow::Result<Past> {
        let placement = Placement { apis: self.apis, namespace: &self.stage.namespace, is_forced: false };
        let mut objects: Vec<Address> = Vec::new();
        let mut hooks: Vec<Address> = Vec::new();
        let mut flux = None;
        for HelmRecord { manifest, hooks: recorded_hooks, .. } in contents {
            for text in recorded_hooks.iter().flatten().map(|hook| &hook.manifest).chain([manifest]) {
                let mark = crate::budget::mark();
                for yaml::Object { object, .. } in
                    block_in_place(|| yaml::objects("Helm's record", text.as_bytes()))?
                {
                    flux = flux.or_else(|| self.helm_release(&object));
                    let list = if is_hook(&object) { &mut hooks } else { &mut objects };
                    if let Some(address) = placement.address(&object)
                        && !list.contains(&address)
                    {
                        list.push(address);
                    }
                }
                crate::budget::rewind(mark);
            }
        }
        view.load(hooks.iter().chain(&flux).cloned().collect()).await?;
        hooks.retain(|hook| view.one(hook).is_some_and(is_hook));
        let mut certain =
            Vec::from_iter(hooks.iter().filter_map(|hook| claim(hook, view.one(hook)?, json!({}))));
        // Helm finds its records by this label. Without it, `helm uninstall` finds nothing to delete.
        let disarmed = json!({"metadata": {"labels": {"owner": "spokesync"}}});
        certain
            .extend(history.iter().filter_map(|record| claim(&address_of(record), record, disarmed.clone())));
        hooks.extend(history.iter().map(address_of));
        // Flux's helm-controller would otherwise install the release again, or uninstall it when the HelmRelease is
        // deleted.
        let suspended =
            json!({"metadata": {"annotations": {annotation::PRUNE: "disabled"}}, "spec": {"suspend": true}});
        if let Some(address) = flux
            && let Some(live) = view.one(&address)
            && self.is_its_helm_release(live)
        {
            certain.extend(claim(&address, live, suspended));
        }
        Ok(Past {
            is_installed: true,
            objects: objects.iter().chain(&hooks).map(Address::key).collect(),
            hooks,
            origin: Origin::Helm(Estate { objects, certain }),
            ..Past::default()
        })
    }

    /// Finds the address of an object's HelmRelease, from the labels that helm-controller puts on each object.
    fn helm_release(&self, object: &Value) -> Option<Address> {
        let label = |key: &str| {
            object["metadata"]["labels"][format!("{FLUX_GROUP}/{key}")].as_str().map(String::from)
        };
        let apis = self.apis.iter().filter(|api| api.group == FLUX_GROUP && api.kind == "HelmRelease");
        let api = apis.max_by_key(|api| (!api.version.contains("beta"), &api.version))?.clone();
        Some(Address { api, namespace: label("namespace")?, name: label("name")? })
    }

    fn is_its_helm_release(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let spec = &object["spec"];
        let target = spec["targetNamespace"].as_str();
        let default_name = Vec::from_iter(target.into_iter().chain([text(&metadata["name"])])).join("-");
        let names = [
            spec["releaseName"].as_str().unwrap_or(&default_name),
            text(&object["status"]["history"][0]["name"]),
        ];
        target.unwrap_or(text(&metadata["namespace"])) == self.stage.namespace
            && names.contains(&self.stage.name.as_str())
    }
}

impl Estate {
    /// Returns the clauses for `ContentTerms::inheritance`. The objects that the unit applies are left out, as the
    /// apply itself makes them ours.
    pub async fn inheritance(
        self,
        unit: &Unit,
        stage: &Prepared,
        prunes: bool,
        view: &mut View<'_>,
    ) -> anyhow::Result<Vec<Clause>> {
        let is_dropped = |address: &Address| unit.get(&address.key()).map_or(prunes, Clause::is_hook);
        let dropped = Vec::from_iter(self.objects.into_iter().filter(is_dropped));
        view.load(dropped.clone()).await?;
        let claims = dropped.iter().filter_map(|address| {
            claim(address, view.one(address).filter(|live| is_marked_by_helm(live, stage))?, json!({}))
        });
        Ok(claims.chain(self.certain).collect())
    }
}
