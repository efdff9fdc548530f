use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const IN_A_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The ways in which templates and programs commonly escape a text: for JSON, for YAML in single quotes, and for a URL.
/// A secret is looked for in each of them.
pub fn escaped_forms(text: &str) -> [String; 6] {
    let quoted = serde_json::Value::from(text).to_string();
    let in_json = &quoted[1..quoted.len() - 1];
    let in_gos_json = in_json.replace('&', r"\u0026").replace('<', r"\u003c").replace('>', r"\u003e");
    let in_a_url = utf8_percent_encode(text, IN_A_URL).to_string();
    // Go's `urlquery` writes a space as a plus, and Jinja's `urlencode` keeps slashes.
    let [as_go, as_jinja] = [in_a_url.replace("%20", "+"), in_a_url.replace("%2F", "/")];
    [in_json.into(), in_gos_json, text.replace('\'', "''"), in_a_url, as_go, as_jinja]
}
