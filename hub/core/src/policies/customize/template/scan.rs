//! What can be told of a template without parsing it: which properties it reads, and whether it
//! is safe to hand to the library, which keeps its own copy of every variable and argument.

use std::collections::BTreeSet;

const MAX_NESTING: usize = 32;
/// The most `else` branches in a template. The parser recurses for each `else if` of a chain, and does not count that
/// against its depth limit.
const MAX_ELSES: usize = 1000;
/// How deep the library lets templates call each other.
const CALL_DEPTH: usize = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reads {
    names: BTreeSet<String>,
    /// The template uses dot as a whole, as in `range .`, and so may read every property.
    everything: bool,
}

impl Reads {
    pub fn extend(&mut self, other: &Self) {
        self.names.extend(other.names.iter().cloned());
        self.everything |= other.everything;
    }

    pub fn any_of(&self, keys: &BTreeSet<&str>) -> bool {
        keys.iter().any(|key| self.everything || self.names.contains(*key))
    }
}

pub struct Scan {
    pub reads: Reads,
    /// The most values that can be alive at once.
    pub slots: usize,
}

pub fn scan(mut text: &str) -> Result<Scan, String> {
    let mut reads = Reads::default();
    let mut variables = 0;
    let mut longest = 1;
    let mut calls = false;
    let mut elses = 0;
    while let Some((_, action)) = text.split_once("{{") {
        let words;
        (words, text) = words_of(action);
        let mut depth = 0usize;
        for (index, word) in words.iter().enumerate() {
            match *word {
                "(" => depth += 1,
                ")" => depth = depth.saturating_sub(1),
                ":" | "," => variables += 1,
                "else" => elses += 1,
                "template" | "block" => calls = true,
                "." | "$" => match index.checked_sub(1).map(|before| words[before]).zip(words.get(index + 1))
                {
                    Some(("index", key)) if key.starts_with('"') && !key.contains('\\') => {
                        reads.names.insert(key.trim_matches('"').into());
                    }
                    _ => reads.everything = true,
                },
                _ if word.starts_with(['.', '$']) => {
                    reads.names.extend(word.split('.').skip(1).map(String::from))
                }
                _ => {}
            }
            if depth > MAX_NESTING {
                return Err(format!("its parentheses are nested more than {MAX_NESTING} levels deep"));
            }
        }
        if elses > MAX_ELSES {
            return Err(format!("it has more than {MAX_ELSES} `else` branches"));
        }
        longest = words.len().max(longest);
    }
    Ok(Scan { reads, slots: longest + (variables + 1) * if calls { CALL_DEPTH } else { 1 } })
}

/// The words of the action that `text` starts with, and the text after it.
fn words_of(mut text: &str) -> (Vec<&str>, &str) {
    let is_in_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '.' | '$') || !c.is_ascii();
    let mut words = Vec::new();
    loop {
        text = text.trim_start();
        let length = match text.chars().next() {
            None => return (words, text),
            Some(_) if text.starts_with("}}") => return (words, &text[2..]),
            Some(_) if text.starts_with("/*") => text[2..].find("*/").map(|end| end + 4),
            Some('`') => text[1..].find('`').map(|end| end + 2),
            Some(quote @ ('"' | '\'')) => {
                let mut escaped = false;
                let is_end = |c| {
                    !std::mem::take(&mut escaped) && {
                        escaped = c == '\\';
                        c == quote
                    }
                };
                text[1..].find(is_end).map(|end| end + 2)
            }
            // A keyword ends at a dot: `if.x`.
            Some(c) if c.is_alphabetic() => text.find(|c| !is_in_word(c) || c == '.' || c == '$'),
            Some(c) if is_in_word(c) => text.find(|c| !is_in_word(c)),
            Some(_) => Some(1),
        };
        let (word, rest) = text.split_at(length.unwrap_or(text.len()));
        words.push(word);
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_template_reads_is_never_underestimated() {
        for (text, reads) in [
            ("a.b {{ .x }}. {{- if eq $.y \"1.5 .z\" }} $ {{ end }}", "x y"),
            ("{{ index . \"x\" | printf `. %s` }}{{/* . */}}{{ $v := .y }}{{ $v }}", "x y"),
            ("{{ printf \"\\\"}}\" . }}", "x y z"),
            ("{{ range $k, $v := . }}{{ end }}", "x y z"),
            ("{{ index . .x }}", "x y z"),
            ("{{ index $ \"\\x79\" }}", "x y z"),
            ("{{if.x}}{{with$.y}}{{end}}{{end}}", "x y"),
            ("{{range.}}{{end}}", "x y z"),
            ("{{ len (.) }}", "x y z"),
            ("{{ \"x\" | index . }}", "x y z"),
        ] {
            let scanned = scan(text).unwrap().reads;
            let keys: Vec<_> =
                ["x", "y", "z"].into_iter().filter(|key| scanned.any_of(&[*key].into())).collect();
            assert_eq!(keys.join(" "), reads, "{text}");
        }
    }
}
