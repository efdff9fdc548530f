//! Turns a screen's data into a page. The templates escape every value, and none is marked as safe.

use std::collections::BTreeMap;

use axum::{
    http::{StatusCode, Uri},
    response::{Html, IntoResponse, Response},
};
use minijinja::{
    AutoEscape, Environment, Error, Value, context,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use spokesync_hub_core::view::State;

use super::refusal::Refusal;

macro_rules! templates {
    ($($name:literal),*) => { [$((concat!($name, ".html"), include_str!(concat!("web/", $name, ".html")))),*] };
}

const TEMPLATES: &[(&str, &str)] = &templates![
    "layout",
    "parts",
    "refusal",
    "sign-in",
    "fleet",
    "clusters",
    "cluster",
    "tree",
    "object",
    "logs",
    "owners",
    "owner",
    "diff",
    "deletions",
    "removals",
    "sources",
    "search",
    "why",
    "action"
];

/// Each file's path, type and content.
pub const ASSETS: [(&str, &str, &str); 3] = [
    ("/assets/console.css", "text/css; charset=utf-8", include_str!("web/console.css")),
    ("/assets/console.js", "text/javascript; charset=utf-8", include_str!("web/console.js")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("web/icon.svg")),
];

/// What every page knows of its request.
#[derive(Default, Serialize)]
pub struct Frame {
    /// Empty until the user is known.
    pub user: String,
    path: String,
    /// The parameters that have a value.
    pub query: BTreeMap<String, String>,
    /// The entry of the navigation that the page belongs to.
    section: &'static str,
    refresh_seconds: u32,
}

impl Frame {
    pub fn new(uri: &Uri, section: &'static str, refresh_seconds: u32) -> Self {
        let pairs: Vec<(String, String)> =
            serde_urlencoded::from_str(uri.query().unwrap_or_default()).unwrap_or_default();
        let pairs = pairs.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        let query = pairs.filter(|(_, value)| !value.is_empty()).collect();
        Self { user: String::new(), path: uri.path().into(), query, section, refresh_seconds }
    }
}

pub struct Templates(Environment<'static>);

impl Templates {
    pub fn new() -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_auto_escape_callback(|_| AutoEscape::Html);
        environment.set_debug(false);
        for (name, source) in TEMPLATES {
            environment.add_template(name, source)?;
        }
        environment.add_global("states", Serde(State::ALL));
        environment.add_function("url", url);
        environment.add_function("tiles", tiles);
        environment.add_filter("number", number);
        environment.add_filter("total", total);
        Ok(Self(environment))
    }

    pub fn render(&self, template: &str, frame: &Frame, page: &impl Serialize) -> Result<String, Refusal> {
        let values = context! { frame => Serde(frame), page => Serde(page) };
        let html = self.0.get_template(template).and_then(|template| template.render(values));
        html.map_err(|error| Refusal::internal(format!("cannot make the page: {error}")))
    }

    pub fn refusal(&self, frame: &Frame, Refusal { status, message }: Refusal) -> Response {
        let page =
            BTreeMap::from([("title", status.canonical_reason().unwrap_or_default()), ("message", &message)]);
        match self.render("refusal.html", frame, &page) {
            Ok(html) => (status, Html(html)).into_response(),
            Err(failure) => (StatusCode::INTERNAL_SERVER_ERROR, failure.message).into_response(),
        }
    }
}

/// A path with a query. The named arguments replace those of `base`, and one that is empty is left out.
fn url(path: &str, base: Option<Value>, changes: Kwargs) -> Result<String, Error> {
    let mut query = BTreeMap::new();
    if let Some(base) = base {
        for name in base.try_iter()? {
            query.insert(name.to_string(), base.get_item(&name)?);
        }
    }
    for name in changes.args() {
        query.insert(name.into(), changes.get::<Option<Value>>(name)?.unwrap_or_default());
    }
    let given = query.into_iter().filter(|(_, value)| value.is_true());
    let query =
        serde_urlencoded::to_string(Vec::from_iter(given.map(|(name, value)| (name, value.to_string()))));
    Ok(query.ok().filter(|query| !query.is_empty()).map_or(path.into(), |query| format!("{path}?{query}")))
}

/// The SVG path that covers `count` tiles from the tile `first` on, in a grid of this many columns. So a map takes the
/// same few bytes for any number of clusters.
fn tiles(first: usize, count: usize, columns: usize) -> String {
    const TILE: usize = 10;
    let (mut at, end, columns) = (first, first + count, columns.max(1));
    let mut path = String::new();
    while at < end {
        let (row, column) = (at / columns, at % columns);
        let width = (end - at).min(columns - column);
        let rows = if width == columns { (end - at) / columns } else { 1 };
        path += &format!("M{} {}h{2}v{3}h-{2}z", column * TILE, row * TILE, width * TILE, rows * TILE);
        at += width * rows;
    }
    path
}

/// The sum of a tally's counts.
fn total(tally: &Value) -> Result<u64, Error> {
    tally.try_iter()?.map(|state| u64::try_from(tally.get_item(&state)?)).sum()
}

/// A number with commas between its thousands.
fn number(value: i64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", number(value / 1000), value % 1000) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_tiles_is_at_most_three_rectangles() {
        assert_eq!(tiles(0, 0, 4), "");
        assert_eq!(tiles(1, 2, 4), "M10 0h20v10h-20z");
        assert_eq!(tiles(3, 10, 4), "M30 0h10v10h-10zM0 10h40v20h-40zM0 30h10v10h-10z");
    }

    #[test]
    fn no_template_turns_escaping_off() {
        Templates::new().unwrap();
        for (name, source) in TEMPLATES {
            assert!(!source.contains("safe") && !source.contains("autoescape"), "{name}");
        }
    }
}
