//! Jinja's filters, where the library lacks one, or lets an undefined name pass for an empty value.

use base64::{Engine, prelude::BASE64_STANDARD};
use minijinja::{
    Environment, Error, ErrorKind, HtmlEscape, State, Value, filters,
    value::{Kwargs, Rest, ValueKind, ValueOrKwargs},
};
use minijinja_contrib::filters as contributed;
use spokesync_proto::Digest;
use spokesync_runtime::to_yaml;

pub fn invalid(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("{error:#}"))
}

/// Fails if the value, or anything in it, is undefined.
pub fn ensure_defined(state: &State<'_, '_>, value: &Value) -> Result<(), Error> {
    let mut unchecked = vec![value.clone()];
    while let Some(value) = unchecked.pop() {
        state.consume_fuel(1)?;
        match value.kind() {
            // This fails with the library's own error, which names what is undefined.
            ValueKind::Undefined => drop(value.get_attr("")?),
            ValueKind::Seq => unchecked.extend(value.try_iter()?),
            ValueKind::Map => unchecked.extend(value.try_iter()?.filter_map(|key| value.get_item(&key).ok())),
            _ => {}
        }
    }
    Ok(())
}

pub fn add_to(environment: &mut Environment<'_>) {
    minijinja_contrib::add_to_environment(environment);
    let center = |text: &str, width: Option<u16>| format!("{text:^0$}", width.unwrap_or(80).into());
    // Each filter comes with the arguments that Jinja2 takes in this order, and that the library takes only by name.
    let table: [(&str, Value, &[&str]); _] = [
        ("b64decode", Value::from_function(from_base64), &[]),
        ("b64encode", Value::from_function(|text: &str| BASE64_STANDARD.encode(text)), &[]),
        ("center", Value::from_function(center), &[]),
        ("escape", Value::from_function(filters::escape), &[]),
        ("e", Value::from_function(filters::escape), &[]),
        ("forceescape", Value::from_function(|text: &str| HtmlEscape(text).to_string()), &[]),
        ("format", Value::from_function(filters::format), &[]),
        ("indent", Value::from_function(filters::indent), &[]),
        ("join", Value::from_function(filters::join), &[]),
        ("pprint", Value::from_function(filters::pprint), &[]),
        ("sha256", Value::from_function(|text: &str| Digest::of(text).to_string()), &[]),
        ("sort", Value::from_function(filters::sort), &["reverse", "case_sensitive", "attribute"]),
        ("string", Value::from_function(filters::string), &[]),
        ("striptags", Value::from_function(contributed::striptags), &[]),
        ("tojson", Value::from_function(to_json), &[]),
        ("toyaml", Value::from_function(to_block_yaml), &[]),
        ("truncate", Value::from_function(contributed::truncate), &["length", "killwords", "end", "leeway"]),
        ("urlencode", Value::from_function(filters::urlencode), &[]),
        ("wordcount", Value::from_function(contributed::wordcount), &[]),
        (
            "wordwrap",
            Value::from_function(contributed::wordwrap),
            &["width", "break_long_words", "wrapstring"],
        ),
        ("xmlattr", Value::from_function(xml_attributes), &[]),
    ];
    for (name, filter, keywords) in table {
        environment.add_filter(name, move |state: &mut State<'_, '_>, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            arguments.iter().try_for_each(|argument| ensure_defined(state, argument))?;
            filter.call(state, &by_name(arguments, keywords)?)
        });
    }
}

/// Turns positional arguments into the named `keywords`. The first argument is the value to filter, and stays as it is.
fn by_name(mut arguments: Vec<Value>, keywords: &[&str]) -> Result<Vec<Value>, Error> {
    if keywords.is_empty() || arguments.is_empty() {
        return Ok(arguments);
    }
    let mut named = Vec::new();
    if let Some(options) = arguments.pop_if(|last| last.is_kwargs()) {
        for key in options.try_iter()? {
            named.push((key.to_string(), options.get_item(&key)?));
        }
    }
    if arguments.len() > keywords.len() + 1 {
        return Err(ErrorKind::TooManyArguments.into());
    }
    named.extend(
        keywords.iter().map(|keyword| keyword.to_string()).zip(arguments.drain(arguments.len().min(1)..)),
    );
    arguments.push(Kwargs::from_iter(named).into());
    Ok(arguments)
}

fn as_json(value: &Value) -> Result<serde_json::Value, Error> {
    serde_json::to_value(value).map_err(invalid)
}

fn from_base64(text: &str) -> Result<String, Error> {
    let text = BASE64_STANDARD.decode(text).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    text.ok_or_else(|| invalid("it is not the base64 of a text"))
}

fn to_json(value: &Value, indent: Option<Value>, options: Kwargs) -> Result<String, Error> {
    if indent.is_none() && options.args().next().is_none() {
        return Ok(to_yaml(&as_json(value)?));
    }
    filters::tojson(value, indent, options).map(|text| text.to_string())
}

fn to_block_yaml(value: &Value) -> Result<String, Error> {
    serde_saphyr::to_string(&as_json(value)?).map(|text| text.trim_end().to_owned()).map_err(invalid)
}

fn xml_attributes(map: &Value) -> Result<String, Error> {
    let serde_json::Value::Object(members) = as_json(map)? else {
        return Err(invalid("xmlattr takes a map"));
    };
    let attribute = |(name, value): (&String, &serde_json::Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        format!(" {}=\"{}\"", HtmlEscape(name), HtmlEscape(&text))
    };
    Ok(members.iter().filter(|(_, value)| !value.is_null()).map(attribute).collect())
}
