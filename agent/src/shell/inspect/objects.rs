//! Gets, lists and follows objects, as `kubectl get` does.

use std::collections::HashMap;

use anyhow::{Context as _, bail, ensure};
use k8s_openapi::api::core::v1::Event;
use serde_json::Value;
use spokesync_proto::wire::{Api, Found, Heading, ObjectQuestion, heading, item::Item};
use spokesync_runtime::{
    Name, RawObject, ResourceType, View,
    discovery::{Discovery, Served},
    table::{Column, Row},
    watch::{Pages, Query, WatchEvent, follow},
};
use tokio::sync::mpsc;

use super::{
    Context,
    sight::{CEILING, Lineage, Masks, Sight, key_of},
};
use crate::{object::MASKED, shell::reader::trimmed};

/// The most types and the most names in one question.
const MAX_WORDS: usize = 100;
/// The most objects that an answer which follows keeps track of.
const MAX_FOLLOWED: usize = 50_000;

/// The objects of one type, on their way to the hub.
struct Listing<'a> {
    context: &'a Context<'a>,
    sight: Sight<'a>,
    masks: Masks,
    served: &'a Served,
    query: Query,
    columns: Vec<Column>,
    has_heading: bool,
}

fn types_named(discovery: &Discovery, typed: &str) -> Result<Vec<Served>, String> {
    let typed = typed.to_lowercase();
    match discovery.find(&typed) {
        // The two APIs have the same Events.
        Ok(served) if served.resource.group == "events.k8s.io" => types_named(discovery, "events."),
        Ok(served) => Ok(vec![served.clone()]),
        Err(unknown) => discovery.categories.get(&typed).cloned().ok_or(unknown),
    }
}

pub async fn answer(context: &Context<'_>, question: ObjectQuestion) -> anyhow::Result<()> {
    let ObjectQuestion { types, names, about_type, .. } = &question;
    ensure!(types.len().max(names.len()) <= MAX_WORDS, "at most {MAX_WORDS} types or names can be asked for");
    let words = || types.iter().chain([about_type]).filter(|word| !word.is_empty());
    let discovery =
        context.discovery_that(|known| words().all(|word| types_named(known, word).is_ok())).await?;
    let named = |word: &String| types_named(&discovery, word).map_err(anyhow::Error::msg);
    let served = types.iter().map(named).collect::<Result<Vec<_>, _>>()?.concat();
    ensure!(
        !question.follow || served.len() == 1 && names.len() <= 1,
        "only one type or object can be followed"
    );
    let mut fields = question.field_selector.clone();
    if !about_type.is_empty() {
        let kind = named(about_type)?.pop().context("it names no type")?.resource.kind;
        fields = format!("involvedObject.kind={kind},{fields}").trim_end_matches(',').into();
    }
    if names.is_empty() && Sight::new(context).is_limited() {
        context.items.send(Item::Note(CEILING.into())).await;
    }
    for served in &served {
        let namespace = if served.namespaced { question.namespace.as_str() } else { "" };
        let is_table = question.as_table && served.resource != ResourceType::of::<Event>();
        let query = Query {
            resource: served.resource.clone(),
            namespace: namespace.into(),
            labels: question.label_selector.clone(),
            fields: fields.clone(),
            view: if is_table { View::Table } else { View::Full },
        };
        let sight = Sight::new(context);
        let mut listing = Listing {
            context,
            sight,
            masks: Masks::default(),
            served,
            query,
            columns: Vec::new(),
            has_heading: false,
        };
        let result = match names.first() {
            Some(_) if served.namespaced && namespace.is_empty() => {
                bail!("an object is named within one namespace")
            }
            name if question.follow => listing.follow(name).await,
            Some(_) => listing.get(names).await,
            None => listing.list().await,
        };
        if let Err(error) = result {
            context.items.send(Item::Error(format!("{error:#}"))).await;
        }
    }
    Ok(())
}

