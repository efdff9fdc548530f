//! CustomTransforms.

use std::{collections::BTreeMap, sync::Arc};

use spokesync_api::{CustomTransform, CustomTransformSpec, CustomTransformStatus};

use super::{Hub, Write, WriteKey};
use crate::customize::{self, Removal};

pub struct Compiled {
    spec: CustomTransformSpec,
    removals: Vec<Removal>,
    errors: Vec<String>,
}

impl Compiled {
    fn resource(&self) -> (String, String) {
        (self.spec.api_group.clone(), self.spec.resource.clone())
    }
}

impl Hub {
    pub(super) fn update_transform(&mut self, name: &Arc<str>) {
        self.pacer.mark(WriteKey::Transform(name.clone()), self.now.instant);
        let spec = self.transforms.get(name).and_then(|record| record.spec.as_ref().ok());
        if self.compiled_transforms.get(name).map(|compiled| &compiled.spec) == spec {
            return;
        }
        self.compiled_transforms.remove(name);
        if let Some(spec) = spec {
            let (removals, errors) = customize::compile(name, spec);
            self.compiled_transforms.insert(name.clone(), Compiled { spec: spec.clone(), removals, errors });
        }
        self.pending.transforms = true;
    }

    pub(super) fn apply_transforms(&mut self) {
        let mut removals = BTreeMap::<_, Vec<_>>::new();
        for (name, compiled) in &self.compiled_transforms {
            removals.entry(compiled.resource()).or_default().extend_from_slice(&compiled.removals);
            self.pacer.mark(WriteKey::Transform(name.clone()), self.now.instant);
        }
        let removals = removals.into_iter().map(|(resource, removals)| (resource, removals.into())).collect();
        self.customizer.set_removals(removals, &self.resolver);
    }

    pub(super) fn transform_errors(&self, name: &str) -> Vec<String> {
        let malformed = self.transforms.get(name).and_then(|record| record.spec.as_ref().err());
        let compiled = self.compiled_transforms.get(name).into_iter();
        compiled.flat_map(|compiled| &compiled.errors).chain(malformed).cloned().collect()
    }

    pub(super) fn transform_write(&self, name: &str) -> Option<Write> {
        let (record, compiled) = (self.transforms.get(name)?, self.compiled_transforms.get(name));
        let rivals = self
            .compiled_transforms
            .iter()
            .filter(|(_, other)| Some(other.resource()) == compiled.map(Compiled::resource));
        let rivals: Vec<_> = rivals.map(|(name, _)| &**name).collect();
        let warning = (rivals.len() > 1).then(|| {
            format!("several CustomTransforms apply to this resource, in this order: {}", rivals.join(", "))
        });
        let status = CustomTransformStatus {
            observed_generation: record.generation,
            errors: self.transform_errors(name),
            warnings: warning.into_iter().collect(),
        };
        Some(record.write::<CustomTransform>(record.set_status(status)))
    }
}
