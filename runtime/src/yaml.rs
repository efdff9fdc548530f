//! Writes JSON for programs that parse it as YAML: the API server in a server-side apply, helm and kustomize. Ordinary
//! JSON will not do, because YAML is not quite a superset of JSON.

use std::fmt::Write;

use serde_json::Value;

/// YAML limits an implicit key to 1,024 characters, so a key that is longer than this is written as an explicit key.
const LONGEST_IMPLICIT_KEY: usize = 1000;

pub fn to_yaml(value: &Value) -> String {
    let mut text = String::with_capacity(1024);
    write_yaml(value, &mut text);
    text
}

fn write_yaml(value: &Value, out: &mut String) {
    match value {
        Value::String(text) => write_string(text, out),
        Value::Array(items) => {
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { "," });
                write_yaml(item, out);
            }
            out.push(']');
        }
        Value::Object(members) => {
            out.push('{');
            for (index, (key, member)) in members.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { "," });
                let start = out.len();
                write_string(key, out);
                if out.len() - start > LONGEST_IMPLICIT_KEY {
                    out.insert_str(start, "? ");
                }
                out.push(':');
                write_yaml(member, out);
            }
            out.push('}');
        }
        scalar => drop(write!(out, "{scalar}")),
    }
}

/// Writes a quoted string. It escapes what JSON requires, and also what YAML would refuse or take for a line break.
fn write_string(text: &str, out: &mut String) {
    out.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => out.extend(['\\', c]),
            '\n' => out.push_str("\\n"),
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                let _ = write!(out, "\\u{:04x}", u32::from(c));
            }
            _ => out.push(c),
        }
    }
    out.push('"');
}
