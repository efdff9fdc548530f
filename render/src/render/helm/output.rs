//! A chart's objects, by where they will be on the cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;
use spokesync_api::{marks::Marks, names::annotation};
use spokesync_proto::{
    Digest, ObjectKey,
    wire::{Api, Expiry},
};

use super::{
    certificate::{Certificate, pem_blocks},
    fields::{Fields, fields, landings, title},
    pins::Pin,
    session::file_name,
    view::{Address, View},
};
use crate::{
    render::{clauses::Staged, scope::kinds_of},
    yaml::Object,
};

const WITNESSES: usize = 3;

/// Decides which API and namespace each of a chart's objects goes to.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub apis: &'a [Api],
    pub namespace: &'a str,
    /// Whether even an object that names another namespace goes to `namespace`.
    pub is_forced: bool,
}

impl Placement<'_> {
    /// Returns the object's address on the cluster. If the cluster does not serve the object's API version, the address
    /// has another version of the same kind.
    pub fn address(&self, object: &Value) -> Option<Address> {
        let api_version = object["apiVersion"].as_str()?;
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let apis = self.apis.iter().filter(|api| api.group == group && object["kind"] == *api.kind);
        let api = apis.max_by_key(|api| api.version == version)?.clone();
        let namespace = match object["metadata"]["namespace"].as_str() {
            _ if !api.namespaced => "",
            Some(given) if !given.is_empty() && !self.is_forced => given,
            _ => self.namespace,
        };
        let name = object["metadata"]["name"].as_str().filter(|name| !name.is_empty())?;
        Some(Address { api, namespace: namespace.into(), name: name.into() })
    }
}

pub fn is_hook(object: &Value) -> bool {
    object["metadata"]["annotations"][annotation::HELM_HOOK].is_string()
}

pub fn is_config(key: &ObjectKey) -> bool {
    matches!(key.kind.parts(), ("", "Secret" | "ConfigMap"))
}

pub struct Output {
    pub staged: Staged,
    /// Each object's address and its index in `staged.objects`, by the object's key as text. CRDs are left out.
    pub addresses: BTreeMap<String, (Address, usize)>,
}

impl Output {
    pub fn new(staged: Staged, placement: Placement<'_>) -> Self {
        let mut addresses = BTreeMap::new();
        for (index, Object { object, .. }) in staged.objects.iter().enumerate() {
            let Some(address) = placement.address(object).filter(|address| !address.key().kind.is_crd())
            else {
                continue;
            };
            // If a hook and an ordinary object have the same key, the ordinary object counts.
            let key = address.key().to_string();
            if !is_hook(object) || !addresses.contains_key(&key) {
                addresses.insert(key, (address, index));
            }
        }
        Self { staged, addresses }
    }

    pub fn objects(&self) -> impl Iterator<Item = (&String, &Address, &Value)> {
        self.addresses
            .iter()
            .map(|(key, (address, index))| (key, address, &self.staged.objects[*index].object))
    }

    pub fn secrets(&self) -> impl Iterator<Item = (&String, &Address, &Value)> {
        self.objects().filter(|(_, address, _)| address.key().kind.is_secret())
    }

    /// Returns the kinds that the CRDs in `crds/` define.
    pub fn kinds_of_its_crds(&self) -> Vec<Api> {
        let crds = self.staged.objects.iter().filter(|crd| self.staged.has_in_crds(&crd.object));
        crds.flat_map(|crd| kinds_of(&crd.object)).collect()
    }

    pub fn fields(&self) -> BTreeMap<String, Fields> {
        self.objects().map(|(key, _, object)| (key.clone(), fields(object))).collect()
    }

    /// Reads the objects with these keys from the cluster, and returns the fields of those that exist.
    pub async fn live(
        &self,
        view: &mut View<'_>,
        keys: BTreeSet<&String>,
    ) -> anyhow::Result<BTreeMap<String, Fields>> {
        let addresses = Vec::from_iter(
            keys.into_iter().filter_map(|key| Some((key.clone(), self.addresses.get(key)?.0.clone()))),
        );
        view.load(addresses.iter().map(|(_, address)| address.clone()).collect()).await?;
        Ok(addresses
            .into_iter()
            .filter_map(|(key, address)| Some((key, fields(view.one(&address)?))))
            .collect())
    }

