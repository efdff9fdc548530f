//! Marks the places in a generated Application that differ by cluster, until it is known which field each ends up in.
//! The marks are private characters, which pass through YAML as plain text.

use serde_json::{Value, json};

const START: char = '\u{e000}';
const END: char = '\u{e001}';

/// `property` is `name`, `server`, `labels.KEY` or `annotations.KEY`.
pub fn of(property: &str) -> String {
    format!("{START}{property}{END}")
}

pub fn is_in(value: &Value) -> bool {
    value.to_string().contains(START)
}

enum Part<'a> {
    Text(&'a str),
    /// A Jinja expression, or `None` for a property that clusters do not have here.
    Expression(Option<String>),
}

fn parts(text: &str) -> impl Iterator<Item = Part<'_>> {
    text.split([START, END]).enumerate().map(|(index, part)| match part.split_once('.') {
        _ if index % 2 == 0 => Part::Text(part),
        Some((map, key)) => Part::Expression(Some(format!("cluster.{map}['{key}']"))),
        None => Part::Expression((part == "name").then(|| "cluster.name".into())),
    })
}

/// Turns a text with marks into a template. A mark that has no expression stays.
pub fn to_template(text: &str) -> String {
    let part = |part| match part {
        Part::Text(text) => text.to_owned(),
        Part::Expression(Some(expression)) => format!("{{{{ {expression} }}}}"),
        Part::Expression(None) => of("server"),
    };
    parts(text).map(part).collect()
}

/// Splits values into those without marks, and a template for the others. The template gives each as JSON, so that a
/// cluster's label stays text. Returns `None` if some mark has no expression.
pub fn split_values(values: &mut Value) -> Option<String> {
    let mut template = String::new();
    extract(values, 0, &mut template)?;
    Some(template)
}

fn extract(values: &mut Value, depth: usize, template: &mut String) -> Option<()> {
    let Some(members) = values.as_object_mut() else { return Some(()) };
    let names =
        Vec::from_iter(members.iter().filter(|(_, member)| is_in(member)).map(|(name, _)| name.clone()));
    for name in names {
        *template += &format!("{}{}:", "  ".repeat(depth), json!(name));
        if members[&name].is_object() {
            template.push('\n');
            extract(&mut members[&name], depth + 1, template)?;
            if members[&name] == json!({}) {
                members.remove(&name);
            }
        } else {
            *template += &format!(" {{{{ {} | tojson }}}}\n", expression(&members.remove(&name)?)?);
        }
    }
    Some(())
}

fn expression(value: &Value) -> Option<String> {
    let list = |items: Option<Vec<String>>| Some(items?.join(", "));
    Some(match value {
        Value::String(text) => {
            let part = |part| match part {
                Part::Text(text) => Some(json!(text).to_string()),
                Part::Expression(expression) => expression,
            };
            let parts = parts(text).filter(|part| text.is_empty() || !matches!(part, Part::Text("")));
            format!("({})", parts.map(part).collect::<Option<Vec<_>>>()?.join(" ~ "))
        }
        Value::Array(items) => format!("[{}]", list(items.iter().map(expression).collect())?),
        Value::Object(members) => {
            let member = |(name, member)| Some(format!("{}: {}", json!(name), expression(member)?));
            format!("{{ {} }}", list(members.iter().map(member).collect())?)
        }
        Value::Null => "none".into(),
        other => other.to_string(),
    })
}

/// The text without its marks, for a name.
pub fn removed(text: &str) -> String {
    parts(text).filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None }).collect()
}
