//! A StatusCollector that is known to be valid, and what it makes of one row.

use std::collections::BTreeSet;

use spokesync_api::{NamedAggregator, NamedExpression, StatusCollectorSpec};
use spokesync_expression::Expression;

use super::{
    datum::Datum,
    expression::{Scope, VARIABLES},
};

const MAX_COLUMNS: usize = 64;
const MAX_NAME_BYTES: usize = 253;

pub struct Collector {
    pub name: String,
    filter: Option<Expression>,
    pub columns: Vec<Column>,
    pub limit: usize,
    /// The collector may read `resourceVersion` or `managedFields` of the hub object. These change with every write,
    /// including a write of the status.
    pub reads_bookkeeping: bool,
}

pub struct Column {
    pub name: String,
    pub role: Role,
    /// The expression that gives the column's value. It is `None` for `COUNT`.
    expression: Option<Expression>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Select,
    GroupBy,
    Count,
    Sum,
    Average,
    Minimum,
    Maximum,
}

/// What one cluster contributes.
#[derive(Clone, Debug, PartialEq)]
pub enum Row {
    Dropped,
    FilterFailed(String),
    /// One value per column.
    Kept(Vec<Result<Datum, String>>),
}

impl Collector {
    /// Compiles a StatusCollector. The error lists all that makes it invalid.
    pub fn compile(name: &str, spec: &StatusCollectorSpec) -> Result<Self, Vec<String>> {
        let StatusCollectorSpec { filter, select, group_by, combined_fields, limit } = spec;
        let mut errors: Vec<String> = Vec::new();
        if !select.is_empty() && group_by.len() + combined_fields.len() > 0 {
            errors.push("spec.select cannot be used with groupBy or combinedFields".into());
        }
        if !group_by.is_empty() && combined_fields.is_empty() {
            errors.push("spec.groupBy needs combinedFields".into());
        }
        if select.is_empty() && combined_fields.is_empty() {
            errors.push("spec needs select or combinedFields".into());
        }
        if *limit < 0 {
            errors.push("spec.limit must not be negative".into());
        }
        if select.len() + group_by.len() + combined_fields.len() > MAX_COLUMNS {
            errors.push(format!("spec has more than {MAX_COLUMNS} columns"));
            return Err(errors);
        }

        let mut builder = Builder { errors, names: BTreeSet::new(), reads_bookkeeping: false };
        let filter = filter.as_ref().and_then(|source| builder.expression("spec.filter".into(), source));
        let mut columns = Vec::new();
        for (list, field, role) in [(select, "select", Role::Select), (group_by, "groupBy", Role::GroupBy)] {
            for (index, NamedExpression { name, def }) in list.iter().enumerate() {
                let field = format!("spec.{field}[{index}]");
                let expression = builder.expression(format!("{field}.def"), def);
                columns.push(builder.column(&field, name, role, expression));
            }
        }
        for (index, aggregator) in combined_fields.iter().enumerate() {
            columns.extend(builder.aggregator(&format!("spec.combinedFields[{index}]"), aggregator));
        }
        let Builder { errors, reads_bookkeeping, .. } = builder;
        let limit = if *limit == 0 { StatusCollectorSpec::default_limit() } else { *limit };
        let limit = limit.try_into().unwrap_or(usize::MAX);
        if errors.is_empty() {
            Ok(Self { name: name.into(), filter, columns, limit, reads_bookkeeping })
        } else {
            Err(errors)
        }
    }

    pub fn reads_object(&self) -> bool {
        let expressions = self.columns.iter().flat_map(|column| &column.expression);
        expressions.chain(&self.filter).any(|expression| expression.reads("obj"))
    }

    pub fn row(&self, scope: &Scope) -> Row {
        scope.begin_row();
        match self.filter.as_ref().map(|filter| scope.evaluate(filter)) {
            None | Some(Ok(Datum::Bool(true))) => {}
            Some(Ok(Datum::Bool(false) | Datum::Null)) => return Row::Dropped,
            Some(Ok(_)) => return Row::FilterFailed("the filter gives neither a bool nor null".into()),
            Some(Err(error)) => return Row::FilterFailed(error),
        }
        let cell =
            |column: &Column| match column.expression.as_ref().map(|expression| scope.evaluate(expression)) {
                Some(Ok(Datum::Json(_))) if column.role == Role::GroupBy => {
                    Err("a map or a list cannot be grouped by".into())
                }
                value => value.unwrap_or(Ok(Datum::Null)),
            };
        Row::Kept(self.columns.iter().map(cell).collect())
    }
}

struct Builder {
    errors: Vec<String>,
    names: BTreeSet<String>,
    reads_bookkeeping: bool,
}

impl Builder {
    fn expression(&mut self, field: String, source: &str) -> Option<Expression> {
        self.reads_bookkeeping |= source.contains("resourceVersion") || source.contains("managedFields");
        Expression::compile(source, &VARIABLES)
            .map_err(|cause| self.errors.push(format!("{field}: {cause}")))
            .ok()
    }

    fn column(&mut self, field: &str, name: &str, role: Role, expression: Option<Expression>) -> Column {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            self.errors.push(format!("{field}.name must have 1 to {MAX_NAME_BYTES} bytes"));
        } else if !self.names.insert(name.into()) {
            self.errors.push(format!("{field}.name: an earlier column is also named {name}"));
        }
        Column { name: name.into(), role, expression }
    }

    fn aggregator(
        &mut self,
        field: &str,
        NamedAggregator { name, r#type, subject }: &NamedAggregator,
    ) -> Option<Column> {
        let role = match r#type.as_str() {
            "COUNT" => Role::Count,
            "SUM" => Role::Sum,
            "AVG" => Role::Average,
            "MIN" => Role::Minimum,
            "MAX" => Role::Maximum,
            _ => {
                self.errors.push(format!("{field}.type is not COUNT, SUM, AVG, MIN or MAX"));
                return None;
            }
        };
        match (role, subject) {
            (Role::Count, Some(_)) => self.errors.push(format!("{field}: COUNT takes no subject")),
            (Role::Count, None) | (_, Some(_)) => {}
            (_, None) => self.errors.push(format!("{field}: {type} needs a subject")),
        }
        let expression =
            subject.as_ref().and_then(|source| self.expression(format!("{field}.subject"), source));
        Some(self.column(field, name, role, expression))
    }
}
