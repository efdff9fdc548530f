//! A limit on the memory that one render takes for what it parses. Limiting the size of the text is not enough: the
//! eight bytes `{"a":1},` become a map of several hundred bytes.

use std::{cell::Cell, fmt};

use anyhow::anyhow;
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

/// The budget of a render whose owner is in the hub's namespace.
pub const SYSTEM_BYTES: usize = 768 << 20;
/// The budget of a tenant's render. Several tenants may render at a time.
pub const TENANT_BYTES: usize = 128 << 20;

/// Roughly what the allocator gives out for a map, for a member of a map, and for any value.
pub(crate) const MAP_BYTES: usize = 640;
pub(crate) const MEMBER_BYTES: usize = 96;
pub(crate) const VALUE_BYTES: usize = 48;

struct Budget {
    whole: usize,
    left: Cell<usize>,
}

tokio::task_local! {
    /// The budget of the current render. It is task-local because `Deserialize` takes no argument to pass it in.
    static BUDGET: Budget;
}

/// Runs `render` with a budget of `bytes`. Outside such a call there is no limit.
pub async fn within<T>(bytes: usize, render: impl Future<Output = T>) -> T {
    BUDGET.scope(Budget { whole: bytes, left: Cell::new(bytes) }, render).await
}

pub fn within_now<T>(bytes: usize, parse: impl FnOnce() -> T) -> T {
    BUDGET.sync_scope(Budget { whole: bytes, left: Cell::new(bytes) }, parse)
}

/// How much of the budget was left at one moment.
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl Mark {
    /// Lowers this mark by what was spent between `before` and `after`, so that a rewind to it does not refund that.
    pub fn without(self, (before, after): (Self, Self)) -> Self {
        Self(self.0.saturating_sub(before.0.saturating_sub(after.0)))
    }
}

pub fn mark() -> Mark {
    Mark(BUDGET.try_with(|budget| budget.left.get()).unwrap_or(0))
}

/// Refunds all that was spent since the mark. Call this when the values parsed since then are dropped or replaced.
pub fn rewind(Mark(left): Mark) {
    let _ = BUDGET.try_with(|budget| budget.left.set(left));
}

pub fn spend(bytes: usize) -> anyhow::Result<()> {
    let take = |Budget { whole, left }: &Budget| {
        let before = left.replace(left.get().saturating_sub(bytes));
        if bytes <= before {
            return Ok(());
        }
        Err(anyhow!("the component's objects and values need more than {} MiB of memory", whole >> 20))
    };
    BUDGET.try_with(take).unwrap_or(Ok(()))
}

/// A JSON value that is charged to the budget while it is parsed, so that the parser stops at the limit.
#[derive(Default)]
pub struct Metered(pub Value);

impl<'de> Deserialize<'de> for Metered {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        spend(VALUE_BYTES).map_err(D::Error::custom)?;
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any valid JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        spend(text.len()).map_err(E::custom)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Metered(item)) = source.next_element()? {
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        spend(MAP_BYTES).map_err(A::Error::custom)?;
        let mut members = Map::new();
        while let Some((name, Metered(member))) = source.next_entry::<String, _>()? {
            spend(MEMBER_BYTES + name.len()).map_err(A::Error::custom)?;
            members.insert(name, member);
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{block_on, yaml};

    #[test]
    fn json_yaml_and_aliases_all_stop_at_the_limit_which_is_one_for_the_whole_render() {
        let rows = |count| vec![r#"{"a":1}"#; count].join(",");
        let aliases = format!("a: &a [{}]\nb: [{}]", rows(100), vec!["*a"; 100].join(","));
        for text in [format!(r#"{{"b":[{}]}}"#, rows(2000)), format!("b: [{}]", rows(2000)), aliases] {
            let error =
                block_on(within(1 << 20, async { yaml::documents("f", text.as_bytes()) })).unwrap_err();
            assert!(error.to_string().contains("more than 1 MiB of memory"), "{error}");
        }
        let half = format!("b: [{}]", rows(800));
        let twice = async { [(); 2].map(|()| yaml::documents("f", half.as_bytes()).is_ok()) };
        assert_eq!(block_on(within(1 << 20, twice)), [true, false]);
    }

    #[test]
    fn a_metered_value_is_the_same_as_a_plain_one() {
        let text = r#"{"a": [1.5, -7, 18446744073709551615, null, "", true, {}]}"#;
        assert_eq!(
            serde_json::from_str::<Metered>(text).unwrap().0,
            serde_json::from_str::<Value>(text).unwrap()
        );
    }
}
