//! What a JSONPath query can cost, read from its text. The library cannot be interrupted: it parses
//! in time exponential in the nesting, and a short query can select a node any number of times.

use serde_json::Value;

const MAX_BYTES: usize = 1024;
const MAX_NESTING: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Cost {
    /// An estimate of the parser's work. Each level of nesting doubles the steps that a character takes.
    pub parse_steps: usize,
    /// The product of the sizes of the query's unions, such as `['a', 'b']`, and the number of terms in its filters. It
    /// is 0 if the query names a single node.
    repeats: u64,
    /// The number of `..` after the first. Each of them can reach a node once from each of the node's ancestors.
    descents: u32,
    /// The number of searches from `$` inside filters. A filter repeats such a search for each node that it tests.
    searches: u32,
}

pub struct Shape {
    nodes: u64,
    depth: u64,
}

impl Shape {
    pub fn of(value: &Value) -> Self {
        let members = value.as_object().into_iter().flat_map(|members| members.values());
        let children = members.chain(value.as_array().into_iter().flatten()).map(Self::of);
        children.fold(Self { nodes: 1, depth: 1 }, |whole, child| Self {
            nodes: whole.nodes + child.nodes,
            depth: whole.depth.max(child.depth + 1),
        })
    }
}

impl Cost {
    pub fn of(query: &str) -> Result<Self, String> {
        if query.len() > MAX_BYTES {
            return Err(format!("it is longer than {MAX_BYTES} bytes"));
        }
        let skeleton = skeleton(query);
        // For each open bracket or parenthesis, the number of its parts so far.
        let mut open = Vec::new();
        let mut repeats = 1u64;
        let mut parse_steps = query.len();
        for c in skeleton.chars() {
            match (c, open.last_mut()) {
                ('[' | '(', _) => open.push(1),
                (',', Some(parts)) => *parts += 1,
                (']', _) => repeats = repeats.saturating_mul(open.pop().unwrap_or(1)),
                (')', _) => drop(open.pop()),
                _ => {}
            }
            if open.len() > MAX_NESTING {
                return Err(format!("it is nested more than {MAX_NESTING} levels deep"));
            }
            parse_steps += (1 << open.len()) - 1;
        }
        let searches = skeleton.split('$').skip(2).filter(|rest| !names_one_node(rest)).count() as u32;
        let terms =
            skeleton.matches('?').count() + skeleton.matches("||").count() + skeleton.matches("&&").count();
        let is_singular = skeleton.strip_prefix('$').is_some_and(names_one_node);
        let repeats = if is_singular { 0 } else { repeats.saturating_mul(terms.max(1) as u64) };
        Ok(Self {
            parse_steps,
            repeats,
            descents: (skeleton.matches("..").count() as u32).saturating_sub(1),
            searches,
        })
    }

    pub fn visits(&self, Shape { nodes, depth }: &Shape) -> u64 {
        let factors =
            [self.repeats, depth.saturating_pow(self.descents), nodes.saturating_pow(self.searches + 1)];
        factors.into_iter().fold(1, u64::saturating_mul)
    }
}

/// The query without its white space, and with `0` for each string.
fn skeleton(query: &str) -> String {
    let mut skeleton = String::new();
    let mut chars = query.chars();
    while let Some(c) = chars.next() {
        if c == '\'' || c == '"' {
            while let Some(inner) = chars.next().filter(|inner| *inner != c) {
                if inner == '\\' {
                    chars.next();
                }
            }
            skeleton.push('0');
        } else if !c.is_whitespace() {
            skeleton.push(c);
        }
    }
    skeleton
}

/// Whether the segments at the start of `rest` are all single names and indices.
fn names_one_node(mut rest: &str) -> bool {
    loop {
        let after = match rest.split_at_checked(1) {
            Some((".", name)) if !name.starts_with(['.', '*']) => Some(
                name.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || !c.is_ascii()),
            ),
            Some(("[", index)) => {
                index.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-').strip_prefix(']')
            }
            Some((".", _)) => None,
            _ => return true,
        };
        let Some(after) = after else { return false };
        rest = after;
    }
}