    /// Returns the template files that have produced an object whose key `has` accepts.
    pub fn files(&self, has: impl Fn(&ObjectKey) -> bool) -> BTreeSet<String> {
        let indexes =
            self.addresses.values().filter(|(address, _)| has(&address.key())).map(|(_, index)| *index);
        indexes.map(|index| file_name(&self.staged.objects[index].place).into()).collect()
    }

    /// Applies the pins to the objects, and returns the pins that still hold.
    pub fn pin(&mut self, mut pins: Vec<Pin>) -> Vec<Pin> {
        pins.retain(|pin| {
            let object =
                self.addresses.get(&pin.object).map(|(_, index)| &mut self.staged.objects[*index].object);
            let field = object.and_then(|object| {
                let pointer = fields(object).remove(&pin.path)?.pointer;
                object.pointer_mut(&pointer)
            });
            field.is_some_and(|field| pin.apply(field))
        });
        pins
    }

    pub fn digest(&self) -> Digest {
        let digest_of = |Object { object, .. }: &Object| {
            let mut object = object.clone();
            object.sort_all_objects();
            Digest::of(object.to_string())
        };
        self.staged
            .objects
            .iter()
            .map(digest_of)
            .fold(Digest::default(), |sum, digest| sum.combine(digest, u128::wrapping_add))
    }

    /// Returns the keys of the hooks that have a time to live. See `Record::fleeting`.
    pub fn fleeting(&self) -> BTreeSet<String> {
        let expires = |(.., object): &(_, _, &Value)| {
            is_hook(object) && object["spec"]["ttlSecondsAfterFinished"].is_number()
        };
        self.objects().filter(expires).map(|(key, ..)| key.clone()).collect()
    }

    /// Returns the keys of the objects, other than Secrets, that hold any of these texts. See `Release::confidential`.
    pub fn holders(&self, texts: &[Vec<String>]) -> Vec<String> {
        let others = self.objects().filter(|(_, address, _)| !address.key().kind.is_secret());
        let others = others.map(|(key, _, object)| (key.clone(), fields(object))).collect();
        let holders = landings(texts, &others).into_iter().flatten().map(|landing| landing.place.object);
        BTreeSet::from_iter(holders).into_iter().collect()
    }

    /// Returns a few objects that an uninstall would have deleted. If they are on the cluster, so is the release.
    pub fn witnesses(&self) -> Vec<Address> {
        let is_uninstalled = |(_, address, object): &(_, &Address, &Value)| {
            address.api.namespaced
                && address.api.kind != "PersistentVolumeClaim"
                && !is_hook(object)
                && Marks::deserialize(&object["metadata"]).is_ok_and(|marks| !marks.forbid_deletion())
        };
        // A workload is the best evidence, so workloads come first.
        let mut witnesses =
            Vec::from_iter(self.objects().filter(is_uninstalled).map(|(_, address, _)| address.clone()));
        witnesses.sort_by_key(|address| address.api.group != "apps");
        witnesses.truncate(WITNESSES);
        witnesses
    }

    /// Returns the expiry of the certificate in the chart's Secrets that is due first. Certificates that come from
    /// `values` are left out.
    pub fn expiry(&self, values: &str) -> Option<Expiry> {
        let mut expiries = Vec::new();
        for (key, _, secret) in self.secrets() {
            for (path, field) in fields(secret) {
                let Some(text) = field.layers.get(1).filter(|text| pem_blocks(text).len() == 1) else {
                    continue;
                };
                let is_given = values.contains(&field.layers[0])
                    || text.lines().nth(1).is_some_and(|line| values.contains(line));
                if !is_given && let Some(certificate) = Certificate::parse(text) {
                    expiries.push(Expiry {
                        place: title(key, &path),
                        due: certificate.due(),
                        end: certificate.end,
                    });
                }
            }
        }
        expiries.into_iter().min_by_key(|expiry| expiry.due)
    }
}
