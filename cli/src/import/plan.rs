//! The objects that an import makes for the hub.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::ExitCode,
};

use serde_json::{Value, json};
use spokesync_api::{DeliverySpec, SourceSpec, names::label};
use spokesync_hub_core::spec::check;
use spokesync_runtime::count;

use super::{
    fields::{ObjectId, text, tidy},
    findings::Findings,
    merge::{Clusters, Definition, merge},
    naming::{as_name, free_name},
};
use crate::output;

const API_VERSION: &str = "spokesync.io/v1alpha1";

pub struct Plan {
    /// The hub's namespace.
    pub system: String,
    /// The label whose values the clusters' names are, if they are not the clusters' own names.
    cluster_label: Option<String>,
    pub findings: Findings,
    pub definitions: Vec<Definition>,
    /// The spec of each Source, by its namespace and name.
    sources: BTreeMap<(String, String), Value>,
    /// The ConfigMaps and Secrets that values come from, by their ID on the hub.
    configs: BTreeMap<ObjectId, Config>,
    /// For each tenant's namespace, its ServiceAccount and its clusters.
    tenants: BTreeMap<String, (String, BTreeSet<String>)>,
}

struct Config {
    /// What it is called on the clusters.
    title: String,
    /// Its data on each cluster, where that is known.
    data: BTreeMap<String, Option<Value>>,
}

fn object(api_version: &str, kind: &str, namespace: &str, name: &str, mut rest: Value) -> Value {
    rest["apiVersion"] = api_version.into();
    rest["kind"] = kind.into();
    rest["metadata"]["name"] = name.into();
    if !namespace.is_empty() {
        rest["metadata"]["namespace"] = namespace.into();
    }
    rest
}

impl Plan {
    pub fn new(system: &str, cluster_label: Option<String>) -> Self {
        Self {
            system: system.into(),
            cluster_label,
            findings: Findings::default(),
            definitions: Vec::new(),
            sources: BTreeMap::new(),
            configs: BTreeMap::new(),
            tenants: BTreeMap::new(),
        }
    }

    /// Adds a Source unless an equal one is there, and returns the reference to it.
    pub fn source(&mut self, namespace: &str, wish: &str, mut spec: Value) -> Value {
        tidy(&mut spec);
        let equal = self.sources.iter().find(|((own, _), known)| own == namespace && **known == spec);
        let name = match equal {
            Some(((_, name), _)) => name.clone(),
            None => {
                free_name(&as_name(wish), |name| self.sources.contains_key(&(namespace.into(), name.into())))
            }
        };
        self.sources.insert((namespace.into(), name.clone()), spec);
        json!({"name": name})
    }

    /// Records that a definition for `cluster` reads values from an object that is `original` there, and `id` on the hub.
    pub fn config(&mut self, id: ObjectId, original: &ObjectId, cluster: &str, data: Option<Value>) {
        let config = self
            .configs
            .entry(id)
            .or_insert_with(|| Config { title: original.title(), data: BTreeMap::new() });
        config.data.insert(cluster.into(), data);
    }

    /// Makes a namespace a tenant that acts as this ServiceAccount on the cluster. Returns false if the namespace
    /// acts as another one already.
    pub fn tenant(&mut self, namespace: &str, account: &str, cluster: &str) -> bool {
        let (known, clusters) =
            self.tenants.entry(namespace.into()).or_insert_with(|| (account.into(), BTreeSet::new()));
        clusters.insert(cluster.into());
        known == account
    }

    /// What stands for a cluster's name in a template.
    fn variable(&self) -> String {
        match &self.cluster_label {
            Some(key) => format!("{{{{ cluster.labels['{key}'] }}}}"),
            None => "{{ cluster.name }}".into(),
        }
    }

    fn selectors(&self, names: &BTreeSet<String>) -> Value {
        let key = self.cluster_label.as_deref().unwrap_or(label::CLUSTER_NAME);
        match Vec::from_iter(names).as_slice() {
            [name] => json!([{"matchLabels": {key: name}}]),
            names => json!([{"matchExpressions": [{"key": key, "operator": "In", "values": names}]}]),
        }
    }

