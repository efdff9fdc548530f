//! Translates what Flux has on one cluster into definitions, and works out their order.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    installation::{FLUX_SYSTEM, Installation, KUSTOMIZATION, RELEASE, referent},
    kustomization, release,
    sources::{self, Translator},
};
use crate::import::{
    fields::{Fields, ObjectId, items},
    merge::{Definition, Destination},
    plan::Plan,
};

/// The kinds that are ready as soon as they exist.
const PASSIVE_KINDS: [&str; 12] = [
    "ClusterRole",
    "ClusterRoleBinding",
    "ConfigMap",
    "CustomResourceDefinition",
    "LimitRange",
    "Namespace",
    "NetworkPolicy",
    "ResourceQuota",
    "Role",
    "RoleBinding",
    "Secret",
    "ServiceAccount",
];

pub fn translate(installation: &Installation, plan: &mut Plan) {
    let mut definitions = BTreeMap::new();
    for (id, object) in &installation.objects {
        let title = id.title();
        match id.kind.as_str() {
            KUSTOMIZATION | RELEASE => match define(installation, object, plan) {
                Ok(Some(definition)) => drop(definitions.insert(id.clone(), definition)),
                Ok(None) => plan.findings.needless(&title, "it has nothing but Flux and Flux's objects"),
                Err(why) => plan.findings.gap(&title, format!("it is left out, as {why}")),
            },
            "ConfigMap" | "ExternalArtifact" | "HelmChart" => {}
            kind if sources::KINDS.contains(&kind) => {}
            "ArtifactGenerator" => {
                plan.findings.needless(&title, "a commit renders only the folders that it touches")
            }
            "Receiver" => {
                plan.findings.gap(&title, "give its Sources spec.webhook, and the sender their new URL")
            }
            _ => plan.findings.gap(&title, "this kind has no counterpart"),
        }
    }
    let order = Order { installation, defined: definitions.keys().cloned().collect() };
    for (id, mut definition) in definitions {
        for need in order.declared_needs(&id).filter(|need| !installation.objects.contains_key(need)) {
            plan.findings.gap(&id.title(), format!("spec.dependsOn: {} was not found", need.title()));
        }
        order.add_needs(&id, &mut BTreeSet::new(), &mut definition.needs);
        definition.needs.remove(&id);
        plan.definitions.push(definition);
    }
}

/// Translates a Kustomization or a HelmRelease. Returns `None` if nothing of it is left to deliver.
fn define(
    installation: &Installation,
    object: &Value,
    plan: &mut Plan,
) -> Result<Option<Definition>, String> {
    let mut fields = Fields::of(object);
    let id = fields.id.clone();
    let contents = installation.contents.get(&id);
    if release::installs_flux(&fields, installation)
        || contents.is_some_and(|contents| {
            contents.kinds.is_empty() && (contents.has_flux_objects || contents.has_flux)
        })
    {
        return Ok(None);
    }
    if !fields.peek("kubeConfig").is_null() {
        return Err(
            "spec.kubeConfig sends it to another cluster; write a Delivery that selects that one".into()
        );
    }
    if installation.unsubstituted.contains(&id) && object["spec"].to_string().contains("${") {
        fields.spoil("it has a ${variable} whose value is not in the files", &mut plan.findings);
    }
    if let Some(doubt) = installation.doubts.get(&id) {
        fields.spoil(doubt, &mut plan.findings);
    }
    let mut account = fields.text("serviceAccountName");
    if account.is_empty() {
        account = installation.default_account.clone().unwrap_or_default();
    }
    // With Flux's own accounts, it has all rights, as the agent does.
    let is_fluxs = id.namespace == FLUX_SYSTEM
        && ["kustomize-controller", "helm-controller"].contains(&account.as_str());
    let is_a_tenants = !account.is_empty() && !is_fluxs;
    if is_a_tenants && !plan.tenant(&id.namespace, &account, &installation.cluster) {
        fields.spoil(
            "spec.serviceAccountName: a tenant's namespace has one account, and it has another",
            &mut plan.findings,
        );
    }
    let namespace = if is_a_tenants { id.namespace.clone() } else { plan.system.clone() };
    let mut translator = Translator { installation, plan, namespace: &namespace };
    let mut spec = if id.kind == RELEASE {
        release::translate(&mut fields, &mut translator)?
    } else {
        kustomization::translate(&mut fields, &mut translator)?
    };
    spec["suspend"] = fields.flag("suspend").into();
    for need in fields.each("dependsOn") {
        fields.take(&format!("{need}.name"));
        fields.take(&format!("{need}.namespace"));
        fields.lost(
            &[&format!("{need}.readyExpr")],
            "it waits until its dependency is ready",
            &mut plan.findings,
        );
    }
    fields.needless(
        &["interval", "retryInterval"],
        "the agent watches its objects, and retries by itself",
        &mut plan.findings,
    );
    spec["dryRun"] = json!(!fields.finish(&mut plan.findings));
    Ok(Some(Definition {
        name: id.name.clone(),
        id,
        namespace,
        destination: Destination::Cluster(installation.cluster.clone()),
        spec,
        allows_empty: false,
        needs: BTreeSet::new(),
    }))
}

