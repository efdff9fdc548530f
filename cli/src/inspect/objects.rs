//! Asks for objects, and prints them as they come, in the formats of kubectl.

use std::{collections::HashMap, process::ExitCode};

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::core;
use serde_json::{Map, Value};
use spokesync_api::Right;
use spokesync_hub::EventRow;
use spokesync_proto::wire::{Api, Found, Heading, ObjectQuestion, Question, item::Item, question::Subject};
use spokesync_runtime::Kube;

use super::{
    Scope,
    answers::Event,
    event_row,
    rows::{Row, Rows},
};
use crate::{
    names::Namespaces,
    output::{self, Format, plain},
};

/// With `--clusters`, each object gets this annotation, which says where it is from.
const CLUSTER: &str = "spokesync.io/cluster";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ObjectFormat {
    Wide,
    Name,
    Json,
    Yaml,
}

/// The flags that `get` and `events` share.
#[derive(clap::Args)]
pub struct Listing {
    /// Look in all namespaces
    #[arg(long, short = 'A')]
    pub all_namespaces: bool,
    /// Go on printing changes, for at most an hour
    #[arg(long, short, visible_alias = "watch", visible_short_alias = 'w')]
    pub follow: bool,
    /// The output format [default: a table]
    #[arg(long = "output", short = 'o', env = "SPOKESYNC_OUTPUT")]
    format: Option<ObjectFormat>,
    /// Print a table without its header
    #[arg(long)]
    no_headers: bool,
    #[command(flatten)]
    scope: Scope,
}

struct Printer<'a> {
    listing: &'a Listing,
    /// Whether JSON and YAML are printed as the items of one List.
    is_a_list: bool,
    headings: HashMap<String, Heading>,
    rows: Rows,
    objects_seen: usize,
}

/// The kind as `kubectl get -o name` writes it.
fn kind_of(Api { group, kind, .. }: &Api) -> String {
    format!("{}.{group}", kind.to_lowercase()).trim_end_matches('.').into()
}

/// A document as an item of a List.
fn list_item(format: Format, document: &str, is_first: bool) -> String {
    let (start, indent) = match (format, is_first) {
        (Format::Json, true) => {
            ("{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"List\",\n  \"items\": [\n    ", "    ")
        }
        (Format::Json, false) => (",\n    ", "    "),
        (Format::Yaml, true) => ("apiVersion: v1\nkind: List\nitems:\n- ", "  "),
        (Format::Yaml, false) => ("- ", "  "),
    };
    let lines = document.strip_suffix('\n').unwrap_or(document).replace('\n', &format!("\n{indent}"));
    format!("{start}{lines}{}", if matches!(format, Format::Yaml) { "\n" } else { "" })
}

impl Listing {
    fn document_format(&self) -> Option<Format> {
        match self.format? {
            ObjectFormat::Json => Some(Format::Json),
            ObjectFormat::Yaml => Some(Format::Yaml),
            ObjectFormat::Wide | ObjectFormat::Name => None,
        }
    }

    /// Asks the questions in turn, and prints all answers as one result.
    pub async fn run(
        &self,
        kube: &Kube,
        namespaces: &Namespaces,
        questions: Vec<ObjectQuestion>,
    ) -> anyhow::Result<ExitCode> {
        let session = self.scope.open(kube, namespaces, Right::Objects).await?;
        let namespace = super::namespace_of(kube, namespaces, self.all_namespaces);
        let is_one_object =
            matches!(&questions[..], [only] if only.types.len() == 1 && only.names.len() == 1);
        let mut rows = Rows::default();
        rows.names_kinds = questions.iter().map(|question| question.types.len()).sum::<usize>() > 1;
        rows.lacks_headers = self.no_headers;
        let mut printer = Printer {
            listing: self,
            is_a_list: !self.follow && (self.scope.is_wide() || !is_one_object),
            headings: HashMap::new(),
            rows,
            objects_seen: 0,
        };
        let mut all_answers = Vec::new();
        for question in questions {
            let question = ObjectQuestion {
                namespace: namespace.clone(),
                as_table: self.document_format().is_none(),
                follow: self.follow,
                ..question
            };
            let subject = Some(Subject::Objects(question));
            let mut answers = session.ask(Question { subject, ..Question::default() }).await?;
            while let Some(event) = answers.next().await {
                let text = match event {
                    Event::Item(cluster, item) => printer.take(&cluster, item).unwrap_or_else(|error| {
                        answers.reject(&cluster, error);
                        String::new()
                    }),
                    Event::Ended(cluster) => {
                        printer.headings.remove(&cluster);
                        printer.rows.release(&cluster);
                        continue;
                    }
                    Event::Pause => printer.rows_text(self.follow),
                };
                output::print(&text)?;
            }
            all_answers.push(answers);
        }
        output::print(&printer.last_text()?)?;
        if printer.objects_seen == 0 && all_answers.iter().all(|answers| answers.is_complete()) {
            let place =
                if self.all_namespaces { String::new() } else { format!(" in namespace {namespace}") };
            eprintln!("Nothing found{}.", plain(&place));
        }
        let mut code = ExitCode::SUCCESS;
        for answers in all_answers {
            if answers.finish()? != ExitCode::SUCCESS {
                code = ExitCode::FAILURE;
            }
        }
        Ok(code)
    }
}

