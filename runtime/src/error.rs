use std::time::Duration;

use kube::core::Status;

use crate::{abbreviate, error_line, special::says_immutable};

/// The longest `Retry-After` that is honoured. A server that asks for a longer pause is retried after this time.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// A call to an API server that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// No usable answer came. A write may or may not have happened.
    #[error("{0}")]
    Unanswered(String),
}

impl ApiError {
    pub fn refused(code: u16, message: impl Into<String>) -> Self {
        Self::Refused(Box::new(Status { code, message: message.into(), ..Status::default() }))
    }

    /// Makes an error from an HTTP response. The body need not be a `Status`: API Priority and Fairness, like a proxy,
    /// answers in plain text, and gives its pause in the `Retry-After` header.
    pub fn from_answer(code: u16, retry_after: Option<&str>, body: &[u8]) -> Self {
        let in_words = || Status {
            code,
            message: match String::from_utf8_lossy(body).trim() {
                "404 page not found" => "the API server does not serve this kind".into(),
                "" => format!("the API server answers with the code {code}"),
                words => abbreviate(words, 200),
            },
            ..Status::default()
        };
        let mut status = serde_json::from_slice::<Status>(body)
            .ok()
            .filter(|status| status.code != 0)
            .unwrap_or_else(in_words);
        if status.details.is_none()
            && let Some(seconds) = retry_after.and_then(|text| text.parse::<u32>().ok())
        {
            status.details = serde_json::from_value(serde_json::json!({"retryAfterSeconds": seconds})).ok();
        }
        Self::Refused(Box::new(status))
    }

    pub fn unanswered(error: impl std::error::Error + 'static) -> Self {
        Self::Unanswered(format!("no answer from the API server: {}", error_line(&error)))
    }

    /// The error for an answer that cannot be parsed. It gives the position but not the text, which might be a
    /// Secret's.
    pub(crate) fn unreadable(error: serde_json::Error) -> Self {
        Self::Unanswered(format!("the API server's answer cannot be read at column {}", error.column()))
    }

    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Refused(status) => Some(status),
            Self::Unanswered(_) => None,
        }
    }

    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// Whether the server has refused the call, for another reason than being busy or behind.
    pub fn is_lasting(&self) -> bool {
        self.code().is_some_and(|code| ![408, 410, 429, 504].contains(&code))
    }

    pub fn is_missing_namespace(&self) -> bool {
        let details = self.status().and_then(|status| status.details.as_ref());
        self.is_not_found() && details.is_some_and(|details| details.kind == "namespaces")
    }

    /// Whether the object already exists, or is not in the state that the write presumed.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// How long the server wants to be left alone, if it is overloaded.
    pub fn retry_after(&self) -> Option<Duration> {
        let status = self.status()?;
        let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        let is_overloaded = status.code == 429 || status.code == 503 && seconds > 0;
        is_overloaded.then(|| Duration::from_secs(seconds.max(1).into()).min(LONGEST_PAUSE))
    }

    /// Whether the server's only objections are to changes of immutable fields.
    pub fn is_about_immutability(&self) -> bool {
        self.code() == Some(422)
            && self.causes().next().is_some()
            && self.causes().all(|(_, message)| says_immutable(message))
    }

    /// Describes the error for a user. A refusal can quote values, so for a Secret it is cut down to the paths of the
    /// fields.
    pub fn describe(&self, is_of_a_secret: bool) -> String {
        // These messages quote no value. They are about a namespace, or about the caller's rights.
        let is_harmless = |status: &Status| {
            status.code == 404 || status.code == 403 && status.message.contains(" is forbidden: User ")
        };
        let Status { code, reason, .. } = match self.status() {
            Some(status) if is_of_a_secret && !is_harmless(status) => status,
            _ => return self.to_string(),
        };
        let fields: Vec<_> = self.fields().collect();
        let place = if fields.is_empty() { String::new() } else { format!(" at {}", fields.join(", ")) };
        format!("refused with {code} {reason}{place}; the message is withheld, as it may quote a Secret")
    }

    /// The paths of the fields that the server objects to.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.causes().map(|(field, _)| field).filter(|field| !field.is_empty())
    }

    /// The field and the message of each of the server's objections.
    pub fn causes(&self) -> impl Iterator<Item = (&str, &str)> {
        let causes = self.status().and_then(|status| status.details.as_ref()).map(|details| &details.causes);
        causes.into_iter().flatten().map(|cause| (cause.field.as_str(), cause.message.as_str()))
    }
}
