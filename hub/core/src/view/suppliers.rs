//! The objects that owners are made from, such as Sources, Packages and Facades, and who uses each.

use jiff::Timestamp;
use spokesync_api::{Condition, Reason};
use spokesync_runtime::Name;

use super::{
    View,
    census::{Cause, State},
};
use crate::{
    deliveries::{CompiledDelivery, Upstream},
    model::{ControlKind, OwnerId, Record, Status, name_of, namespace_of},
    sources::{Reader, url_of},
};

/// A Source, a Package or a Facade, by its stored status.
#[derive(Clone)]
pub struct SupplierEntry {
    pub kind: ControlKind,
    pub name: Name,
    pub uid: String,
    pub generation: i64,
    pub state: State,
    pub cause: Option<Cause>,
    /// A Source's URL, a Package's family, or the kind that a Facade serves.
    pub subject: String,
    /// A Source's revision, a Package's version, or a Facade's Package.
    pub version: String,
    /// When a Source last changed.
    pub updated: Option<Timestamp>,
    pub warnings: Vec<String>,
}

pub enum Consumer {
    Owner(OwnerId),
    Supplier(ControlKind, Name),
}

fn entry<Spec, Stored>(
    kind: ControlKind,
    record: &Record<Spec, Stored>,
    conditions: impl Fn(&Stored) -> &[Condition],
) -> SupplierEntry {
    let ready = record.status.as_ref().and_then(|status| Condition::find(conditions(status), "Ready"));
    let state = match ready {
        Some(ready) if ready.reason == Reason::Suspended => State::Suspended,
        Some(ready) if ready.status == "True" => State::Ready,
        Some(ready) if !matches!(ready.reason, Reason::Fetching | Reason::Loading) => State::Failed,
        _ => State::Pending,
    };
    SupplierEntry {
        kind,
        name: record.name.clone(),
        uid: record.uid.clone(),
        generation: record.generation,
        state,
        cause: ready.filter(|_| state != State::Ready).map(|ready| Cause::new(&ready.reason, &ready.message)),
        subject: String::new(),
        version: String::new(),
        updated: None,
        warnings: Vec::new(),
    }
}

impl View<'_> {
    pub fn supplier_entries(self) -> Vec<SupplierEntry> {
        let Upstream { sources, packages, facades, .. } = self.upstream;
        let sources = sources.records().map(|record| {
            let artifact = record.status.as_ref().and_then(|status| status.artifact.as_ref());
            let entry = entry(ControlKind::Sources, record, |status| &status.conditions);
            let is_suspended = record.spec.as_ref().is_ok_and(|spec| spec.suspend);
            SupplierEntry {
                state: if is_suspended { State::Suspended } else { entry.state },
                subject: record.spec.as_ref().map(url_of).unwrap_or_default(),
                version: artifact.map(|artifact| artifact.revision.clone()).unwrap_or_default(),
                updated: artifact.map(|artifact| artifact.last_update_time.0),
                warnings: record.status.iter().flat_map(|status| status.warnings.clone()).collect(),
                ..entry
            }
        });
        let packages = packages.records().map(|record| SupplierEntry {
            subject: record.spec.iter().map(|spec| spec.family.as_str()).collect(),
            version: record.spec.iter().map(|spec| spec.version.as_str()).collect(),
            ..entry(ControlKind::Packages, record, |status| &status.conditions)
        });
        let facades = facades.records().map(|record| SupplierEntry {
            subject: record.spec.iter().map(|spec| spec.names.kind.as_str()).collect(),
            version: record.spec.iter().map(|spec| spec.package_ref.name.as_str()).collect(),
            ..entry(ControlKind::Facades, record, |status| &status.conditions)
        });
        sources.chain(packages).chain(facades).collect()
    }

    /// The errors of the Facades, CustomTransforms, StatusCollectors and Packages that policies and Deliveries depend
    /// on, each under the title of its object.
    pub fn supplier_errors(self) -> Vec<(String, Vec<String>)> {
        let mut errors = Vec::new();
        for facade in self.upstream.facades.iter() {
            if let Some(fault) = facade.fault() {
                errors.push((format!("Facade {}", facade.name), vec![fault]));
            }
        }
        let transforms = self.policies.transforms();
        errors.extend(
            transforms.names().map(|name| (format!("CustomTransform {name}"), transforms.errors(name))),
        );
        for name in self.feedback.collector_names() {
            if let Some(faults) = self.feedback.collector_errors(name) {
                errors.push((format!("StatusCollector {name}"), faults));
            }
        }
        for (key, package) in self.upstream.packages.iter() {
            if let Some(Status { reason: Reason::InvalidSpec | Reason::DuplicateVersion, message, .. }) =
                &package.obstacle
            {
                errors.push((format!("Package {key}"), vec![message.clone()]));
            }
        }
        errors
    }

    /// Everything that uses the object of this kind and name or, for a TenantGrant, is covered by it.
    pub fn consumers(self, kind: ControlKind, name: &Name) -> Vec<Consumer> {
        let key = name.to_string();
        let Upstream { tenants, sources, facades, .. } = self.upstream;
        let deliveries = |uses: &dyn Fn(&CompiledDelivery) -> bool| {
            let using = self.deliveries.iter().filter(|delivery| uses(delivery));
            Vec::from_iter(using.map(|delivery| Consumer::Owner(OwnerId::Delivery(delivery.id.clone()))))
        };
        match kind {
            ControlKind::Sources => {
                Vec::from_iter(sources.readers_of(&key).filter_map(|reader| match reader {
                    Reader::Delivery(id) => Some(Consumer::Owner(OwnerId::Delivery(id.clone()))),
                    Reader::Package(key) => Some(Consumer::Supplier(
                        ControlKind::Packages,
                        Name::new(namespace_of(key), name_of(key)),
                    )),
                    _ => None,
                }))
            }
            ControlKind::Packages => {
                let mut consumers = deliveries(&|delivery| delivery.packages.contains(key.as_str()));
                let offering = facades.offering(&key).map(Name::global);
                consumers.extend(offering.map(|name| Consumer::Supplier(ControlKind::Facades, name)));
                consumers
            }
            ControlKind::Facades => {
                deliveries(&|delivery| delivery.instance.as_ref().is_some_and(|it| *it.facade == key))
            }
            ControlKind::Grants => deliveries(&|delivery| tenants.has_grant(delivery.id.namespace(), &key)),
            _ => {
                let using = self.policies.names().filter(|binding| self.binding_uses(binding, kind, &key));
                using.cloned().map(OwnerId::Binding).map(Consumer::Owner).collect()
            }
        }
    }

    /// The titles of the `consumers`.
    pub fn users(self, kind: ControlKind, name: &Name) -> Vec<String> {
        let title = |consumer| match consumer {
            Consumer::Owner(owner) => self.title(&owner),
            Consumer::Supplier(kind, name) => format!("{} {}", kind.resource().kind, name.name),
        };
        self.consumers(kind, name).into_iter().map(title).collect()
    }
}
