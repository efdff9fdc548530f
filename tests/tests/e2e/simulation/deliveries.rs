//! A user of Deliveries, and what each cluster is to have by that user's edits.
//!
//! | Owner | Has |
//! |---|---|
//! | `base` | two stages from git, with hooks before, after and at deletion |
//! | `app` | the same repository through another Source; it depends on `base`, may have a rollout, and gains and loses a component |
//! | `odd` | a neighbour in that repository, which is often broken |
//! | `left`, `right` | the object `relabelled`, each on the clusters of its side |
//! | `varied` | the folder that a cluster's label `tier` names. The label is sometimes missing, or names no folder |
//! | `inline`, and the policy `p` | the object `handed`, in turns |
//! | `keeper` | `deletionPolicy: Orphan` |
//! | `stepwise` | a Package whose versions may not be skipped |
//! | a Facade's instance, a tenant's Delivery | one object each |

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    CLUSTERS, Placed, World,
    cluster::Cluster,
    hub::{CRDS, Side, is_deleting},
};

/// They are in the folder of `base` or of `app`, or in neither.
const ROVERS: [&str; 3] = ["a", "b", "c"];
pub const FACADE: &str = "boxes.example.org";
const LAST_PACKAGE: u64 = 4;

#[derive(Default)]
pub struct Author {
    version: u64,
    /// The version of what is in each folder of the repository.
    versions: BTreeMap<&'static str, u64>,
    rovers: BTreeMap<&'static str, &'static str>,
    broken: BTreeSet<&'static str>,
    /// The clusters whose last good `tier` was `large`.
    large: BTreeSet<&'static str>,
    /// Since the fleet last settled. The hub cannot follow an object that moves twice before it has seen once.
    moved: BTreeSet<&'static str>,
    /// An instance went with its CRD, and has not been made again.
    has_lost_its_box: bool,
    rollout: Value,
}

pub fn object(name: &str, version: impl ToString, annotations: Value) -> String {
    let data = json!({"version": version.to_string(), "fixed": "yes"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "annotations": annotations}, "data": data}).to_string()
}

pub fn inline(objects: &[&str]) -> Value {
    json!([{"manifests": {"inline": Vec::from_iter(objects.iter().map(|name| object(name, 1, json!({})))).join("\n")}}])
}

pub fn folder(source: &str, path: &str) -> Value {
    json!({"sourceRef": {"name": source}, "manifests": {"path": path}, "substitute": true})
}

pub fn component(name: &str, stages: Value) -> Value {
    json!({"name": name, "targetNamespace": "shop", "stages": stages})
}

pub fn deliver(hub: &mut Side, name: &str, mut spec: Value) {
    if hub.store.get("deliveries", name).is_some_and(is_deleting) {
        return;
    }
    if spec["clusterSelectors"].is_null() {
        spec["clusterSelectors"] = json!([{}]);
    }
    hub.write("deliveries", name, Some(json!({"spec": spec})));
}

fn living<'a>(hub: &'a Side, resource: &str, name: &str) -> Option<&'a Value> {
    hub.store.get(resource, name).filter(|object| !is_deleting(object))
}

pub fn reconcile(hub: &mut Side, resource: &str, name: &str, random: &mut Rng) {
    if living(hub, resource, name).is_some() {
        let annotations = json!({"spokesync.io/reconcile-at": random.u64(..).to_string()});
        hub.write(resource, name, Some(json!({"metadata": {"annotations": annotations}})));
    }
}

