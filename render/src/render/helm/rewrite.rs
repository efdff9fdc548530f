//! Rewrites each call of a function that generates something, so that it goes through `kept.tpl`. Lines keep
//! their numbers.

use std::sync::LazyLock;

use regex::Regex;
use spokesync_proto::Digest;

/// What a function makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    /// Random text, of which the arguments give only the form.
    Text,
    Number,
    Time,
    Key,
    /// A value that is made from the function's arguments and a salt.
    Derived,
    Certificate,
}

/// The template functions that generate something, each with the number of its arguments and what it makes.
const FUNCTIONS: [(&str, usize, Product); 19] = [
    ("randAlphaNum", 1, Product::Text),
    ("randAlpha", 1, Product::Text),
    ("randNumeric", 1, Product::Text),
    ("randAscii", 1, Product::Text),
    ("randBytes", 1, Product::Text),
    ("uuidv4", 0, Product::Text),
    ("randInt", 2, Product::Number),
    ("now", 0, Product::Time),
    ("genPrivateKey", 1, Product::Key),
    ("shuffle", 1, Product::Derived),
    ("bcrypt", 1, Product::Derived),
    ("htpasswd", 2, Product::Derived),
    ("encryptAES", 2, Product::Derived),
    ("genCA", 2, Product::Certificate),
    ("genCAWithKey", 3, Product::Certificate),
    ("genSelfSignedCert", 4, Product::Certificate),
    ("genSelfSignedCertWithKey", 5, Product::Certificate),
    ("genSignedCert", 5, Product::Certificate),
    ("genSignedCertWithKey", 6, Product::Certificate),
];

pub fn signature(function: &str) -> Option<(usize, Product)> {
    FUNCTIONS.iter().find(|(name, ..)| *name == function).map(|(_, arity, product)| (*arity, *product))
}

/// The named templates that a rewritten text calls.
pub fn library() -> String {
    include_str!("kept.tpl").replace("FUNCTIONS", &FUNCTIONS.map(|(name, ..)| name).join("|"))
}

/// Whether a text may have a call to rewrite. A false positive costs only time. The test is broad because a call can
/// hide in a quoted text for `tpl`, or come with an object that is looked up.
pub fn may_need_rewriting(text: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let names = FUNCTIONS.map(|(name, ..)| name).join("|");
        Regex::new(&format!(r"(?-u)\b({names}|lookup|keys)\b")).expect("it is constant")
    });
    text.contains("{{") && NAME.is_match(text)
}

pub fn rewrite(text: &str) -> String {
    Rewriter::run(text).output
}

struct Rewriter<'a> {
    text: &'a str,
    at: usize,
    output: String,
    /// The line of the last call: where it ends, its digest, and how many calls it has had so far.
    line: (usize, Digest, usize),
}

