//! spokesync's own records: versioned JSON, each in a Secret.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{ApiError, Kube, Name, RawObject, ResourceType};

const DATA_KEY: &str = "record.json";

pub trait Record: Serialize + DeserializeOwned {
    /// The Secret's `type`.
    const TYPE: &'static str;
    /// The newest version of the format. It is raised whenever an older program would misread the record.
    const VERSION: u32;

    /// The version in which to write this record. A record that uses nothing new can go on being written in an earlier
    /// version, which older programs can read.
    fn version(&self) -> u32 {
        Self::VERSION
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("Secret {0} is damaged or is not spokesync's; restore it from a backup")]
    Damaged(Name),
    #[error("Secret {name} has format version {version}, which this program does not know; upgrade it")]
    UnknownVersion { name: Name, version: u32 },
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

/// The Secret that holds one record. A write succeeds only if the Secret is as this store last read or wrote it, so two
/// writers cannot overwrite each other.
pub struct Store {
    kube: Kube,
    name: Name,
    /// The Secret's metadata as last seen, so that labels which others put on it stay.
    metadata: Option<ObjectMeta>,
}

impl Store {
    pub fn new(kube: &Kube, namespace: &str, name: &str) -> Self {
        Self { kube: kube.clone(), name: Name::new(namespace, name), metadata: None }
    }

    /// Returns the store, and the record that it holds, if any.
    pub async fn open<T: Record>(
        kube: &Kube,
        namespace: &str,
        name: &str,
    ) -> Result<(Self, Option<T>), StoreError> {
        let mut store = Self::new(kube, namespace, name);
        let record = store.load().await?;
        Ok((store, record))
    }

    /// Saves the record, and on a conflict reloads the Secret and saves again. Use it only for a record with a single
    /// writer. A conflict then means only that an earlier write succeeded although its answer was lost, or that someone
    /// has labelled or deleted the Secret.
    pub async fn overwrite<T: Record>(&mut self, record: &T) -> Result<(), StoreError> {
        match self.save(record).await {
            Err(StoreError::Api(error)) if error.is_conflict() || error.is_not_found() => {
                self.load::<T>().await?;
                self.save(record).await
            }
            result => result,
        }
    }

    pub async fn load<T: Record>(&mut self) -> Result<Option<T>, StoreError> {
        self.metadata = None;
        let Some(object) = self.kube.get(&ResourceType::of::<Secret>(), &self.name).await? else {
            return Ok(None);
        };
        self.remember(&object)?;
        read(&object).map(Some)
    }

    pub async fn save<T: Record>(&mut self, record: &T) -> Result<(), StoreError> {
        let json = serde_json::to_vec(&Versioned { version: record.version(), record })
            .map_err(ApiError::unanswered)?;
        let fresh = || ObjectMeta { name: Some(self.name.name.clone()), ..ObjectMeta::default() };
        let secret = Secret {
            metadata: self.metadata.clone().unwrap_or_else(fresh),
            type_: Some(T::TYPE.into()),
            data: Some(BTreeMap::from([(DATA_KEY.into(), ByteString(json))])),
            ..Secret::default()
        };
        let secrets = ResourceType::of::<Secret>();
        let written = match self.metadata {
            Some(_) => self.kube.replace(&secrets, &self.name, &secret).await?,
            None => self.kube.create(&secrets, &self.name.namespace, &secret).await?,
        };
        self.remember(&written)
    }

    /// Deletes the Secret. A Secret that does not exist counts as deleted.
    pub async fn delete(&self) -> Result<(), ApiError> {
        match self.kube.delete_if(&ResourceType::of::<Secret>(), &self.name, Value::Null).await {
            Err(error) if error.is_not_found() => Ok(()),
            result => result,
        }
    }

    fn remember(&mut self, object: &RawObject) -> Result<(), StoreError> {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        self.metadata = Some(parse::<Head>(object)?.metadata);
        Ok(())
    }
}

fn parse<T: DeserializeOwned>(object: &RawObject) -> Result<T, StoreError> {
    object.decode().map_err(|_| StoreError::Damaged(object.name.clone()))
}

/// Reads the record in a Secret.
pub fn read<T: Record>(object: &RawObject) -> Result<T, StoreError> {
    let json = parse::<Secret>(object)?.data.and_then(|mut data| data.remove(DATA_KEY)).unwrap_or_default();
    decode(&object.name, &json.0)
}

/// Decodes a record. Errors quote none of it, as records hold private keys.
fn decode<T: Record>(name: &Name, json: &[u8]) -> Result<T, StoreError> {
    #[derive(Deserialize)]
    struct Anything {}

    let damaged = |_| StoreError::Damaged(name.clone());
    let Versioned { version, record: Anything {} } = serde_json::from_slice(json).map_err(damaged)?;
    if !(1..=T::VERSION).contains(&version) {
        return Err(StoreError::UnknownVersion { name: name.clone(), version });
    }
    serde_json::from_slice::<Versioned<T>>(json).map(|versioned| versioned.record).map_err(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    struct Example {
        key: u8,
    }

    impl Record for Example {
        const TYPE: &'static str = "example";
        const VERSION: u32 = 1;
    }

    #[test]
    fn a_record_that_cannot_be_read_is_an_error_that_quotes_nothing() {
        let read = |json: &str| decode::<Example>(&Name::new("system", "keys"), json.as_bytes());
        assert_eq!(read(r#"{"version": 1, "key": 7, "added": true}"#).unwrap().key, 7);
        assert!(matches!(read(r#"{"version": 2}"#), Err(StoreError::UnknownVersion { version: 2, .. })));
        for json in ["", r#"{"key": 7}"#, r#"{"version": 1, "key": "hunter2"}"#] {
            let error = read(json).unwrap_err().to_string();
            assert!(error.contains("system/keys is damaged") && !error.contains("hunter2"), "{error}");
        }
    }
}
