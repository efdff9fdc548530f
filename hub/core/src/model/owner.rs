//! The IDs of owners, which are the objects that want units on clusters.

use std::{borrow::Borrow, fmt, hash::Hash, sync::Arc};

use spokesync_api::Subject;
use spokesync_proto::{GroupKind, UnitId};
use spokesync_runtime::Name;

/// The name of a Binding, and of the BindingPolicy that owns it.
pub type BindingName = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OwnerId {
    Binding(BindingName),
    Delivery(DeliveryId),
}

/// The form in which a revision's Secret names its owner.
impl fmt::Display for OwnerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Binding(name) => write!(f, "Binding/{name}"),
            Self::Delivery(id) => write!(f, "Delivery/{id}"),
        }
    }
}

impl OwnerId {
    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once('/')? {
            ("Binding", name) => Some(Self::Binding(name.into())),
            ("Delivery", id) => Some(Self::Delivery(DeliveryId(id.into()))),
            _ => None,
        }
    }

    pub fn of_unit(unit: &UnitId) -> Option<Self> {
        match unit.as_binding() {
            Some(name) => Some(Self::Binding(name.into())),
            None => DeliveryId::of_unit(unit).map(Self::Delivery),
        }
    }

    pub fn as_binding(&self) -> Option<&BindingName> {
        match self {
            Self::Binding(name) => Some(name),
            Self::Delivery(_) => None,
        }
    }

    pub fn as_delivery(&self) -> Option<&DeliveryId> {
        match self {
            Self::Binding(_) => None,
            Self::Delivery(id) => Some(id),
        }
    }
}

/// Identifies a Delivery, or an instance of a Facade, which the hub treats as a Delivery.
///
/// This ID is part of the IDs of the owner's units, which agents store, so its format must not change: `namespace/name`
/// for a Delivery, and `namespace/Kind.group:name` for an instance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeliveryId(Arc<str>);

impl DeliveryId {
    pub fn new(name: &Name) -> Self {
        Self(name.to_string().into())
    }

    pub fn of_instance(kind: &GroupKind, name: &Name) -> Self {
        Self(format!("{}/{}.{}:{}", name.namespace, kind.kind(), kind.group(), name.name).into())
    }

    /// The owner that a cluster's report names for a component.
    pub fn of_subject(Subject { api_version, kind, namespace, name }: &Subject) -> Self {
        let name = Name::new(namespace, name);
        match api_version.split('/').next().unwrap_or_default() {
            "spokesync.io" => Self::new(&name),
            group => Self::of_instance(&GroupKind::new(group, kind), &name),
        }
    }

    /// The Delivery or instance that owns a unit, or `None` for the unit of a Binding.
    pub fn of_unit(unit: &UnitId) -> Option<Self> {
        unit.as_component().map(|(owner, _)| Self(owner.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn namespace(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.0.rsplit(['/', ':']).next().unwrap_or_default()
    }

    /// The kind of an instance. A Delivery has none.
    pub fn instance_kind(&self) -> Option<GroupKind> {
        let (_, rest) = self.0.split_once('/')?;
        let (qualified_kind, _) = rest.split_once(':')?;
        let (kind, group) = qualified_kind.split_once('.')?;
        Some(GroupKind::new(group, kind))
    }

    /// How messages name the Delivery or instance, as in `Delivery shop`.
    pub fn title(&self) -> String {
        let kind = self.instance_kind();
        format!("{} {}", kind.as_ref().map_or("Delivery", GroupKind::kind), self.name())
    }

    pub fn unit(&self, component: &str) -> UnitId {
        UnitId::component(&self.0, component)
    }
}

impl Borrow<str> for DeliveryId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for DeliveryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
