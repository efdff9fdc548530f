//! A Facade's spec, and the Delivery that each of its instances stands for.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use spokesync_api::{
    DeliverySpec, DeliveryStatus, FacadeSpec, History, LabelSelector, Reason,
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
    /// The resource of the Facade's instances, or `None` if the Facade's name or group is refused. Neither can be
    /// changed, so such a Facade has never had an instance.
    pub resource: Option<ResourceType>,
    /// The generated CRD, if the Facade has a valid schema.
    pub crd: Option<Value>,
    pub fault: Option<Status>,
}

impl CompiledFacade {
    /// Compiles and checks a Facade's spec. `system` is the hub's namespace.
    pub fn new(name: &str, spec: FacadeSpec, system: &str) -> Self {
        let resource = ResourceType::new(&spec.group, &spec.version, &spec.names.kind, &spec.names.plural);
        let is_reserved = |group: &&str| format!(".{}", spec.group).ends_with(&format!(".{group}"));
        let refusal = if RESERVED_GROUPS.iter().any(is_reserved) {
            Some(format!("the group {} belongs to Kubernetes or to spokesync", spec.group))
        } else if resource.to_string() != name {
            Some(format!("its name must be {resource}"))
        } else {
            None
        };
        let (crd, error) = match generate_crd(&spec) {
            Ok(crd) => (crd, None),
            Err(error) => (None, Some(error)),
        };
        let mut facade = Self { resource: refusal.is_none().then_some(resource), spec, crd, fault: None };
        facade.fault = match refusal.or(error).or_else(|| facade.status_fault()) {
            Some(fault) => Some(Status::failed(Reason::InvalidSpec, fault)),
            None => facade.delivery_fault(system),
        };
        facade
    }

    pub fn has_schema(&self) -> bool {
        self.spec.simple_schema.is_some() || self.spec.open_api_v3_schema.is_some()
    }

    /// What is wrong with the Delivery that an instance with an empty spec would stand for.
    fn delivery_fault(&self, system: &str) -> Option<Status> {
        match self.delivery(&Name::new(system, "instance"), &Value::Null, system) {
            Ok(sample) => check(&sample, system, system).err(),
            Err(error) => Some(Status::failed(Reason::InvalidSpec, error)),
        }
    }

    fn status_fault(&self) -> Option<String> {
        self.spec.status_from.iter().find_map(|(name, source)| {
            let fault = if OWN_STATUS.contains(&name.as_str()) {
                "the hub writes this field itself".into()
            } else if self.crd.as_ref().is_some_and(|crd| !has_status_field(crd, name)) {
                "the schema's status has no such field".into()
            } else {
                compile_status_field(source, &self.spec.names.plural).err()?
            };
            Some(format!("statusFrom.{name}: {fault}"))
        })
    }

    /// The spec of the Delivery that an instance stands for. `instance` is the instance's spec.
    pub fn delivery(&self, name: &Name, instance: &Value, system: &str) -> Result<DeliverySpec, String> {
        let with_defaults = |defaults: Value, overrides: &Map<String, Value>| {
            let mut fields = defaults.as_object().cloned().unwrap_or_default();
            fields.extend(overrides.clone());
            Value::from(fields)
        };
        let mut component = with_defaults(
            json!({"namespaceMode": "Inherit", "targetNamespace": name.namespace}),
            &self.spec.component,
        );
        let mut values = component["values"].as_object().cloned().unwrap_or_default();
        let mut instance_values = instance.as_object().cloned().unwrap_or_default();
        instance_values.remove(NARROWING);
        merge(&mut values, instance_values);
        component["name"] = json!(name.name);
        component["values"] = values.into();
        component["packageRef"] = json!({"name": self.spec.package_ref.name, "namespace": system});
        let to_the_hub = json!({"clusterSelectors": [{"matchLabels": {label::HUB_CLUSTER: "true"}}]});
        let mut delivery = with_defaults(to_the_hub, &self.spec.delivery);
        delivery["components"] = json!([component]);
        serde_json::from_value(delivery)
            .map_err(|error| format!("the Facade's component or delivery cannot be read: {error}"))
    }

    /// How an instance differs from a Delivery. `instance` is the instance's spec.
    pub fn terms(
        &self,
        facade: &Arc<str>,
        facade_generation: i64,
        name: &str,
        instance: &Value,
    ) -> InstanceTerms {
        let narrowing = serde_json::from_value::<Option<Vec<LabelSelector>>>(instance[NARROWING].clone());
        let fault = if !is_label_value(name) {
            Some("its name must have at most 63 characters")
        } else if narrowing.is_err() {
            Some("spec.clusterSelectors is no list of selectors")
        } else {
            None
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

/// Reads the fields of a Delivery's status from an instance's status.
pub fn read_status(status: &Map<String, Value>) -> DeliveryStatus {
    let mut fields = json!(DeliveryStatus::default());
    for name in OWN_STATUS {
        if let Some(value) = status.get(name) {
            fields[name] = value.clone();
        }
    }
    let history = read_history(status).unwrap_or_default();
    DeliveryStatus { history, ..serde_json::from_value(fields).unwrap_or_default() }
}

/// The history in an instance's status, or `None` if fields of those names hold something else.
pub fn read_history(status: &Map<String, Value>) -> Option<History> {
    let fields =
        History::FIELDS.into_iter().filter_map(|name| Some((name.to_owned(), status.get(name)?.clone())));
    serde_json::from_value(Value::Object(fields.collect())).ok()
}

pub fn write_status(status: &DeliveryStatus) -> impl Iterator<Item = (String, Value)> {
    let mut fields = json!(status);
    OWN_STATUS.into_iter().filter_map(move |name| Some((name.into(), fields.get_mut(name)?.take())))
}
