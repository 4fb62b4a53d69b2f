//! Loads runs into a database. Each transaction holds whole blocks, and the position after the last of them.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::buffers::{Appends, Upserts};
use super::{Database, events, schema};
use crate::export::background::Background;
use crate::export::cell::{Cell, call_cells};
use crate::export::row::{Frame, Gap};
use crate::export::values::clean_json;
use crate::export::{Row, Run, Sink};
use crate::model::{Collection, Context, Function, Note, Tally};

/// Rows wait in memory until they have this many cells between them.
const BUFFERED_CELLS: usize = 1 << 17;
/// A partial export commits after this many calls, so that one that is killed loses little work.
const TRANSACTION_CALLS: u64 = 250_000;

pub struct Loader {
    database: Background<Box<dyn Database>>,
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
            database: Background::new(database),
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
    fn note_context(&mut self, context: &Context) {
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
        let database = &mut **self.database.get()?;
        [&mut self.processes, &mut self.contexts, &mut self.products, &mut self.functions, &mut self.counts]
            .into_iter()
            .try_for_each(|rows| rows.flush(self.id, database))?;
        let appends =
            [&mut self.calls, &mut self.notes, &mut self.gaps].into_iter().chain(self.events.values_mut());
        let batches: Vec<Appends> = appends.filter_map(Appends::take).collect();
        self.database.start(move |database| {
            batches.iter().try_for_each(|rows| database.append(&rows.table, &rows.cells))
        })
    }

    /// Brings the collection up to the run's position.
    fn save(&mut self, run: &Run) -> Result<()> {
        if !std::mem::take(&mut self.has_news) {
            return Ok(());
        }
        self.flush()?;
        let database = self.database.get()?;
        let (id, position) = (Cell::Integer(self.id), run.save()?);
        let updated = database.execute(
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
            database.name()
        );
        self.position = position;
        database.execute("DELETE FROM open_calls WHERE collection_id = $1", &[id])?;
        let mut open = Appends::to(schema::open_calls());
        run.open_calls(|row| {
            push_call(&mut open.cells, self.id, row);
            Ok(())
        })?;
        database.append(&open.table, &open.cells)?;
        self.uncommitted = 0;
        if self.is_full { Ok(()) } else { database.commit().and_then(|()| database.begin()) }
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
        let database = self.database.get()?;
        let key = [Cell::text(&collection.name), Cell::text(&collection.host), collection.start_ns.into()];
        if !self.is_full {
            database.take_turn(collection.start_ns)?;
            let sql = "SELECT CAST(id AS TEXT), position FROM collections \
                       WHERE name = $1 AND host = $2 AND start_ns = $3 AND kind = 'partial'";
            if let Some(row) = database.query(sql, &key)?.first() {
                (self.id, self.position) = (row[0].parse()?, row[1].clone());
                return Run::restore(&self.position);
            }
        }
        let (run, kind) = (Run::default(), if self.is_full { "full" } else { "partial" });
        self.position = run.save()?;
        let rest = [Cell::text(&collection.kernel), kind.into(), self.position.as_str().into()];
        let sql = "INSERT INTO collections (name, host, start_ns, kernel, kind, position, complete) \
                   VALUES ($1, $2, $3, $4, $5, $6, FALSE) RETURNING CAST(id AS TEXT)";
        self.id = database.query(sql, &[key, rest].concat())?.concat().concat().parse()?;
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
            self.events.insert(
                function.index,
                Appends::to(events::table_of(&mut **self.database.get()?, function)?),
            );
        }
        self.count(self.functions.table.columns.len())
    }

    fn begin(&mut self, context: &Context, _: &Frame) -> Result<()> {
        self.note_context(context);
        Ok(())
    }

    fn call(&mut self, row: &Row) -> Result<()> {
        self.note_context(row.call.context);
        push_call(&mut self.calls.cells, self.id, row);
        self.uncommitted += 1;
        let function = row.call.function;
        if function.product.is_some() {
            // The function of a call that an earlier export left open is known without being announced.
            if !self.events.contains_key(&function.index) {
                self.function(function)?;
            }
            let cells = &mut self.events.get_mut(&function.index).expect("it was just added").cells;
            cells.push(Cell::Integer(self.id));
            cells.extend(events::cells(row));
        }
        // Long strings count for as many cells as would take their room.
        let text = row.call.values.0.len() + row.call.results.0.len();
        self.count(self.calls.table.columns.len() + text / 8)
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
            self.notes.cells.extend([
                id,
                time_ns.into(),
                kind,
                note.pid().into(),
                text,
                data.to_string().into(),
            ]);
        }
        self.count(self.calls.table.columns.len())
    }

    fn gap(&mut self, gap: &Gap) -> Result<()> {
        let (id, cause, detail) = (Cell::Integer(self.id), Cell::text(&gap.cause), Cell::text(&gap.detail));
        self.gaps.cells.extend([id, cause, gap.start_ns.into(), gap.end_ns.into(), gap.lost.into(), detail]);
        self.count(self.gaps.table.columns.len())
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
        self.database.get()?.commit()
    }
}
