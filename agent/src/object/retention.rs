//! Why an object that no unit wants any longer is left in place.

use spokesync_api::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    Marked,
    Adopted,
    HoldsData,
    Orphaned,
    Occupied,
}

impl Retention {
    const ALL: [Self; 5] = [Self::Marked, Self::Adopted, Self::HoldsData, Self::Orphaned, Self::Occupied];

    pub fn reason(self) -> Reason {
        match self {
            Self::Marked => Reason::Marked,
            Self::Adopted => Reason::Adopted,
            Self::HoldsData => Reason::HoldsData,
            Self::Orphaned => Reason::Orphaned,
            Self::Occupied => Reason::Occupied,
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::Marked => "a label or an annotation forbids deleting it",
            Self::Adopted => "spokesync did not create it",
            Self::HoldsData => "deleting an object of its kind can lose data",
            Self::Orphaned => "its Delivery has deletionPolicy Orphan",
            Self::Occupied => "it still holds objects of others",
        }
    }

    /// The value of the label `spokesync.io/managed` on an object that is left in place for this reason.
    pub fn label(self) -> String {
        format!("left-{}", self.reason().as_str().to_lowercase())
    }

    pub fn of_label(value: &str) -> Option<Self> {
        let word = value.strip_prefix("left-")?;
        Self::ALL.into_iter().find(|retention| retention.reason().as_str().eq_ignore_ascii_case(word))
    }
}
