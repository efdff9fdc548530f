//! The API server's tables, which have the columns that kubectl prints. Each row is handed on as an object of its own,
//! so that tables are listed and followed like any other view.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::RawObject;

pub(crate) const ACCEPT: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";

/// What an object has besides its metadata, if it was read with `View::Table`.
#[derive(Deserialize)]
pub struct Row {
    /// The table's columns. Only the first row of a page or of a watch has them.
    pub columns: Option<Vec<Column>>,
    pub cells: Vec<Value>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Column {
    pub name: String,
    /// kubectl shows a column whose priority is above zero only with `-o wide`.
    #[serde(default)]
    pub priority: i32,
}

pub(crate) fn rows(table: &[u8]) -> Result<Vec<RawObject>, serde_json::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Table {
        column_definitions: Option<Vec<Column>>,
        rows: Option<Vec<Value>>,
    }
    let Table { column_definitions: mut columns, rows } = serde_json::from_slice(table)?;
    let object = |row: Value| {
        let (metadata, cells) = (&row["object"]["metadata"], &row["cells"]);
        RawObject::parse(json!({"metadata": metadata, "cells": cells, "columns": columns.take()}).to_string())
    };
    rows.into_iter().flatten().map(object).collect()
}
