//! A Facade's spec, and the Delivery that each of its instances stands for.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use spokesync_api::{
    DeliverySpec, DeliveryStatus, FacadeSpec, LabelSelector, Reason,
    names::{is_label_value, label},
};
use spokesync_render::render::{compile_status_field, merge};
use spokesync_runtime::{Name, ResourceType};

use super::crd::{NARROWING, OWN_STATUS, generate_crd, has_status_field};
use crate::{
    model::Status,
    spec::{InstanceTerms, check},
};

const RESERVED_GROUPS: [&str; 4] = ["k8s.io", "kubernetes.io", "kubestellar.io", "spokesync.io"];

/// A Facade's spec, and what follows from it alone.
pub struct CompiledFacade {
    pub spec: FacadeSpec,
    /// `None` if its name or its group is refused. Neither can be changed, so it has never had an instance.
    pub resource: Option<ResourceType>,
    /// If it has a schema that makes sense.
    pub crd: Option<Value>,
    pub fault: Option<Status>,
}

impl CompiledFacade {
    /// `system` is the hub's namespace.
    pub fn new(name: &str, spec: FacadeSpec, system: &str) -> Self {
        let resource = ResourceType::new(&spec.group, &spec.version, &spec.names.kind, &spec.names.plural);
        let is_reserved = |group: &&str| format!(".{}", spec.group).ends_with(&format!(".{group}"));
        let refusal = match RESERVED_GROUPS.iter().any(is_reserved) {
            true => Some(format!("the group {} belongs to Kubernetes or to spokesync", spec.group)),
            false => (resource.to_string() != name).then(|| format!("its name must be {resource}")),
        };
        let (crd, error) = generate_crd(&spec).map_or_else(|error| (None, Some(error)), |crd| (crd, None));
        let mut own = Self { resource: refusal.is_none().then_some(resource), spec, crd, fault: None };
        own.fault = refusal
            .or(error)
            .or_else(|| own.status_fault())
            .map(|fault| Status::failed(Reason::InvalidSpec, fault));
        own.fault = own.fault.take().or_else(|| {
            match own.delivery(&Name::new(system, "instance"), &Value::Null, system) {
                Ok(sample) => check(&sample, system, system).err(),
                Err(error) => Some(Status::failed(Reason::InvalidSpec, error)),
            }
        });
        own
    }

    pub fn has_schema(&self) -> bool {
        self.spec.simple_schema.is_some() || self.spec.open_api_v3_schema.is_some()
    }

    fn status_fault(&self) -> Option<String> {
        self.spec.status_from.iter().find_map(|(name, source)| {
            let fault = match compile_status_field(source, &self.spec.names.plural) {
                _ if OWN_STATUS.contains(&name.as_str()) => "the hub writes this field itself".into(),
                _ if self.crd.as_ref().is_some_and(|crd| !has_status_field(crd, name)) => {
                    "the schema's status has no such field".into()
                }
                compiled => compiled.err()?,
            };
            Some(format!("statusFrom.{name}: {fault}"))
        })
    }

    /// What the instance of this name and spec stands for.
    pub fn delivery(&self, name: &Name, instance: &Value, system: &str) -> Result<DeliverySpec, String> {
        let with_defaults = |defaults: Value, own: &Map<String, Value>| {
            let mut fields = defaults.as_object().cloned().unwrap_or_default();
            fields.extend(own.clone());
            Value::from(fields)
        };
        let mut component = with_defaults(
            json!({"namespaceMode": "Inherit", "targetNamespace": name.namespace}),
            &self.spec.component,
        );
        let [mut values, mut own] =
            [&component["values"], instance].map(|map| map.as_object().cloned().unwrap_or_default());
        own.remove(NARROWING);
        merge(&mut values, own);
        (component["name"], component["values"]) = (json!(name.name), values.into());
        component["packageRef"] = json!({"name": self.spec.package_ref.name, "namespace": system});
        let to_the_hub = json!({"clusterSelectors": [{"matchLabels": {label::HUB_CLUSTER: "true"}}]});
        let mut delivery = with_defaults(to_the_hub, &self.spec.delivery);
        delivery["components"] = json!([component]);
        serde_json::from_value(delivery)
            .map_err(|error| format!("the Facade's component or delivery cannot be read: {error}"))
    }

    /// How the instance of this name and spec differs from a Delivery.
    pub fn terms(
        &self,
        facade: &Arc<str>,
        facade_generation: i64,
        name: &str,
        instance: &Value,
    ) -> InstanceTerms {
        let narrowing = serde_json::from_value::<Option<Vec<LabelSelector>>>(instance[NARROWING].clone());
        let fault = match &narrowing {
            _ if !is_label_value(name) => Some("its name must have at most 63 characters"),
            Err(_) => Some("spec.clusterSelectors is no list of selectors"),
            Ok(_) => None,
        };
        InstanceTerms {
            facade: facade.clone(),
            facade_generation,
            refusal: fault.map(|fault| Status::failed(Reason::InvalidSpec, fault)),
            narrowing: narrowing.ok().flatten(),
            service_account: self.spec.service_account.clone(),
            plural: self.spec.names.plural.clone(),
            status_from: self.spec.status_from.clone(),
        }
    }
}

/// What an instance's status has of a Delivery's.
pub fn read_status(status: &Map<String, Value>) -> DeliveryStatus {
    let mut own = json!(DeliveryStatus::default());
    OWN_STATUS
        .iter()
        .filter_map(|name| status.get_key_value(*name))
        .for_each(|(name, value)| own[name] = value.clone());
    serde_json::from_value(own).unwrap_or_default()
}

pub fn write_status(status: &DeliveryStatus) -> impl Iterator<Item = (String, Value)> {
    let mut all = json!(status);
    OWN_STATUS.into_iter().filter_map(move |name| Some((name.into(), all.get_mut(name)?.take())))
}