impl Listing<'_> {
    async fn get(&mut self, names: &[String]) -> anyhow::Result<()> {
        for name in names {
            let name = Name::new(&self.query.namespace, name);
            ensure!(!name.name.is_empty(), "a name is empty");
            let found = self.context.kube.get_as(&self.query.resource, &name, self.query.view).await?;
            let is_shown = match found {
                Some(object) => self.show(&object).await?.is_some(),
                None => false,
            };
            if !is_shown {
                self.context.items.send(Item::Error(self.sight.missing(&self.query.resource, &name))).await;
            }
        }
        Ok(())
    }

    async fn list(&mut self) -> anyhow::Result<()> {
        let query = self.query.clone();
        let mut pages = Pages::new(&self.context.kube, &query);
        while let Some(page) = pages.next().await? {
            for object in &page.objects {
                self.show(object).await?;
            }
        }
        Ok(())
    }

    async fn follow(&mut self, name: Option<&String>) -> anyhow::Result<()> {
        ensure!(self.served.watchable, "{} cannot be followed", self.query.resource);
        let mut query = self.query.clone();
        if let Some(name) = name {
            query.fields = Query::one(query.resource.clone(), &Name::global(name)).fields;
        }
        let (sender, mut events) = mpsc::channel(1);
        let following = follow(self.context.kube.clone(), query, sender, |event| event);
        let showing = async {
            // An object's owners may be gone by the time that it is deleted, so its lineage is kept.
            let mut shown = HashMap::<Name, (String, Lineage)>::new();
            while let Some(event) = events.recv().await {
                match event {
                    // A new list repeats the objects that have not changed.
                    WatchEvent::Present(object)
                        if shown
                            .get(&object.name)
                            .is_none_or(|(version, _)| *version != object.resource_version) =>
                    {
                        if let Some(lineage) = self.show(&object).await? {
                            shown.insert(object.name, (object.resource_version, lineage));
                            ensure!(
                                shown.len() <= MAX_FOLLOWED,
                                "more than {MAX_FOLLOWED} objects cannot be followed"
                            );
                        }
                    }
                    WatchEvent::Deleted(object) => {
                        if let Some((_, lineage)) = shown.remove(&object.name) {
                            self.send(&object, lineage, true).await?;
                        }
                    }
                    WatchEvent::Failed(error) if error.is_lasting() => bail!(error),
                    _ => {}
                }
            }
            Ok(())
        };
        tokio::select! {
            never = following => match never {},
            result = showing => result,
        }
    }

    /// Sends the object if it may be seen, and then returns its lineage.
    async fn show(&mut self, object: &RawObject) -> anyhow::Result<Option<Lineage>> {
        if self.query.view == View::Table
            && let Some(columns) = object.decode::<Row>()?.columns.filter(|columns| !columns.is_empty())
        {
            self.has_heading &= columns == self.columns;
            self.columns = columns;
        }
        let lineage = if self.query.resource == ResourceType::of::<Event>() {
            let about = object.decode::<Event>()?.involved_object;
            let [api_version, kind, namespace, name] =
                [about.api_version, about.kind, about.namespace, about.name].map(Option::unwrap_or_default);
            self.sight.of_reference(&api_version, &kind, Name::new(&namespace, &name)).await?
        } else {
            self.sight.of(&self.query.resource, object).await?
        };
        if !self.sight.shows(lineage) {
            return Ok(None);
        }
        self.send(object, lineage, false).await?;
        Ok(Some(lineage))
    }

    async fn send(&mut self, object: &RawObject, lineage: Lineage, is_deleted: bool) -> anyhow::Result<()> {
        let resource = &self.query.resource;
        if !std::mem::replace(&mut self.has_heading, true) {
            let column =
                |column: &Column| heading::Column { name: column.name.clone(), is_wide: column.priority > 0 };
            let ResourceType { group, version, kind, plural } = resource.clone();
            let api = Api { group, version, kind, resource: plural, namespaced: self.served.namespaced };
            let columns = self.columns.iter().map(column).collect();
            self.context.items.send(Item::Heading(Heading { api: Some(api), columns })).await;
        }
        let Name { namespace, name } = object.name.clone();
        let mask = self.masks.of(self.context, &namespace).await?;
        let mut found = Found { namespace, name, is_deleted, ..Found::default() };
        if self.query.view == View::Table {
            let kind = key_of(resource, &object.name).kind;
            let cell = |(column, cell): (&Column, Value)| match cell {
                Value::Null => "<none>".into(),
                Value::String(text) => mask.cell(&kind, &column.name, &text, lineage.is_confidential),
                other => mask.cell(&kind, &column.name, &other.to_string(), lineage.is_confidential),
            };
            found.cells = self.columns.iter().zip(object.decode::<Row>()?.cells).map(cell).collect();
        } else {
            let mut json = trimmed(object, resource)?;
            let is_an_event = *resource == ResourceType::of::<Event>();
            if is_an_event && may_quote_a_secret(&json, lineage) {
                json["message"] = MASKED.into();
            }
            mask.object(
                &key_of(resource, &object.name).kind,
                &mut json,
                lineage.is_confidential && !is_an_event,
            );
            found.json = json.to_string().into();
        }
        self.context.items.send(Item::Object(found)).await;
        Ok(())
    }
}

/// Whether an Event is a warning about a Secret, or has the API server's refusal of something with a secret value. Such a
/// refusal quotes values.
fn may_quote_a_secret(event: &Value, about: Lineage) -> bool {
    let is_a_refusal = matches!(event["reason"].as_str(), Some("FailedCreate" | "PolicyViolation"));
    event["type"] == "Warning" && event["involvedObject"]["kind"] == "Secret"
        || about.is_confidential && is_a_refusal
}
