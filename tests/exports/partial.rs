//! Exports that are repeated while a collection runs and rotates.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use tracer_tests::{Finished, Sandbox, assert_has, wait_until};

use crate::readers::{Database, Server, read};
use crate::shop::{self, PROBES, figures, figures_query, keep_files, reported, wait_for_files};

const SIGXFSZ: i32 = 25;
/// Four files, of which any three hold more than a round of `ORDERS` writes.
const ROTATING: &str = "--max-size 192K --files 4";
const ORDERS: &str = "4000";

/// The export is killed as a file of its grows beyond a size.
fn kill_by_size(sandbox: &Sandbox, size: u64, arguments: &str) {
    let status = sandbox.run(&format!("prlimit --core=0 --fsize={size} tracer export {arguments}")).status;
    assert_eq!(status.signal(), Some(SIGXFSZ), "{status}");
}

/// Kills an export when it has written some of its rows, and has not committed them.
fn kill_midway(sandbox: &Sandbox, database: &Database) {
    let server = match database {
        Database::Sqlite(path) => {
            return kill_by_size(sandbox, path.metadata().unwrap().len() + 100_000, "-o calls.sqlite");
        }
        Database::Postgres(server) => server,
    };
    // Open calls are written last.
    let mut holder = server.psql().stdin(Stdio::piped()).spawn().unwrap();
    holder.stdin.as_ref().unwrap().write_all(b"BEGIN; LOCK open_calls;\n").unwrap();
    let has_lock = |state: &str| {
        database.count(&format!("pg_locks WHERE relation = 'open_calls'::regclass AND {state}")) > 0
    };
    wait_until("the table is locked", || has_lock("granted AND mode = 'AccessExclusiveLock'"));
    let mut export = sandbox.command(&format!("tracer export -o {}", server.url())).spawn().unwrap();
    wait_until("the export waits", || has_lock("NOT granted AND mode = 'RowExclusiveLock'"));
    export.kill().unwrap();
    assert_eq!(export.wait().unwrap().signal(), Some(9));
    assert!(holder.wait().unwrap().success());
}

#[test]
fn partial_exports_add_up_to_a_full_one() {
    let sandbox = shop::sandbox();
    let (databases, mut shop) = (Database::both(&sandbox), sandbox.start("./shop"));
    let recording = sandbox.record(&format!("--pid {} {ROTATING} {PROBES}", shop.pid()));
    let export = || {
        keep_files(&sandbox, "whole");
        databases.iter().for_each(|database| drop(database.export(&sandbox, "")));
        sandbox.tracer("export --format parquet -o fleet").succeeded();
    };
    shop.ask("session");
    let mut round = 0;
    while round < 3 || sandbox.json("info")["wrapped"] == false {
        round += 1;
        shop.ask(ORDERS);
        wait_for_files(&sandbox, &format!("round-{round}"));
        if round == 2 {
            let calls = databases.each_ref().map(|database| database.count("calls"));
            databases.iter().for_each(|database| kill_midway(&sandbox, database));
            kill_by_size(&sandbox, 1000, "--format parquet -o fleet");
            // The shell would undo SQLite's transaction, and the next export must be seen to.
            assert_eq!(databases[1].count("calls"), calls[1]);
            assert!(sandbox.path("calls.sqlite-journal").exists());
        }
        export();
        assert_eq!(databases[0].texts("name", "calls WHERE outcome = 'open'"), ["shop._.session"]);
    }
    // The session ends when its entry's file is gone.
    shop.ask("");
    recording.stop();
    export();

    let expected = reported(&sandbox, "whole");
    assert_eq!(expected["shop._.order"][0], round * 4000);
    assert_eq!(figures(&read(&sandbox, "duckdb", &figures_query("'fleet/**/*.parquet'"))), expected);
    for database in &databases {
        assert_has(&database.export(&sandbox, ""), &["nothing new"]);
        assert_eq!(figures(&database.query(&figures_query("calls"))), expected);
        database.export(&sandbox, "whole --full");
        for table in ["ended_calls", "functions", "counts", "contexts", "processes", "notes"] {
            let row = &database.query(&format!("SELECT * FROM {table} LIMIT 1"))[0];
            let columns = row.as_object().unwrap().keys().filter(|column| *column != "collection_id");
            let columns = columns.cloned().collect::<Vec<_>>().join(", ");
            let [partial, full] =
                [1, 2].map(|id| format!("SELECT {columns} FROM {table} WHERE collection_id = {id}"));
            let count = |sql: &str| database.count(&format!("({sql}) t"));
            assert_eq!(
                (count(&partial), count(&format!("{full} EXCEPT {partial}"))),
                (count(&full), 0),
                "{table}"
            );
        }
        assert_eq!((database.count("gaps"), database.count("open_calls")), (0, 0));
    }
}

#[test]
fn a_crash_of_the_server_loses_and_repeats_no_call() {
    let (sandbox, database) = (shop::recorded("120000"), Database::Postgres(Server::start()));
    let Database::Postgres(server) = &database else { unreachable!() };
    let run = |sql: &str| Finished::of(server.psql().args(["-c", sql])).succeeded();
    database.export(&shop::recorded("1"), "");
    // It holds the export up in its second transaction.
    run("CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(600) FROM ended_calls HAVING count(*) > 340000; RETURN NULL; END';
        CREATE TRIGGER stall AFTER INSERT ON ended_calls EXECUTE FUNCTION stall()");
    std::thread::scope(|scope| {
        let export = scope.spawn(|| sandbox.tracer(&format!("export -o {}", server.url())));
        wait_until("the export is held up", || {
            database.count("pg_stat_activity WHERE wait_event = 'PgSleep'") == 1
        });
        assert!((4..340_000).contains(&database.count("calls")));
        server.restart("");
        export.join().unwrap().failed(1, &["run this again"]);
    });
    run("DROP TRIGGER stall ON ended_calls");
    database.export(&sandbox, "");
    let rows = database.query(&figures_query("calls WHERE collection_id > 1"));
    assert_eq!(figures(&rows), reported(&sandbox, ""));
}

#[test]
fn files_that_rotate_away_between_exports_are_a_gap() {
    let sandbox = shop::sandbox();
    let (database, mut shop) = (Database::Sqlite(sandbox.path("calls.sqlite")), sandbox.start("./shop"));
    let recording = sandbox.record(&format!("--pid {} --max-size 64K --files 2 {PROBES}", shop.pid()));
    shop.ask("10");
    wait_for_files(&sandbox, "first");
    keep_files(&sandbox, "early");
    database.export(&sandbox, "");
    let exported_ns = database.texts("end_ns", "collections");
    wait_until("the first file is gone", || {
        shop.ask(ORDERS);
        !sandbox.path("tracer.data/trace-000001.trc").exists()
    });
    recording.stop();
    assert_has(&database.export(&sandbox, ""), &["with 1 gap"]);
    let gap = format!("rotated {} {}", exported_ns[0], sandbox.json("info")["start_ns"]);
    assert_eq!(database.texts("cause || ' ' || start_ns || ' ' || end_ns", "gaps"), [gap]);
    assert_eq!(figures(&database.query(&figures_query("calls"))), reported(&sandbox, "early tracer.data"));

    let late = Database::Sqlite(sandbox.path("late.sqlite"));
    late.export(&sandbox, "");
    assert_eq!(late.count("gaps g JOIN collections c ON c.start_ns = g.start_ns WHERE cause = 'rotated'"), 1);
    assert_has(&late.export(&sandbox, "early"), &["that part was left out", "--full", "nothing new"]);
}
