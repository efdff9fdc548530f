use spokesync_api::Reason;

/// The content has no signature that the Source trusts.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unverified(pub String);

/// Why a Source or a chart could not be had.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct FetchError {
    pub reason: Reason,
    pub message: String,
}

impl From<anyhow::Error> for FetchError {
    fn from(error: anyhow::Error) -> Self {
        if let Some(error) = error.downcast_ref::<Self>() {
            return error.clone();
        }
        let reason = if error.is::<Unverified>() { Reason::VerificationFailed } else { Reason::FetchFailed };
        Self { reason, message: format!("{error:#}") }
    }
}

impl From<&str> for FetchError {
    fn from(message: &str) -> Self {
        Self { reason: Reason::FetchFailed, message: message.into() }
    }
}
