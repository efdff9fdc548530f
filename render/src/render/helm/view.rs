//! The cluster as one render sees it. Each object is read once, so all runs of helm see the same.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spokesync_proto::{
    Clause, GroupKind, Manifest, ObjectKey,
    wire::{Api, Handling, ObjectQuery},
};

use super::discovery::api_version;
use crate::{budget, render::Reader};

const READS_AT_A_TIME: usize = 8;

/// The address of one object on the cluster, or of a list if the name is empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    #[serde(with = "StoredApi")]
    pub api: Api,
    pub namespace: String,
    pub name: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Api")]
struct StoredApi {
    group: String,
    version: String,
    kind: String,
    resource: String,
    namespaced: bool,
}

impl Address {
    /// Makes a clause for the object at this address, which has only its kind, its name and the given `members`.
    pub fn clause(&self, members: Value, handling: Option<Handling>) -> Clause {
        let Api { group, version, kind, resource, .. } = &self.api;
        let mut object = members;
        object["apiVersion"] = api_version(group, version).into();
        object["kind"] = kind.as_str().into();
        object["metadata"]["name"] = self.name.as_str().into();
        Clause {
            handling: handling.map(Into::into),
            ..Clause::new(Manifest::new(self.key(), version, resource, object))
        }
    }

    pub fn key(&self) -> ObjectKey {
        GroupKind::new(&self.api.group, &self.api.kind).object(&self.namespace, &self.name)
    }

    pub fn query(&self) -> ObjectQuery {
        let Self { api, namespace, name } = self.clone();
        ObjectQuery { api: Some(api), namespace, name, ..ObjectQuery::default() }
    }

    fn id(&self) -> (ObjectKey, String) {
        (self.key(), self.api.version.clone())
    }
}

pub struct View<'a> {
    /// Reads from the cluster. Without a reader, no object is found.
    reader: Option<&'a Reader>,
    identity: &'a str,
    known: HashMap<(ObjectKey, String), Vec<Value>>,
    /// The mark to which the memory budget can be rewound, with the view's cached objects still charged to it.
    pub budget: budget::Mark,
}

impl<'a> View<'a> {
    pub fn new(reader: Option<&'a Reader>, identity: &'a str) -> Self {
        Self { reader, identity, known: HashMap::new(), budget: budget::mark() }
    }

    pub async fn load(&mut self, addresses: Vec<Address>) -> anyhow::Result<()> {
        let Some(reader) = self.reader else { return Ok(()) };
        let identity = self.identity;
        let unread =
            Vec::from_iter(addresses.into_iter().filter(|address| !self.known.contains_key(&address.id())));
        let read = |address: Address| async move {
            anyhow::Ok((address.id(), reader.objects(identity, address.query()).await?))
        };
        let before = budget::mark();
        let found: Vec<_> =
            stream::iter(unread).map(read).buffer_unordered(READS_AT_A_TIME).try_collect().await?;
        self.known.extend(found);
        self.budget = self.budget.without((before, budget::mark()));
        Ok(())
    }

    /// The objects at an address that has been loaded.
    pub fn all(&self, address: &Address) -> &[Value] {
        self.known.get(&address.id()).map_or(&[], Vec::as_slice)
    }

    pub fn one(&self, address: &Address) -> Option<&Value> {
        self.all(address).first()
    }

    pub fn everything(&self) -> impl Iterator<Item = &Value> {
        self.known.values().flatten()
    }
}