/// Flux nests its objects, and Deliveries are flat. So an object inherits what its parent waits for, and whoever waits
/// for a parent also waits for its children.
struct Order<'a> {
    installation: &'a Installation,
    defined: BTreeSet<ObjectId>,
}

impl Order<'_> {
    fn spec(&self, id: &ObjectId) -> &Value {
        self.installation.objects.get(id).map_or(&Value::Null, |object| &object["spec"])
    }

    fn declared_needs<'a>(&'a self, id: &'a ObjectId) -> impl Iterator<Item = ObjectId> {
        items(&self.spec(id)["dependsOn"]).iter().map(|need| referent(need, &id.kind, &id.namespace))
    }

    fn waits(&self, id: &ObjectId) -> bool {
        self.spec(id)["wait"] == true || !items(&self.spec(id)["healthChecks"]).is_empty()
    }

    /// Adds the definitions that must be ready before `id` is applied.
    fn add_needs(&self, id: &ObjectId, seen: &mut BTreeSet<ObjectId>, needs: &mut BTreeSet<ObjectId>) {
        if !seen.insert(id.clone()) {
            return;
        }
        for need in self.declared_needs(id) {
            self.add_awaited(&need, &mut BTreeSet::new(), needs);
            if !self.defined.contains(&need) {
                self.add_needs(&need, seen, needs);
            }
        }
        let Some(parent) = self.installation.parents.get(id) else { return };
        // A parent's workloads may become ready only with its children, which then cannot wait for them.
        let is_passive = |kind: &String| PASSIVE_KINDS.contains(&kind.as_str());
        let has_no_workloads = self
            .installation
            .contents
            .get(parent)
            .is_some_and(|contents| contents.kinds.iter().all(is_passive));
        if self.defined.contains(parent) && (has_no_workloads || !self.waits(parent)) {
            needs.insert(parent.clone());
        } else {
            self.add_needs(parent, seen, needs);
        }
    }

    /// Adds the definitions that are ready when Flux calls `id` ready.
    fn add_awaited(&self, id: &ObjectId, seen: &mut BTreeSet<ObjectId>, needs: &mut BTreeSet<ObjectId>) {
        if !seen.insert(id.clone()) {
            return;
        }
        if self.defined.contains(id) {
            needs.insert(id.clone());
        }
        let checks =
            items(&self.spec(id)["healthChecks"]).iter().map(|check| referent(check, "", &id.namespace));
        let children = self
            .installation
            .parents
            .iter()
            .filter(|(_, parent)| *parent == id)
            .map(|(child, _)| child.clone());
        let mut awaited = Vec::from_iter(checks);
        // An object that is not one of Flux's may come from any of the children.
        if self.spec(id)["wait"] == true
            || awaited.iter().any(|check| !self.installation.objects.contains_key(check))
        {
            awaited.extend(children);
        }
        for other in awaited {
            self.add_awaited(&other, seen, needs);
        }
    }
}
