//! Rows on their way to a table.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::Database;
use super::schema::Table;
use crate::export::cell::Cell;

/// How many rows one statement replaces.
const UPSERTED_ROWS: usize = 200;

/// Rows to be added.
pub struct Appends {
    pub table: Arc<Table>,
    /// Those of one row after the other.
    pub cells: Vec<Cell<'static>>,
}

impl Appends {
    pub fn to(table: Table) -> Self {
        Self { table: table.into(), cells: Vec::new() }
    }

    /// Moves the rows out, if there are any.
    pub fn take(&mut self) -> Option<Self> {
        let room = Some(self.cells.len()).filter(|&length| length > 0)?;
        Some(Self {
            table: self.table.clone(),
            cells: std::mem::replace(&mut self.cells, Vec::with_capacity(room)),
        })
    }
}

/// Rows to be added or replaced.
pub struct Upserts {
    pub table: Table,
    /// By the key that follows the collection's id.
    rows: BTreeMap<Cell<'static>, Vec<Cell<'static>>>,
}

impl Upserts {
    pub fn to(table: Table) -> Self {
        Self { table, rows: BTreeMap::new() }
    }

    /// Without the collection's id.
    pub fn put<const N: usize>(&mut self, cells: [Cell<'static>; N]) {
        self.rows.insert(cells[0].clone(), cells.into());
    }

    pub fn flush(&mut self, id: i64, database: &mut dyn Database) -> Result<()> {
        let rows = std::mem::take(&mut self.rows).into_values();
        let cells: Vec<Cell> = rows.flat_map(|row| [Cell::Integer(id)].into_iter().chain(row)).collect();
        let width = self.table.columns.len();
        (cells.chunks(UPSERTED_ROWS * width))
            .try_for_each(|cells| database.execute(&self.table.upsert(cells.len() / width), cells).map(drop))
    }
}
