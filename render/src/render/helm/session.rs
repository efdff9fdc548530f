//! Answers one run of helm, and notes what it has asked.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, ensure};
use serde_json::Value;
use spokesync_api::names::annotation;
use spokesync_proto::ObjectKey;

use super::{
    Prepared,
    chart::MARKER_SUFFIX,
    generated::{Call, CallId, Generated, Pool},
    rewrite::{rewrite, signature},
    server::Question,
    too_old,
    view::{Address, View},
};
use crate::render::values::merge;

const MAX_CALLS: usize = 2000;
const MAX_LOOKUPS: usize = 2000;

/// How the results of a chart's lookups differ from what the cluster has.
#[derive(Clone, Default)]
pub struct Lens {
    pub hidden: BTreeSet<String>,
    /// The objects that will have been applied before the chart is. Each is merged over the cluster's object.
    pub coming: BTreeMap<ObjectKey, Value>,
    /// The release's own objects. They are shown with the label and annotations that Helm would have given them.
    pub own: BTreeSet<ObjectKey>,
}

/// The error that ends a run of helm when a call needs a CA whose key is not known.
#[derive(Debug, thiserror::Error)]
#[error("a new CA is needed")]
pub struct NeedsNewCa;

#[derive(Default)]
pub struct Trace {
    pub calls: Vec<Call>,
    /// Each lookup, with whether it has found anything.
    pub lookups: BTreeMap<ObjectKey, (Address, bool)>,
}

pub struct Session<'a, 'v> {
    pub stage: &'a Prepared,
    pub view: &'a mut View<'v>,
    pub lens: &'a Lens,
    pub pool: &'a mut Pool,
    pub revision: u32,
    pub is_for_an_old_agent: bool,
    pub trace: Trace,
    pub position: Position,
}

#[derive(Default)]
pub struct Position {
    file: String,
    calls_by_site: HashMap<String, u32>,
    /// The call whose value helm is making.
    awaited: Option<Call>,
}

/// Returns a template's path without the chart's name, which helm puts first.
pub fn file_name(template: &str) -> &str {
    template.split_once('/').map_or(template, |(_, path)| path)
}

impl Session<'_, '_> {
    pub async fn look_up(&mut self, address: Address) -> anyhow::Result<Vec<Value>> {
        ensure!(!self.is_for_an_old_agent, too_old("the chart looks something up"));
        ensure!(self.trace.lookups.len() < MAX_LOOKUPS, "it looks up more than {MAX_LOOKUPS} objects");
        let key = address.key();
        let mut found = Vec::new();
        if !self.lens.hidden.contains(&key.to_string()) {
            self.view.load(vec![address.clone()]).await?;
            found = self.view.all(&address).to_vec();
        }
        match (self.lens.coming.get(&key), found.first_mut()) {
            (Some(Value::Object(coming)), Some(Value::Object(present))) => merge(present, coming.clone()),
            (coming, _) => found.extend(coming.cloned()),
        }
        if self.lens.own.contains(&key)
            && let Some(object) = found.first_mut()
        {
            let marks = serde_json::json!({"metadata": {
                "labels": {"app.kubernetes.io/managed-by": "Helm"},
                "annotations": {annotation::HELM_RELEASE_NAME: self.stage.name, annotation::HELM_RELEASE_NAMESPACE: self.stage.namespace},
            }});
            if let (Value::Object(object), Value::Object(marks)) = (object, marks) {
                merge(object, marks);
            }
        }
        self.trace.lookups.insert(key, (address, !found.is_empty()));
        Ok(found)
    }

    pub fn answer(&mut self, question: Question) -> anyhow::Result<Option<String>> {
        match question {
            Question::Enter(marker) => {
                let file = file_name(marker.strip_suffix(MARKER_SUFFIX).unwrap_or(&marker)).into();
                self.position = Position { file, ..Position::default() };
                Ok(Some(self.revision.to_string()))
            }
            Question::Rewrite(text) => Ok(Some(rewrite(&text))),
            Question::Call { function, site, arguments } => self.call(function, site, arguments),
            Question::Made(value) => {
                let call =
                    self.position.awaited.take().context("it has offered a value that no call needs")?;
                let value = self.pool.add(&call.id, &call.function, &call.arguments, value);
                self.trace.calls.push(Call { value, ..call });
                Ok(None)
            }
        }
    }

    fn call(
        &mut self,
        function: String,
        site: String,
        arguments: Vec<Value>,
    ) -> anyhow::Result<Option<String>> {
        let Position { file, calls_by_site, awaited } = &mut self.position;
        ensure!(!self.is_for_an_old_agent, too_old("the chart generates a value"));
        ensure!(self.trace.calls.len() < MAX_CALLS, "it generates more than {MAX_CALLS} values");
        let (arity, _) = signature(&function).context("it calls a function that generates nothing")?;
        ensure!(
            arguments.len() == arity,
            "{file}: {function} takes {arity} arguments, and has got {}",
            arguments.len()
        );
        let count = calls_by_site.entry(site.clone()).or_default();
        let id = CallId { file: file.clone(), site, nth: *count };
        *count += 1;
        if let Some(value) = self.pool.find(&id, &function, &arguments) {
            self.trace.calls.push(Call { id, function, arguments, value });
            return Ok(Some(self.pool.values[value].value.clone()));
        }
        let ca = arguments.get(4).and_then(|ca| ca["Cert"].as_str());
        let cannot_sign =
            |value: &Generated| value.lacks_its_key && value.texts().first().map(String::as_str) == ca;
        if self.pool.values.iter().any(cannot_sign) {
            self.pool.retire(cannot_sign);
            return Err(NeedsNewCa.into());
        }
        *awaited = Some(Call { id, function, arguments, value: 0 });
        Ok(None)
    }
}
