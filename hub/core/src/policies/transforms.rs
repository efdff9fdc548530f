//! CustomTransforms, and their status.

use std::{collections::BTreeMap, mem, sync::Arc};

use spokesync_api::{CustomTransform, CustomTransformSpec, CustomTransformStatus};
use spokesync_runtime::watch::WatchEvent;

use super::customize::{Removal, Removals, compile_removals};
use crate::{
    effects::Effects,
    model::{Table, Write, WriteKey},
    queue::Urgency,
};

#[derive(Default)]
pub struct Transforms {
    records: Table<CustomTransformSpec, CustomTransformStatus>,
    compiled: BTreeMap<Arc<str>, CompiledTransform>,
    has_changed: bool,
}

struct CompiledTransform {
    spec: CustomTransformSpec,
    removals: Vec<Removal>,
    errors: Vec<String>,
}

impl CompiledTransform {
    fn resource(&self) -> (String, String) {
        (self.spec.api_group.clone(), self.spec.resource.clone())
    }
}

impl Transforms {
    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.records.keys()
    }

    /// The CustomTransforms that apply to this resource, in the order in which they are applied.
    pub fn of_resource<'a>(
        &'a self,
        group: &'a str,
        plural: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a CustomTransformSpec)> {
        let specs = self.compiled.iter().map(|(name, compiled)| (&**name, &compiled.spec));
        specs.filter(move |(_, spec)| spec.api_group == group && spec.resource == plural)
    }

    pub fn errors(&self, name: &str) -> Vec<String> {
        let malformed = self.records.get(name).and_then(|record| record.spec.as_ref().err());
        let compiled = self.compiled.get(name).into_iter();
        compiled.flat_map(|compiled| &compiled.errors).chain(malformed).cloned().collect()
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.records.update(event) {
            fx.request_write(WriteKey::Transform(name.clone()), Urgency::Outcome);
            let spec = self.records.get(&name).and_then(|record| record.spec.as_ref().ok());
            if self.compiled.get(&name).map(|compiled| &compiled.spec) == spec {
                continue;
            }
            self.compiled.remove(&name);
            if let Some(spec) = spec {
                let (removals, errors) = compile_removals(&name, spec);
                self.compiled.insert(name, CompiledTransform { spec: spec.clone(), removals, errors });
            }
            self.has_changed = true;
        }
    }

    /// Returns all removals, if any transform has changed.
    pub fn sync(&mut self, fx: &mut Effects) -> Option<Removals> {
        if !mem::take(&mut self.has_changed) {
            return None;
        }
        let mut removals = BTreeMap::<_, Vec<_>>::new();
        for (name, compiled) in &self.compiled {
            removals.entry(compiled.resource()).or_default().extend_from_slice(&compiled.removals);
            // Each transform's status names the other transforms for the same resource, so it may change too.
            fx.request_write(WriteKey::Transform(name.clone()), Urgency::Outcome);
        }
        Some(removals.into_iter().map(|(resource, removals)| (resource, removals.into())).collect())
    }

    pub fn write(&self, name: &str) -> Option<Write> {
        let record = self.records.get(name)?;
        let rivals = record.spec.iter().flat_map(|spec| self.of_resource(&spec.api_group, &spec.resource));
        let rivals = Vec::from_iter(rivals.map(|(name, _)| name));
        let mut warnings = Vec::new();
        if rivals.len() > 1 {
            let order = rivals.join(", ");
            warnings.push(format!("several CustomTransforms apply to this resource, in this order: {order}"));
        }
        let status = CustomTransformStatus {
            observed_generation: record.generation,
            errors: self.errors(name),
            warnings,
        };
        Some(record.write::<CustomTransform>(record.set_status(status)))
    }
}
