//! Names for the objects that an import makes.

/// Makes a text fit to be an object's name, and a part of a label.
pub fn as_name(text: &str) -> String {
    let name = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let name = Vec::from_iter(name.split('-').filter(|part| !part.is_empty())).join("-");
    if name.is_empty() { "app".into() } else { format!("{name:.56}").trim_end_matches('-').into() }
}

/// Returns `wish`, or else `wish` with the lowest number that is free.
pub fn free_name(wish: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{wish}-{number}"));
    [wish.to_owned()].into_iter().chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}
