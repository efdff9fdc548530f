use spokesync_proto::GroupKind;
use spokesync_runtime::{ApiError, abbreviate};

/// Why an object is not as its clause wants it.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: &'static str,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &'static str, message: impl AsRef<str>) -> Self {
        Self { reason, message: abbreviate(message.as_ref(), 1000) }
    }

    /// An API server's refusal quotes values, so that of a Secret is cut down to field paths.
    pub fn refused(kind: &GroupKind, error: &ApiError) -> Self {
        // These are the server's own words, about a namespace or the agent's rights.
        let is_harmless =
            |code, message: &str| code == 404 || code == 403 && message.contains(" is forbidden: User ");
        let message = match error.status() {
            Some(status) if kind.is_secret() && !is_harmless(status.code, &status.message) => {
                let fields: Vec<_> = error.fields().collect();
                let place =
                    if fields.is_empty() { String::new() } else { format!(" at {}", fields.join(", ")) };
                let (code, reason) = (status.code, &status.reason);
                format!(
                    "refused with {code} {reason}{place}; the message is withheld, as it may quote the Secret"
                )
            }
            _ => error.to_string(),
        };
        Self::new("ApplyFailed", message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_of_a_secret_is_not_quoted() {
        let error = ApiError::refused(400, "webhook denied: hunter2 is too short");
        assert!(Problem::refused(&GroupKind::new("", "ConfigMap"), &error).message.contains("hunter2"));
        assert!(!Problem::refused(&GroupKind::new("", "Secret"), &error).message.contains("hunter2"));
    }
}
