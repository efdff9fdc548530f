use spokesync_api::Reason;
use spokesync_proto::{ObjectKey, wire};
use spokesync_runtime::{ApiError, abbreviate};

/// Why an object is not as its clause wants it.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Problem {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: abbreviate(message.as_ref(), 1000) }
    }

    pub fn to_wire(&self, key: &ObjectKey) -> wire::Problem {
        wire::Problem {
            object: Some(key.to_wire()),
            reason: self.reason.to_string(),
            message: self.message.clone(),
        }
    }

    pub fn refused(error: &ApiError, is_confidential: bool) -> Self {
        Self::new(Reason::ApplyFailed, error.describe(is_confidential))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_of_a_secret_is_not_quoted() {
        let error = ApiError::refused(400, "webhook denied: hunter2 is too short");
        assert!(Problem::refused(&error, false).message.contains("hunter2"));
        assert!(!Problem::refused(&error, true).message.contains("hunter2"));
    }
}
