//! Loads runs into a database. Each transaction holds whole blocks, and the position after the last of them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::schema::{self, Table};
use super::{Database, events};
use crate::export::cell::{Cell, call_cells};
use crate::export::row::Gap;
use crate::export::values::clean_json;
use crate::export::{Row, Run, Sink};
use crate::model::{Collection, Function, Note, Tally};

/// Rows wait in memory until they have this many cells between them.
const BUFFERED_CELLS: usize = 1 << 18;
/// A partial export commits after this many calls, so that one that is killed loses little work.
const TRANSACTION_CALLS: u64 = 250_000;
/// How many rows one statement replaces.
const UPSERTED_ROWS: usize = 200;

/// Rows that wait to be added.
struct Appends(Table, Vec<Cell<'static>>);

impl Appends {
    fn to(table: Table) -> Self {
        Self(table, Vec::new())
    }

    fn flush(&mut self, database: &mut dyn Database) -> Result<()> {
        if !self.1.is_empty() {
            database.append(&self.0, &self.1)?;
            self.1.clear();
        }
        Ok(())
    }
}

/// Rows that wait to be added or replaced, by the key that follows their collection's id.
struct Upserts(Table, BTreeMap<Cell<'static>, Vec<Cell<'static>>>);

impl Upserts {
    fn to(table: Table) -> Self {
        Self(table, BTreeMap::new())
    }

    fn put<const N: usize>(&mut self, cells: [Cell<'static>; N]) {
        self.1.insert(cells[0].clone(), cells.into());
    }

    fn flush(&mut self, id: i64, database: &mut dyn Database) -> Result<()> {
        let rows = std::mem::take(&mut self.1).into_values();
        let cells: Vec<Cell> = rows.flat_map(|row| [Cell::Integer(id)].into_iter().chain(row)).collect();
        let width = self.0.columns.len();
        (cells.chunks(UPSERTED_ROWS * width))
            .try_for_each(|cells| database.execute(&self.0.upsert(cells.len() / width), cells).map(drop))
    }
}

pub struct Loader {
    database: Box<dyn Database>,
    is_full: bool,
    /// Of the current run's collection.
    id: i64,
    /// As the database has it.
    position: String,
    uncommitted: u64,
    buffered: usize,
    /// A block has been read since the last commit.
    has_news: bool,
    is_complete: bool,
    settings: Option<String>,
    /// The context of the last call in this block.
    context: Option<u32>,
    calls: Appends,
    notes: Appends,
    gaps: Appends,
    /// By function.
    events: FxHashMap<u32, Appends>,
    processes: Upserts,
    contexts: Upserts,
    products: Upserts,
    functions: Upserts,
    counts: Upserts,
}

impl Loader {
    /// A full export is one transaction, and makes new collections.
    pub fn new(mut database: Box<dyn Database>, is_full: bool) -> Result<Self> {
        database.begin()?;
        schema::prepare(&mut *database)?;
        Ok(Self {
            database,
            is_full,
            id: 0,
            position: String::new(),
            uncommitted: 0,
            buffered: 0,
            has_news: false,
            is_complete: false,
            settings: None,
            context: None,
            calls: Appends::to(schema::ended_calls()),
            notes: Appends::to(schema::notes()),
            gaps: Appends::to(schema::gaps()),
            events: FxHashMap::default(),
            processes: Upserts::to(schema::processes()),
            contexts: Upserts::to(schema::contexts()),
            products: Upserts::to(schema::products()),
            functions: Upserts::to(schema::functions()),
            counts: Upserts::to(schema::counts()),
        })
    }

    #[inline]
    fn note_context(&mut self, row: &Row) {
        let context = row.call.context;
        if self.context.replace(context.id) != Some(context.id) {
            let (name, fiber) = (context.name.clone().into(), context.fiber.map(Cell::Unsigned).into());
            self.contexts.put([
                context.id.into(),
                context.pid.into(),
                name,
                fiber,
                Cell::Bool(context.spans),
            ]);
        }
    }

    /// Counts cells that have been buffered.
    #[inline]
    fn count(&mut self, cells: usize) -> Result<()> {
        self.buffered += cells;
        if self.buffered < BUFFERED_CELLS { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        self.buffered = 0;
        let database = &mut *self.database;
        [&mut self.processes, &mut self.contexts, &mut self.products, &mut self.functions, &mut self.counts]
            .into_iter()
            .try_for_each(|rows| rows.flush(self.id, database))?;
        let mut appends =
            [&mut self.calls, &mut self.notes, &mut self.gaps].into_iter().chain(self.events.values_mut());
        appends.try_for_each(|rows| rows.flush(database))
    }

    /// Brings the collection up to the run's position.
    fn save(&mut self, run: &Run) -> Result<()> {
        if !std::mem::take(&mut self.has_news) {
            return Ok(());
        }
        let (id, position) = (Cell::Integer(self.id), run.save()?);
        let updated = self.database.execute(
            "UPDATE collections SET position = $1, end_ns = $2, complete = complete OR $3, \
             settings = coalesce($4, settings) WHERE id = $5 AND position = $6",
            &[
                position.as_str().into(),
                run.end_ns.into(),
                Cell::Bool(self.is_complete),
                self.settings.take().into(),
                id.clone(),
                self.position.as_str().into(),
            ],
        )?;
        ensure!(
            updated == 1,
            "collection {} in {} was changed by another export or by `tracer rm`\n  run this again",
            self.id,
            self.database.name()
        );
        self.position = position;
        self.database.execute("DELETE FROM open_calls WHERE collection_id = $1", &[id])?;
        let mut open = Appends::to(schema::open_calls());
        run.open_calls(|row| {
            push_call(&mut open.1, self.id, row);
            Ok(())
        })?;
        open.flush(&mut *self.database)?;
        self.flush()?;
        self.uncommitted = 0;
        if self.is_full { Ok(()) } else { self.database.commit().and_then(|()| self.database.begin()) }
    }
}

#[inline]
fn push_call(cells: &mut Vec<Cell<'static>>, id: i64, row: &Row) {
    cells.push(Cell::Integer(id));
    cells.extend(call_cells(row));
    let caller = row.caller.map(|caller| caller.index);
    cells.extend([row.call.function.index.into(), caller.into(), row.call.context.id.into()]);
}

impl Sink for Loader {
    fn begin_run(&mut self, collection: &Collection) -> Result<Run> {
        self.events.clear();
        self.is_complete = false;
        let key = [Cell::text(&collection.name), Cell::text(&collection.host), collection.start_ns.into()];
        if !self.is_full {
            self.database.lock(collection.start_ns as i64)?;
            let sql = "SELECT CAST(id AS TEXT), position FROM collections \
                       WHERE name = $1 AND host = $2 AND start_ns = $3 AND kind = 'partial'";
            if let Some(row) = self.database.query(sql, &key)?.first() {
                (self.id, self.position) = (row[0].parse()?, row[1].clone());
                return Run::restore(&self.position);
            }
        }
        let (run, kind) = (Run::default(), if self.is_full { "full" } else { "partial" });
        self.position = run.save()?;
        let rest = [Cell::text(&collection.kernel), kind.into(), self.position.as_str().into()];
        let sql = "INSERT INTO collections (name, host, start_ns, kernel, kind, position, complete) \
                   VALUES ($1, $2, $3, $4, $5, $6, FALSE) RETURNING CAST(id AS TEXT)";
        self.id = self.database.query(sql, &[key, rest].concat())?.concat().concat().parse()?;
        Ok(run)
    }

    fn function(&mut self, function: &Function) -> Result<()> {
        let Function { file, product, about, error_rule, when, .. } = function;
        let [file, product, about, error_rule, when] =
            [file, product, about, error_rule, when].map(|text| text.as_deref().map(Cell::text).into());
        let [name, symbol, object] =
            [&function.name, &function.symbol, &function.object].map(|text| Cell::text(text));
        let (id, line) = (function.index.into(), function.line.into());
        self.functions.put([id, name, symbol, object, file, line, product, about, error_rule, when]);
        if function.product.is_some() {
            self.events.insert(function.index, Appends::to(events::table_of(&mut *self.database, function)?));
        }
        self.count(self.functions.0.columns.len())
    }

    fn begin(&mut self, row: &Row) -> Result<()> {
        self.note_context(row);
        Ok(())
    }

    fn call(&mut self, row: &Row) -> Result<()> {
        self.note_context(row);
        push_call(&mut self.calls.1, self.id, row);
        self.uncommitted += 1;
        let function = row.call.function;
        if function.product.is_some() {
            // The function of a call that an earlier export left open is known without being announced.
            if !self.events.contains_key(&function.index) {
                self.function(function)?;
            }
            let cells = &mut self.events.get_mut(&function.index).expect("it was just added").1;
            cells.push(Cell::Integer(self.id));
            cells.extend(events::cells(row));
        }
        // Long strings count for as many cells as would take their room.
        let text = row.call.values.0.len() + row.call.results.0.len();
        self.count(self.calls.0.columns.len() + text / 8)
    }

    fn tally(&mut self, _: u64, function: &Function, tally: Tally) -> Result<()> {
        let calls = tally.counted.saturating_add(tally.estimated.unwrap_or(0));
        let [estimated, throttled] = [tally.estimated.is_some(), tally.throttled].map(Cell::Bool);
        self.counts.put([function.index.into(), calls.into(), estimated, throttled]);
        Ok(())
    }

    fn note(&mut self, time_ns: u64, note: &Note, is_reminder: bool) -> Result<()> {
        let data = clean_json(serde_json::to_value(note)?);
        match note {
            Note::Settings(settings) => {
                self.settings = Some(clean_json(serde_json::to_value(settings)?).to_string());
                for product in &settings.products {
                    self.products.put([Cell::text(&product.name), Cell::text(&product.version)]);
                }
            }
            Note::Process { pid, ns_pid, name, .. } => {
                let command = data["command"].to_string().into();
                self.processes.put([(*pid).into(), (*ns_pid).into(), Cell::text(name), command]);
            }
            Note::Stop { .. } => self.is_complete = true,
            _ => {}
        }
        if !is_reminder {
            let [kind, text] = ["kind", "text"].map(|field| data[field].as_str().map(str::to_owned).into());
            let id = Cell::Integer(self.id);
            self.notes.1.extend([id, time_ns.into(), kind, note.pid().into(), text, data.to_string().into()]);
        }
        self.count(self.calls.0.columns.len())
    }

    fn gap(&mut self, gap: &Gap) -> Result<()> {
        let (id, cause, detail) = (Cell::Integer(self.id), Cell::text(&gap.cause), Cell::text(&gap.detail));
        self.gaps.1.extend([id, cause, gap.start_ns.into(), gap.end_ns.into(), gap.lost.into(), detail]);
        self.count(self.gaps.0.columns.len())
    }

    fn between_blocks(&mut self, run: &Run, _: u64) -> Result<()> {
        if self.uncommitted >= TRANSACTION_CALLS {
            self.save(run)?;
        }
        (self.has_news, self.context) = (true, None);
        Ok(())
    }

    fn end_run(&mut self, run: &Run) -> Result<()> {
        self.save(run)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.database.commit()
    }
}