    /// Returns the ConfigMaps that are known, and the template for the name of each object that differs by cluster.
    fn config_maps(&mut self) -> (Vec<Value>, BTreeMap<ObjectId, String>) {
        let variable = self.variable();
        let mut objects = Vec::new();
        let mut templates = BTreeMap::new();
        for (id, Config { title, data }) in &self.configs {
            let first = data.values().next();
            let is_shared = data.len() == 1 || data.values().all(|own| own.is_some() && Some(own) == first);
            if !is_shared {
                templates.insert(id.clone(), format!("{}-{variable}", id.name));
            }
            let place = format!("{}/{}{}", id.namespace, id.name, if is_shared { "" } else { "-CLUSTER" });
            for (cluster, data) in data.iter().take(if is_shared { 1 } else { data.len() }) {
                let Some(data) = data else {
                    self.findings.step(title, format!("copy it to the hub as {place}"));
                    continue;
                };
                let name = if is_shared { id.name.clone() } else { format!("{}-{cluster}", id.name) };
                objects.push(object("v1", "ConfigMap", &id.namespace, &name, json!({"data": data})));
                self.findings.step(title, format!("from now on, edit its copy on the hub: {place}"));
            }
        }
        (objects, templates)
    }

    fn objects(&mut self) -> Vec<Value> {
        let mut objects = Vec::new();
        for (namespace, (account, clusters)) in &self.tenants {
            objects.push(object("v1", "Namespace", "", namespace, json!({})));
            let spec = json!({
                "namespaceSelectors": [{"matchLabels": {"kubernetes.io/metadata.name": namespace}}],
                "clusterSelectors": self.selectors(clusters),
                "serviceAccount": {"name": account},
            });
            objects.push(object(API_VERSION, "TenantGrant", "", namespace, json!({"spec": spec})));
        }
        let (config_maps, templates) = self.config_maps();
        objects.extend(config_maps);
        for ((namespace, name), spec) in &self.sources {
            if let Err(error) = serde_json::from_value::<SourceSpec>(spec.clone()) {
                self.findings.gap(&format!("Source {name}"), format!("the hub would refuse it: {error}"));
            }
            objects.push(object(API_VERSION, "Source", namespace, name, json!({"spec": spec})));
        }
        for merged in merge(std::mem::take(&mut self.definitions), &self.variable()) {
            let mut spec = merged.spec;
            spec["clusterSelectors"] = match merged.clusters {
                Clusters::Named(names) => self.selectors(&names),
                Clusters::Selected(selector) => json!([selector]),
            };
            for component in spec["components"].as_array_mut().into_iter().flatten() {
                for from in
                    component.get_mut("valuesFrom").and_then(Value::as_array_mut).into_iter().flatten()
                {
                    let id = ObjectId::new(text(&from["kind"]), &merged.namespace, text(&from["name"]));
                    if let Some(template) = templates.get(&id) {
                        from["name"] = json!(template);
                    }
                }
            }
            tidy(&mut spec);
            let title = format!("Delivery {}", merged.name);
            if let Err(error) = self.check(&spec, &merged.namespace) {
                self.findings.gap(&title, format!("the hub would refuse it: {error}"));
            }
            if spec["dryRun"] == true {
                self.findings
                    .step(&title, "it lacks something above, so it has dryRun; complete it, and remove that");
            }
            let mut delivery =
                object(API_VERSION, "Delivery", &merged.namespace, &merged.name, json!({"spec": spec}));
            if merged.allows_empty {
                delivery["metadata"]["annotations"] =
                    json!({spokesync_api::names::annotation::ALLOW_EMPTY: "true"});
            }
            objects.push(delivery);
        }
        objects
    }

    fn check(&self, spec: &Value, namespace: &str) -> Result<(), String> {
        let spec: DeliverySpec = serde_json::from_value(spec.clone()).map_err(|error| error.to_string())?;
        check(&spec, namespace, &self.system).map(drop).map_err(|status| status.message)
    }

    pub fn print(mut self) -> anyhow::Result<ExitCode> {
        let objects = self.objects();
        for object in &objects {
            output::print(&"---\n")?;
            output::Format::Yaml.print(object)?;
        }
        let number = |kind: &str| objects.iter().filter(|object| object["kind"] == kind).count();
        let deliveries = number("Delivery");
        eprint!("{}", self.findings);
        let noun = if deliveries == 1 { "Delivery" } else { "Deliveries" };
        eprintln!("Printed {} and {deliveries} {noun}.", count(number("Source"), "Source"));
        Ok(if self.findings.has_gaps() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