impl Printer<'_> {
    /// Returns what is to be printed at once.
    fn take(&mut self, cluster: &str, item: Item) -> anyhow::Result<String> {
        let found = match item {
            Item::Object(found) => found,
            Item::Heading(heading) => {
                self.headings.insert(cluster.into(), heading);
                return Ok(String::new());
            }
            _ => return Ok(String::new()),
        };
        let text = match self.listing.document_format() {
            Some(format) => self.document(format, cluster, &found)?,
            None => self.line(cluster, found)?,
        };
        self.objects_seen += 1;
        Ok(text)
    }

    fn document(&self, format: Format, cluster: &str, found: &Found) -> anyhow::Result<String> {
        let mut object: Map<String, Value> = serde_json::from_slice(&found.json)?;
        if self.listing.scope.is_wide() {
            let metadata = object.get_mut("metadata").and_then(Value::as_object_mut);
            let annotations =
                metadata.map(|metadata| metadata.entry("annotations").or_insert(Map::new().into()));
            let annotations =
                annotations.and_then(Value::as_object_mut).context("its metadata is malformed")?;
            annotations.insert(CLUSTER.into(), cluster.into());
        }
        let text = format.text(&object)?;
        Ok(match format {
            _ if self.is_a_list => list_item(format, &text, self.objects_seen == 0),
            Format::Yaml if self.objects_seen > 0 => format!("---\n{text}"),
            _ => text,
        })
    }

    fn line(&mut self, cluster: &str, found: Found) -> anyhow::Result<String> {
        let Listing { all_namespaces, format, scope, .. } = self.listing;
        let heading = self.headings.get(cluster);
        let (api, columns) =
            heading.and_then(|it| Some((it.api.as_ref()?, &it.columns))).context("an object has no type")?;
        let kind = kind_of(api);
        if *format == Some(ObjectFormat::Name) {
            let place = if scope.is_wide() { format!("{cluster} ") } else { String::new() };
            return Ok(plain(&format!("{place}{kind}/{}", found.name)) + "\n");
        }
        let mut pairs = Vec::new();
        pairs.extend(scope.is_wide().then(|| ("CLUSTER".to_owned(), cluster.to_owned())));
        pairs.extend((*all_namespaces && api.namespaced).then(|| ("NAMESPACE".into(), found.namespace)));
        let mut order = 0;
        if found.json.is_empty() {
            let shown =
                columns.iter().zip(found.cells).filter(|(column, _)| format.is_some() || !column.is_wide);
            pairs.extend(shown.map(|(column, cell)| (column.name.to_uppercase(), cell)));
        } else if found.is_deleted {
            // An Event that expires is no news.
            return Ok(String::new());
        } else {
            let event = EventRow::from(serde_json::from_slice::<core::v1::Event>(&found.json)?);
            order = event.last_seen.map_or(0, Timestamp::as_millisecond);
            pairs.extend(event_row::cells(event, Timestamp::now()).map(|(title, cell)| (title.into(), cell)));
        }
        let (header, mut cells): (_, Vec<_>) = pairs.into_iter().unzip();
        cells.extend(found.is_deleted.then(|| "(deleted)".into()));
        self.rows.add(cluster, Row { table: (kind, header), order, cells });
        Ok(String::new())
    }

    fn rows_text(&mut self, with_open_answers: bool) -> String {
        if with_open_answers {
            self.rows.release_all();
        }
        self.rows.text()
    }

    fn last_text(&mut self) -> anyhow::Result<String> {
        Ok(match self.listing.document_format().filter(|_| self.is_a_list) {
            Some(format) if self.objects_seen == 0 => {
                format.text(&serde_json::json!({"apiVersion": "v1", "kind": "List", "items": []}))?
            }
            Some(Format::Json) => "\n  ]\n}\n".into(),
            _ => self.rows_text(true),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_list_that_is_printed_item_by_item_reads_back_whole_and_is_harmless() {
        let texts =
            ["plain", "  two\n\n lines\n\n", "\u{202e}\u{9b}2J\x1b[0m\x7f", "- a\n---\nb", "a\r\nb\u{2028}"];
        let items = texts.map(|text| json!({"data": {"last": text}}));
        for (format, end) in [(Format::Json, "]}"), (Format::Yaml, "")] {
            let item = |(index, item)| list_item(format, &format.text(item).unwrap(), index == 0);
            let text = String::from_iter(items.iter().enumerate().map(item)) + end;
            assert_eq!(serde_saphyr::from_str::<Value>(&text).unwrap()["items"], json!(items), "{text}");
            assert!(text.lines().all(|line| plain(line) == line), "{text}");
        }
    }
}