impl Author {
    fn next_version(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    fn commit(&mut self, hub: &mut Side, touched: &[&'static str]) {
        let version = self.next_version();
        self.versions.extend(touched.iter().map(|folder| (*folder, version)));
        let own = |folder, name| object(name, self.versions[folder], json!({}));
        // A Delivery that is made anew runs its hooks again, so they say which one they are of.
        let hook = |name, phase| {
            let annotations = json!({"argocd.argoproj.io/hook": phase, "life": "${life}"});
            object(name, self.versions["base"], annotations)
        };
        let mut files = BTreeMap::from([
            ("base/1/own.yaml".to_owned(), [own("base", "first"), hook("hook-before", "PreSync")].join("\n")),
            (
                "base/2/own.yaml".to_owned(),
                [own("base", "second"), hook("hook-after", "PostSync"), hook("hook-last", "PreDelete")]
                    .join("\n"),
            ),
            ("app/own.yaml".to_owned(), own("app", "main")),
            ("odd/own.yaml".to_owned(), own("odd", "neighbour")),
            ("tiers/small/own.yaml".to_owned(), object("tiered", 1, json!({}))),
            ("tiers/large/own.yaml".to_owned(), object("tiered", 1, json!({}))),
            ("tiers/large/more.yaml".to_owned(), object("surplus", 1, json!({}))),
        ]);
        let place = |folder: &str| if folder == "base" { "base/2".into() } else { folder.to_owned() };
        files.extend(
            self.rovers
                .iter()
                .map(|(name, folder)| (format!("{}/{name}.yaml", place(folder)), own(folder, name))),
        );
        files.extend(self.broken.iter().map(|folder| (format!("{folder}/broken.yaml"), "kind: [".into())));
        hub.commit(version, files);
        trace!("commit {version}: {:?}, broken: {:?}", self.rovers, self.broken);
    }

    fn create_base_and_app(&mut self, hub: &mut Side) {
        let mut base = component("base", json!([folder("one", "base/1"), folder("one", "base/2")]));
        base["values"] = json!({"life": self.next_version()});
        deliver(hub, "system/base", json!({"components": [base]}));
        self.set_app(hub, true);
    }

    fn set_app(&self, hub: &mut Side, has_extra: bool) {
        let extra = has_extra.then(|| component("extra", inline(&["extra"])));
        let components =
            Vec::from_iter([component("main", json!([folder("two", "app")]))].into_iter().chain(extra));
        deliver(
            hub,
            "system/app",
            json!({"components": components, "dependsOn": [{"name": "base"}], "rollout": self.rollout}),
        );
    }

    /// The taker is written first, so that someone wants the object at every moment.
    fn hand_over(&mut self, hub: &mut Side, to_the_policy: bool) {
        let handed = json!({"metadata": {"namespace": "shop"}, "data": {"version": "1", "fixed": "yes"}});
        let objects: &[&str] = if to_the_policy { &["stays"] } else { &["stays", "handed"] };
        if to_the_policy {
            hub.write("configmaps", "handed", Some(handed));
        }
        deliver(hub, "system/inline", json!({"components": [component("c", inline(objects))]}));
        if !to_the_policy {
            hub.write("configmaps", "handed", None);
        }
    }

    fn set_package(hub: &mut Side, version: u64) {
        let component =
            json!({"name": "c", "targetNamespace": "shop", "packageRef": {"name": format!("v{version}")}});
        deliver(hub, "system/stepwise", json!({"components": [component]}));
    }

    fn set_tier(&mut self, hub: &mut Side, cluster: &'static str, tier: Option<&str>) {
        match tier {
            Some("large") => drop(self.large.insert(cluster)),
            Some("small") => drop(self.large.remove(cluster)),
            _ => {}
        }
        hub.write("workloadclusters", cluster, Some(json!({"metadata": {"labels": {"tier": tier}}})));
    }

    fn mend_tiers(&mut self, hub: &mut Side) {
        for cluster in CLUSTERS {
            self.set_tier(hub, cluster, Some(if self.large.contains(cluster) { "large" } else { "small" }));
        }
    }

    fn toggle_box(&mut self, hub: &mut Side) {
        if hub.store.get("boxes", "system/box").is_some() {
            hub.write("boxes", "system/box", None);
        } else if living(hub, CRDS, FACADE).is_some() {
            hub.write("boxes", "system/box", Some(json!({"spec": {"size": 1}})));
            self.has_lost_its_box = false;
        }
    }

    pub fn toggle_grant(hub: &mut Side) {
        let spec =
            json!({"namespaceSelectors": [{"matchLabels": {"tenant": "yes"}}], "clusterSelectors": [{}]});
        hub.write(
            "tenantgrants",
            "team",
            hub.store.get("tenantgrants", "team").is_none().then(|| json!({"spec": spec})),
        );
    }

    pub fn edit(&mut self, hub: &mut Side, random: &mut Rng) {
        let rover = random.choice(ROVERS).unwrap();
        let cluster = random.choice(CLUSTERS).unwrap();
        match random.u32(..28) {
            0..3 => self.commit(hub, &[random.choice(["base", "app", "odd"]).unwrap()]),
            3..9 if self.moved.insert(rover) => {
                let to = random.choice([Some("base"), Some("app"), Some("base"), Some("app"), None]).unwrap();
                let from = self.rovers.remove(rover);
                self.rovers.extend(to.map(|folder| (rover, folder)));
                if to == Some("app") && random.u32(..4) == 0 {
                    self.broken.insert("app");
                }
                self.commit(hub, &Vec::from_iter(from.into_iter().chain(to)));
                reconcile(hub, "sources", random.choice(["system/one", "system/two"]).unwrap(), random);
            }
            9..11 => {
                let folder = random.choice(["odd", "odd", "app"]).unwrap();
                if !self.broken.remove(folder) {
                    self.broken.insert(folder);
                }
                self.commit(hub, &[folder]);
            }
            11..13 => reconcile(hub, "sources", random.choice(["system/one", "system/two"]).unwrap(), random),
            13 if living(hub, "deliveries", "system/base").is_some() => {
                ["system/app", "system/base"].iter().for_each(|name| hub.write("deliveries", name, None))
            }
            13..15
                if hub
                    .store
                    .get("deliveries", "system/base")
                    .or(hub.store.get("deliveries", "system/app"))
                    .is_none() =>
            {
                self.create_base_and_app(hub)
            }
            15 if living(hub, "deliveries", "system/app").is_some() => self.set_app(hub, random.bool()),
            16..18 if self.moved.insert(cluster) => {
                let labels = json!({"side": random.choice(["left", "right"])});
                hub.write("workloadclusters", cluster, Some(json!({"metadata": {"labels": labels}})));
            }
            18..20 if self.moved.insert("handed") => {
                self.hand_over(hub, hub.store.get("configmaps", "handed").is_none())
            }
            20 if hub.store.get("deliveries", "system/keeper").is_none() => {
                deliver(hub, "system/keeper", json!({"components": [component("c", inline(&["orphan"]))]}))
            }
            20 => {
                deliver(hub, "system/keeper", json!({"deletionPolicy": "Orphan"}));
                hub.write("deliveries", "system/keeper", None);
            }
            21 => Self::set_package(hub, (package_version(hub) + random.u64(1..3)).min(LAST_PACKAGE)),
            22 => self.toggle_box(hub),
            23 if living(hub, CRDS, FACADE).is_some() && living(hub, "boxes", "system/box").is_some() => {
                self.has_lost_its_box = true;
                hub.delete_crd(FACADE);
            }
            24 => Self::toggle_grant(hub),
            25..27 => {
                let tier =
                    random.choice([Some("small"), Some("large"), Some("typo"), Some(""), None]).unwrap();
                self.set_tier(hub, cluster, tier);
            }
            _ => {}
        }
    }

    /// With the version of each.
    pub fn wanted(&self, hub: &Side) -> BTreeMap<Placed, u64> {
        let has = |name| living(hub, "deliveries", name).is_some();
        let has_extra = living(hub, "deliveries", "system/app")
            .is_some_and(|app| app["spec"]["components"][1].is_object());
        let base = self.versions["base"];
        let app = self.versions["app"];
        let mut all = vec![
            ("first", base, has("system/base")),
            ("second", base, has("system/base")),
            ("main", app, has("system/app")),
            ("extra", 1, has_extra),
            ("neighbour", self.versions["odd"], true),
            ("relabelled", 1, true),
            ("tiered", 1, true),
            ("stays", 1, true),
            ("handed", 1, true),
            ("orphan", 1, has("system/keeper")),
            ("packaged", package_version(hub), true),
            ("boxed", 1, living(hub, "boxes", "system/box").is_some() || self.has_lost_its_box),
            ("tenants", 1, hub.store.get("tenantgrants", "team").is_some()),
        ];
        // A move presumes that both owners are there.
        all.extend(
            self.rovers.iter().map(|(name, folder)| (*name, self.versions[folder], has("system/base"))),
        );
        all.retain(|(_, _, is_wanted)| *is_wanted);
        CLUSTERS
            .into_iter()
            .flat_map(|cluster| all.iter().map(move |(name, version, _)| ((cluster, *name), *version)))
            .chain(self.large.iter().map(|cluster| ((*cluster, "surplus"), 1)))
            .collect()
    }
}

/// Each instance delivers the object `boxed`.
pub fn offer_boxes(hub: &mut Side) {
    hub.write(
        "packages",
        "system/box",
        Some(json!({"spec": {"family": "box", "version": "1.0.0", "stages": inline(&["boxed"])}})),
    );
    let facade = json!({
        "group": "example.org", "names": {"kind": "Box", "plural": "boxes"}, "simpleSchema": {"spec": {"size": "integer"}},
        "delivery": {"clusterSelectors": [{}]}, "component": {"targetNamespace": "shop"}, "packageRef": {"name": "box"},
    });
    hub.write("facades", FACADE, Some(json!({"spec": facade})));
}

fn package_version(hub: &Side) -> u64 {
    let name = &hub.store.get("deliveries", "system/stepwise").unwrap()["spec"]["components"][0]["packageRef"]
        ["name"];
    name.as_str().unwrap()[1..].parse().unwrap()
}

fn version_of(object: &Value) -> u64 {
    object["data"]["version"].as_str().unwrap().parse().unwrap()
}

impl Cluster {
    /// Before an apply lands.
    pub fn check_order(&mut self, name: &str, object: &Value) {
        let version = version_of(object);
        let has = |name| self.objects.get(name).map(version_of);
        match name {
            "hook-before"
                if self
                    .hooks
                    .iter()
                    .any(|(_, _, life)| *life == object["metadata"]["annotations"]["life"]) =>
            {
                assert!(has("first") < Some(version), "{name} ran after its stage")
            }
            "second" => assert!(has("first") >= Some(version), "a stage has overtaken the one before it"),
            "hook-after" => assert_eq!(has("second"), Some(version), "{name} ran before its stage"),
            "hook-last" => {
                assert!(self.allowances["first"].removals > 0, "{name} ran although nothing was deleted")
            }
            "packaged" => assert!(
                has(name).is_none_or(|earlier| version <= earlier + 1),
                "a version of the Package was skipped"
            ),
            _ => {}
        }
        if name.starts_with("hook") {
            let life = object["metadata"]["annotations"]["life"].as_str().unwrap().to_owned();
            assert!(
                self.hooks.insert((name.into(), version, life)),
                "{name} ran twice for version {version}"
            );
        }
    }
}

impl World {
    pub(super) fn begin_deliveries(&mut self) {
        let hub = &mut self.hub;
        let mut author = Author::default();
        hub.watches_overtake = true;
        self.clusters.iter_mut().for_each(|cluster| cluster.has_deliveries = true);
        if self.random.bool() {
            let canary = json!({"name": "canary", "clusterSelectors": [{"matchLabels": {"spokesync.io/name": "east"}}]});
            let on_failure = self.random.choice(["Halt", "Rollback"]);
            author.rollout = json!({"steps": [canary], "minReadyDuration": "0s", "progressDeadline": "20s", "onFailure": on_failure});
        }
        author.rovers = [("a", "base"), ("b", "app")].into();
        author.commit(hub, &["base", "app", "odd"]);
        for name in ["system/one", "system/two"] {
            hub.write(
                "sources",
                name,
                Some(json!({"spec": {"git": {"url": "https://git.example.org/fleet"}, "interval": "30s"}})),
            );
        }
        author.create_base_and_app(hub);
        deliver(hub, "system/odd", json!({"components": [component("c", json!([folder("one", "odd")]))]}));
        for (side, cluster) in ["left", "right"].into_iter().zip(CLUSTERS) {
            hub.write("workloadclusters", cluster, Some(json!({"metadata": {"labels": {"side": side}}})));
            let spec = json!({"clusterSelectors": [{"matchLabels": {"side": side}}], "components": [component("c", inline(&["relabelled"]))]});
            deliver(hub, &format!("system/{side}"), spec);
        }
        author.large.insert(CLUSTERS[0]);
        author.mend_tiers(hub);
        let varied = component("c", json!([folder("one", "tiers/{{ cluster.labels.tier }}")]));
        deliver(hub, "system/varied", json!({"components": [varied]}));
        let policy = json!({"clusterSelectors": [{}], "downsync": [{"resources": ["configmaps"], "namespaces": ["shop"]}]});
        hub.write("bindingpolicies", "p", Some(json!({"spec": policy})));
        author.hand_over(hub, true);
        for version in 1..=LAST_PACKAGE {
            let stages = json!([{"manifests": {"inline": object("packaged", version, json!({}))}}]);
            let spec = json!({"family": "f", "version": format!("{version}.0.0"), "upgradesFrom": format!(">={}.0.0", version - 1), "stages": stages});
            hub.write("packages", &format!("system/v{version}"), Some(json!({"spec": spec})));
        }
        Author::set_package(hub, 1);
        offer_boxes(hub);
        hub.write("namespaces", "team", Some(json!({"metadata": {"labels": {"tenant": "yes"}}})));
        Author::toggle_grant(hub);
        deliver(hub, "team/own", json!({"components": [component("c", inline(&["tenants"]))]}));
        self.author = Some(author);
        self.account();
        self.settle_deliveries();
    }

    fn author(&mut self) -> &mut Author {
        self.author.as_mut().unwrap()
    }

    /// A rollback removes what the rollout has added, and nothing that was there before.
    pub(super) fn allow_for_a_rollback(&mut self) {
        let Some(app) = self.hub.store.get("deliveries", "system/app") else {
            return;
        };
        if self.author.is_some() && app["status"]["rollout"]["state"] == "RolledBack" {
            for allowance in self.clusters.iter_mut().flat_map(|cluster| cluster.allowances.values_mut()) {
                if allowance.is_new {
                    allowance.removals = allowance.removals.max(1);
                }
            }
        }
    }

    fn managed(&self) -> BTreeMap<(&'static str, &str), u64> {
        let objects = CLUSTERS
            .into_iter()
            .zip(&self.clusters)
            .flat_map(|(name, cluster)| cluster.objects.iter().map(move |own| (name, own)));
        let is_managed = |object: &Value| {
            object["metadata"]["labels"]["spokesync.io/managed"] == "true" && object["data"].is_object()
        };
        let managed = objects.filter(|(_, (name, object))| is_managed(object) && !name.starts_with("hook"));
        managed.map(|(cluster, (name, object))| ((cluster, name.as_str()), version_of(object))).collect()
    }

    /// Whatever is no longer wanted has gone, or the hub says why not.
    fn expect_nothing_hidden(&self) {
        let wanted = self.author.as_ref().unwrap().wanted(&self.hub);
        for (placed @ (cluster, name), _) in self.managed() {
            let status = &self.hub.store.get("workloadclusters", cluster).unwrap()["status"];
            let mut blocked = status["blockedRemovals"]["objects"].as_array().into_iter().flatten();
            let owners: &[&str] = match name {
                "boxed" => &["box"],
                "surplus" => &["varied"],
                "main" | "extra" => &["app"],
                _ => &["base", "app"],
            };
            let mut units = status["units"].as_array().into_iter().flatten();
            let is_shown = blocked.any(|object| object["name"] == name)
                || status["heldDeletions"].is_object()
                || units.any(|unit| {
                    unit["state"] != "Ready" && owners.iter().any(|owner| unit["owner"]["name"] == *owner)
                });
            assert!(
                wanted.keys().any(|own| *own == placed) || is_shown,
                "{name} stays on {cluster}, unseen: {status}"
            );
        }
    }

    pub(super) fn settle_deliveries(&mut self) {
        self.hub.git_is_down = false;
        self.calm_down();
        self.expect_nothing_hidden();

        let mut author = self.author.take().unwrap();
        let mended = Vec::from_iter(std::mem::take(&mut author.broken));
        author.commit(&mut self.hub, &mended);
        author.mend_tiers(&mut self.hub);
        if author.has_lost_its_box {
            author.toggle_box(&mut self.hub);
        }
        self.hub.write(
            "facades",
            FACADE,
            Some(json!({"metadata": {"annotations": {"spokesync.io/crd-deleted": null}}})),
        );
        let wanted = author.wanted(&self.hub);
        self.author = Some(author);
        self.account();

        for _ in 0..8 {
            self.calm_down();
            if self.managed() == wanted && self.unsettled_delivery().is_none() {
                break;
            }
            // Faults, and the long pauses here, can fail a good rollout.
            reconcile(&mut self.hub, "deliveries", "system/app", &mut self.random);
            self.run_briskly();
        }
        assert_eq!(self.unsettled_delivery(), None);
        assert_eq!(self.managed(), wanted);
        let (base, has_base) =
            (self.author().versions["base"], self.hub.store.get("deliveries", "system/base").is_some());
        for (name, cluster) in CLUSTERS.into_iter().zip(&mut self.clusters) {
            let has_run =
                |hook: &str| cluster.hooks.iter().any(|(own, version, _)| own == hook && *version == base);
            assert!(
                !has_base || has_run("hook-before") && has_run("hook-after"),
                "a hook has not run on {name}"
            );
            assert!(
                has_base || cluster.objects.keys().all(|own| !own.starts_with("hook")),
                "a hook is left on {name}"
            );
            let left = &self.hub.store.get("workloadclusters", name).unwrap()["status"]["leftInPlace"];
            let is_orphaned =
                cluster.objects.contains_key("orphan") && !wanted.contains_key(&(name, "orphan"));
            assert_eq!(left["objects"][0]["name"] == "orphan", is_orphaned, "{left}");
            for allowance in cluster.allowances.values_mut() {
                allowance.removals = 0;
                allowance.is_new = false;
            }
        }
        self.author().moved.clear();
    }

    /// One that selects some cluster, and does not say that all is done.
    pub(super) fn unsettled_delivery(&self) -> Option<String> {
        let deliveries = self.hub.store.objects.iter().filter(|((of, _), _)| of == "deliveries");
        let mut unsettled = deliveries.filter(|(_, delivery)| {
            let status = &delivery["status"];
            is_deleting(delivery)
                || !status["summary"]["removing"].is_null()
                || status["summary"]["selected"] != 0 && status["complianceState"] != "Compliant"
                || status["rollout"].is_object() && status["rollout"]["state"] != "Complete"
        });
        unsettled.next().map(|((_, name), delivery)| format!("{name}: {}", delivery["status"]))
    }
}
