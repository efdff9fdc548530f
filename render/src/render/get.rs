//! The `get` stage. A render does not read the object itself: it asks for a lookup, and is run again with the answer.

use anyhow::{bail, ensure};
use prost::Message;
use serde_json::{Map, Value};
use spokesync_api::{Get, GetFrom};
use spokesync_proto::{
    Digest,
    wire::{Lookup, LookupField, answer::Finding},
};

use super::{Outcome, Wait, Work, jinja};

#[derive(Clone, Debug, PartialEq)]
pub struct LookupRequest {
    /// A digest of the other fields.
    pub digest: Digest,
    pub from: GetFrom,
    /// The lookup, whose `id` is not set.
    pub lookup: Lookup,
}

impl LookupRequest {
    pub fn new(from: GetFrom, lookup: Lookup) -> Self {
        let lookup = Lookup { id: Default::default(), ..lookup };
        Self { digest: Digest::of_parts([&[from as u8], &lookup.encode_to_vec()[..]]), from, lookup }
    }
}

impl Work<'_> {
    /// Runs a `get` stage, which waits if its lookup has no answer yet. This blocks the thread.
    pub(super) fn get(&mut self, get: &Get) -> anyhow::Result<Outcome> {
        let lookup_request = self.lookup_request(get)?;
        let answer = self.request.answers.get(&lookup_request.digest);
        self.lookups.push(lookup_request.into());
        let fields: Map<String, Value> = match answer {
            None => return Ok(Outcome::Wait(Wait::Unread)),
            Some(Finding::Absent(what)) => return Ok(Outcome::Wait(Wait::Absent(what.clone()))),
            Some(Finding::Error(error)) => bail!("{error}"),
            Some(Finding::Fields(json)) => serde_json::from_str(json)?,
        };
        let fields = Value::from(fields);
        if get.kind == "Secret" {
            self.values.remember_secret(&fields);
        }
        Ok(Outcome::Outputs(fields))
    }

    fn lookup_request(&self, get: &Get) -> anyhow::Result<LookupRequest> {
        let recipe = &self.request.recipe;
        let context = self.context();
        let expand = |field, template| {
            anyhow::Ok(jinja::expand(recipe, field, template, &context, None)?.trim().to_owned())
        };
        let owner_namespace = recipe.owner["metadata"]["namespace"].as_str().unwrap_or_default();
        let name = expand("name", &get.name)?;
        let given_namespace = expand("namespace", &get.namespace)?;
        let namespace = match get.from {
            GetFrom::Hub => {
                ensure!(
                    given_namespace.is_empty() || given_namespace == owner_namespace,
                    "on the hub, only namespace {owner_namespace} can be read"
                );
                owner_namespace.to_owned()
            }
            GetFrom::Cluster if given_namespace.is_empty() => recipe.namespace().to_owned(),
            GetFrom::Cluster => given_namespace,
        };
        for word in [&name, &namespace] {
            let is_a_name =
                (1..=253).contains(&word.len()) && !word.contains(['/', '%']) && !word.starts_with('.');
            ensure!(is_a_name, "{word:.100?} is not the name of an object");
        }
        let field = |(name, expression): (&String, &String)| LookupField {
            name: name.clone(),
            expression: expression.clone(),
        };
        let lookup = Lookup {
            api_version: get.api_version.clone(),
            kind: get.kind.clone(),
            namespace,
            name,
            fields: get.fields.iter().map(field).collect(),
            identity: if get.from == GetFrom::Cluster {
                self.request.identity.clone()
            } else {
                String::new()
            },
            ..Lookup::default()
        };
        Ok(LookupRequest::new(get.from, lookup))
    }
}
