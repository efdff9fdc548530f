use std::fmt;

use spokesync_api::{
    LabelRequirement, LabelSelector,
    names::{is_label_key, is_label_value, label},
};
use spokesync_runtime::{Labels, abbreviate};

/// A label selector that is known to be well formed.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    /// The values that match. If the list is empty, any value matches.
    values: Vec<String>,
    negated: bool,
}

/// The result of matching an owner's selectors against a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    Yes,
    /// The selectors match, but the hub withholds the content: a tenant has enrolled the cluster, and so can read all
    /// that the cluster is sent. The cluster keeps what it already has.
    Withheld,
    No,
}

impl Match {
    /// Matches selectors against a cluster's labels. A cluster that was enrolled from a namespace outside `trusted` is
    /// withheld, unless a matching selector explicitly asks for tenants' clusters.
    pub fn of(selectors: &[Selector], cluster: &Labels, trusted: &[&str]) -> Self {
        let belongs_to_tenant =
            cluster.get(label::OWNER_NAMESPACE).is_some_and(|owner| !trusted.contains(&owner.as_str()));
        let mut matching = selectors.iter().filter(|selector| selector.matches(cluster)).peekable();
        if matching.peek().is_none() {
            Self::No
        } else if belongs_to_tenant && !matching.any(Selector::asks_for_tenants_clusters) {
            Self::Withheld
        } else {
            Self::Yes
        }
    }
}

impl Selector {
    /// Compiles a list of selectors. Each fault goes to `errors`, named by its path below `field`.
    pub fn compile_all(selectors: &[LabelSelector], field: &str, errors: &mut Vec<String>) -> Vec<Self> {
        let compile = |(index, selector)| Self::compile(selector, &format!("{field}[{index}]"), errors);
        selectors.iter().enumerate().map(compile).collect()
    }

    fn compile(selector: &LabelSelector, field: &str, errors: &mut Vec<String>) -> Self {
        let labels = selector.match_labels.iter().map(|(key, value)| {
            let requirement = Requirement { key: key.clone(), values: vec![value.clone()], negated: false };
            requirement.checked().map_err(|fault| format!("{field}.matchLabels: {fault}"))
        });
        let expressions = selector.match_expressions.iter().enumerate().map(|(index, expression)| {
            Requirement::compile(expression)
                .map_err(|fault| format!("{field}.matchExpressions[{index}]: {fault}"))
        });
        let mut requirements = Vec::new();
        for result in labels.chain(expressions) {
            match result {
                Ok(requirement) => requirements.push(requirement),
                Err(fault) => errors.push(fault),
            }
        }
        Self(requirements)
    }

    /// Whether the selector explicitly asks for tenants' clusters. It does if it requires the owner-namespace label, a
    /// label with the prefix that tenants' Clusters pass on, or a cluster by name.
    fn asks_for_tenants_clusters(&self) -> bool {
        self.0.iter().filter(|requirement| !requirement.negated).any(|Requirement { key, values, .. }| {
            key == label::OWNER_NAMESPACE
                || key.starts_with(label::TENANT_PREFIX)
                || key == label::CLUSTER_NAME && !values.is_empty()
        })
    }

    /// Whether the selector explicitly asks for the hub's own cluster, by its label or by its name.
    pub fn asks_for_the_hub(&self) -> bool {
        self.0.iter().filter(|requirement| !requirement.negated).any(|Requirement { key, values, .. }| {
            key == label::HUB_CLUSTER || key == label::CLUSTER_NAME && !values.is_empty()
        })
    }

    pub fn matches_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.first_miss(labels).is_none()
    }

    pub fn any_matches(selectors: &[Self], labels: &Labels) -> bool {
        selectors.iter().any(|selector| selector.matches(labels))
    }

    fn first_miss(&self, labels: &Labels) -> Option<&Requirement> {
        self.0.iter().find(|Requirement { key, values, negated }| {
            labels.get(key).is_some_and(|value| values.is_empty() || values.contains(value)) == *negated
        })
    }

    /// Explains why none of the selectors matches `labels`. In the message, `field` names the list of selectors and
    /// `whose` names the thing that has the labels.
    pub fn explain_all(field: &str, selectors: &[Self], whose: &str, labels: &Labels) -> String {
        let explain = |(index, selector): (usize, &Self)| {
            let wanted = selector.first_miss(labels)?;
            let key = &wanted.key;
            let found = labels.get(key).map_or(format!("no label {key}"), |value| format!("{key}={value}"));
            Some(format!("{field}[{index}] wants {wanted}, and {whose} has {found}"))
        };
        Vec::from_iter(selectors.iter().enumerate().filter_map(explain)).join("; ")
    }
}

/// Formats the requirement in the syntax of kubectl's `--selector`.
impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let not = if self.negated { "!" } else { "" };
        match &self.values[..] {
            [] => write!(f, "{not}{key}"),
            [value] => write!(f, "{key}{not}={value}"),
            values => write!(f, "{key} {} ({})", if self.negated { "notin" } else { "in" }, values.join(",")),
        }
    }
}

impl Requirement {
    fn compile(LabelRequirement { key, operator, values }: &LabelRequirement) -> Result<Self, String> {
        let negated = match (operator.as_str(), values.is_empty()) {
            ("In", false) | ("Exists", true) => false,
            ("NotIn", false) | ("DoesNotExist", true) => true,
            ("In" | "NotIn", true) => return Err(format!("operator {operator} needs values")),
            ("Exists" | "DoesNotExist", false) => return Err(format!("operator {operator} takes no values")),
            _ => {
                return Err(format!("operator {} is not In, NotIn, Exists or DoesNotExist", quote(operator)));
            }
        };
        Self { key: key.clone(), values: values.clone(), negated }.checked()
    }

    fn checked(self) -> Result<Self, String> {
        if !is_label_key(&self.key) {
            return Err(format!("{} is not a label key", quote(&self.key)));
        }
        match self.values.iter().find(|value| !is_label_value(value)) {
            Some(value) => Err(format!("{} is not a label value", quote(value))),
            None => Ok(self),
        }
    }
}

fn quote(text: &str) -> String {
    format!("{:?}", abbreviate(text, 100))
}
