//! Messages about a name that matches nothing.

/// The message for a `what`, such as a kind, that has no such name. It suggests a near name among `known`.
pub fn no_such(what: &str, typed: &str, known: impl IntoIterator<Item: AsRef<str>>) -> String {
    format!("there is no {what} {typed}{}", suggestion(typed, known))
}

/// The end of a message that suggests a near name among `known`, or nothing if there is none.
pub fn suggestion(typed: &str, known: impl IntoIterator<Item: AsRef<str>>) -> String {
    let distance = |word: &str| strsim::osa_distance(&typed.to_lowercase(), &word.to_lowercase());
    let nearest = known.into_iter().map(|word| (distance(word.as_ref()), word.as_ref().to_owned())).min();
    let near = nearest.filter(|(distance, _)| *distance <= typed.len().div_ceil(3));
    near.map(|(_, word)| format!("; did you mean {word}?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_name_is_suggested() {
        let suggest = |typed| suggestion(typed, ["oslo", "lima", "production-eu"]);
        assert_eq!(suggest("olso"), "; did you mean oslo?");
        assert_eq!(suggest("Prodution-eu"), "; did you mean production-eu?");
        assert_eq!(suggest("pune"), "");
    }
}