impl<'a> Rewriter<'a> {
    fn run(text: &'a str) -> Self {
        let mut rewriter = Self { text, at: 0, output: String::new(), line: Default::default() };
        while let Some(start) = rewriter.rest().find("{{") {
            rewriter.copy(start + 2);
            rewriter.action();
        }
        rewriter.copy(rewriter.rest().len());
        rewriter
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn copy(&mut self, bytes: usize) {
        self.output += &self.rest()[..bytes];
        self.at += bytes;
    }

    /// Copies and rewrites the text up to the `}}` that ends the current template action.
    fn action(&mut self) {
        // For each open parenthesis, and for the action itself: what goes after its present command.
        let mut endings = vec![""];
        loop {
            let rest = self.rest();
            let Some(first) = rest.chars().next() else { return };
            let is_trimmed_end = first.is_ascii_whitespace() && rest[1..].starts_with("-}}");
            if is_trimmed_end || rest.starts_with("}}") {
                self.output += endings[0];
                return;
            }
            match first {
                '/' if rest.starts_with("/*") => self.copy(rest.find("*/").map_or(rest.len(), |end| end + 2)),
                '"' | '\'' | '`' => self.copy(quoted_len(rest, first)),
                '(' => {
                    endings.push("");
                    self.copy(1);
                }
                ')' | '|' => {
                    self.output += endings.last_mut().map_or("", std::mem::take);
                    if first == ')' && endings.len() > 1 {
                        endings.pop();
                    }
                    self.copy(1);
                }
                _ if is_of_a_word(first) => {
                    let word = &rest[..rest.find(|c| !is_of_a_word(c) || c == '.').unwrap_or(rest.len())];
                    match (self.call(word), endings.last_mut()) {
                        (Some(""), _) => {}
                        (Some(ending), Some(last)) => *last = ending,
                        _ => self.copy(rest.find(|c| !is_of_a_word(c)).unwrap_or(rest.len())),
                    }
                }
                _ => self.copy(first.len_utf8()),
            }
        }
    }

    /// If the word is one of the functions: replaces it, and returns what must follow its arguments.
    fn call(&mut self, word: &str) -> Option<&'static str> {
        if word == "tpl" {
            self.output += "list";
            self.at += word.len();
            return Some(r#" | include "spokesync.tpl" "#);
        }
        // Helm returns keys in random order, which would look like a change.
        if word == "keys" {
            self.copy(word.len());
            return Some(" | sortAlpha ");
        }
        let (arity, product) = signature(word)?;
        let start = format!(r#"list "{word}" "{}""#, self.site());
        self.at += word.len();
        let ending = match product {
            Product::Number => r#" | include "spokesync.call" | int "#,
            Product::Time => r#" | include "spokesync.call" | toDate "2006-01-02T15:04:05.999999999Z07:00" "#,
            Product::Certificate => r#" | include "spokesync.call" | fromJson "#,
            Product::Text | Product::Key | Product::Derived => r#" | include "spokesync.call" "#,
        };
        // A function without arguments can itself be an argument, or have a field taken.
        if arity == 0 {
            self.output += &format!("({start}{ending})");
            return Some("");
        }
        self.output += &start;
        Some(ending)
    }

    /// Identifies this call by the text of its line, so that it stays the same when lines move.
    fn site(&mut self) -> String {
        if self.at >= self.line.0 {
            let start = self.text[..self.at].rfind('\n').map_or(0, |end| end + 1);
            let end = self.at + self.rest().find('\n').unwrap_or(self.rest().len());
            self.line = (end, Digest::of(self.text[start..end].trim()), 0);
        }
        self.line.2 += 1;
        format!("{:.10}.{}", self.line.1.to_string(), self.line.2)
    }
}

fn is_of_a_word(c: char) -> bool {
    c.is_alphanumeric() || "_.$".contains(c)
}

fn quoted_len(text: &str, quote: char) -> usize {
    let mut characters = text.char_indices().skip(1);
    while let Some((at, c)) = characters.next() {
        if c == quote {
            return at + 1;
        }
        if c == '\\' && quote != '`' {
            characters.next();
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(text: &str) -> String {
        let site = Regex::new(r#" "[0-9a-f]{10}\.\d""#).unwrap();
        site.replace_all(&rewrite(text), "").replace(r#" | include "spokesync.call" "#, "!")
    }

    #[test]
    fn a_call_ends_where_its_command_does() {
        for (text, expected) in [
            ("a: {{ randAlpha 5 | quote }}", r#"a: {{ list "randAlpha" 5 !| quote }}"#),
            ("{{- 5 | randAlpha -}}", r#"{{- 5 | list "randAlpha"! -}}"#),
            (
                r#"{{ $h := htpasswd (printf "a|)" | lower) (randAlpha 3)}}"#,
                r#"{{ $h := list "htpasswd" (printf "a|)" | lower) (list "randAlpha" 3!)!}}"#,
            ),
            ("{{ keys .a | first }}", "{{ keys .a  | sortAlpha | first }}"),
            ("{{ default uuidv4 .x }}", r#"{{ default (list "uuidv4"!) .x }}"#),
            ("{{ tpl .a\n $ }}", "{{ list .a\n $  | include \"spokesync.tpl\" }}"),
        ] {
            assert_eq!(shape(text), expected);
        }
        assert!(shape("{{ now.Year }}").ends_with(").Year }}"));
    }

    #[test]
    fn only_calls_are_touched() {
        for text in [
            "now {{ .now }} {{ $now }} {{ .a.now }} {{ (.a).now }} {{ $.now }} {{ nowhere }} é",
            r#"{{ "now \" }} now" }} {{ `now \` }} now {{ '"' }} now"#,
            "{{/* now }} {{ now */}} {{- /* it's now */ -}} now",
            "{{ ( \"never closed",
        ] {
            assert_eq!(rewrite(text), text);
        }
    }
}
