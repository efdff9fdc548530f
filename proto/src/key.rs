use std::{fmt, sync::Arc};

use crate::{ProtocolError, wire};

/// A kind, in any version. Cheap to clone.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKind {
    /// The group, a NUL and the kind, in one string. Keys are compared all the time. If the group were a separate
    /// string, an empty group would be a dangling pointer, on which glibc's AVX-512 `memcmp` is very slow.
    text: Arc<str>,
    group_bytes: usize,
}

impl GroupKind {
    pub fn new(group: &str, kind: &str) -> Self {
        Self { text: [group, "\0", kind].concat().into(), group_bytes: group.len() }
    }

    pub fn group(&self) -> &str {
        &self.text[..self.group_bytes]
    }

    pub fn kind(&self) -> &str {
        &self.text[self.group_bytes + 1..]
    }

    /// The group and the kind, for matching against literals.
    pub fn parts(&self) -> (&str, &str) {
        (self.group(), self.kind())
    }

    pub fn namespace() -> Self {
        Self::new("", "Namespace")
    }

    pub fn is_namespace(&self) -> bool {
        self.parts() == ("", "Namespace")
    }

    pub fn is_crd(&self) -> bool {
        self.parts() == ("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    pub fn is_secret(&self) -> bool {
        self.parts() == ("", "Secret")
    }

    /// The key of an object of this kind. `namespace` is empty for a cluster-scoped object.
    pub fn object(&self, namespace: &str, name: &str) -> ObjectKey {
        ObjectKey { kind: self.clone(), namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            ("", kind) => f.write_str(kind),
            (group, kind) => write!(f, "{kind}.{group}"),
        }
    }
}

impl fmt::Debug for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Identifies an object. It has no version, as an object that changes version stays the same
/// object. Cheap to clone; sorts by kind, then namespace, then name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub kind: GroupKind,
    /// Empty for a cluster-scoped object.
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl ObjectKey {
    pub fn to_wire(&self) -> wire::ObjectKey {
        wire::ObjectKey {
            group: self.kind.group().into(),
            kind: self.kind.kind().into(),
            namespace: self.namespace.as_ref().into(),
            name: self.name.as_ref().into(),
        }
    }

    pub fn from_wire(key: Option<&wire::ObjectKey>) -> Result<Self, ProtocolError> {
        // In a URL, an empty name would address the whole collection, and `.` or `..` would address some other path.
        let names_one = |part: &str| !matches!(part, "" | "." | "..");
        key.filter(|key| !key.kind.is_empty() && names_one(&key.name))
            .filter(|key| key.namespace.is_empty() || names_one(&key.namespace))
            .map(|key| GroupKind::new(&key.group, &key.kind).object(&key.namespace, &key.name))
            .ok_or(ProtocolError::Malformed("object key"))
    }
}

/// Formats the key as `Deployment.apps/shop/web` or `Namespace/shop`. Agents stamp objects with this text, so it is a
/// stored format.
impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            "" => write!(f, "{}/{}", self.kind, self.name),
            namespace => write!(f, "{}/{namespace}/{}", self.kind, self.name),
        }
    }
}

impl fmt::Debug for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
