//! A traced program's names and strings stay text, and its numbers keep their value.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::readers::{Database, read};
use crate::shop::{self, PROBES};
use crate::viewers::{named, perfetto};

const NAME: &str = "=shop._.=1;\"');DROP--&amp\\N\\u{1b}\u{fffd}";
const THREAD: &str = "=1+\"'<b>\u{fffd}";

fn texts(rows: &[Value], key: &str) -> Vec<String> {
    rows.iter().map(|row| row[key].as_str().unwrap_or("NULL").to_owned()).collect()
}

#[test]
fn names_stay_text() {
    let sandbox = shop::sandbox();
    sandbox.install(&sandbox.path("shop"), "=shop");
    // The thread is renamed after its first calls.
    sandbox.tracer(&format!("{} -- ./=shop 1 odd", PROBES.replace("shop", "=shop"))).succeeded();
    let sql = |table: &str| format!("SELECT name, thread FROM {table} WHERE depth = 0 AND id > 1");
    sandbox.tracer("export --format parquet -o fleet").succeeded();
    let mut tables = vec![read(&sandbox, "duckdb", &sql("'fleet/**/*.parquet'"))];
    for database in Database::both(&sandbox) {
        database.export(&sandbox, "");
        tables.push(database.query(&sql("calls")));
    }
    for rows in tables {
        assert_eq!([texts(&rows, "name"), texts(&rows, "thread")], [[NAME], [THREAD]]);
    }
    assert_eq!(named(&perfetto(&sandbox), NAME)[0]["track"], THREAD);

    sandbox.tracer("export -o calls.csv").succeeded();
    let rows = read(&sandbox, "csv", "calls.csv");
    assert_eq!([&rows[4]["name"], &rows[4]["thread"]], [&format!("'{NAME}"), &format!("'{THREAD}")]);

    let frame = NAME.replace(';', ":");
    let folded = sandbox.tracer("export --format folded").succeeded().stdout;
    let roots: BTreeSet<_> = folded.lines().filter_map(|line| line.split([';', ' ']).next()).collect();
    assert_eq!((roots.len(), roots.contains(&*frame)), (2, true), "{folded}");
    sandbox.tracer("export -o flame.svg").succeeded();
    assert!(texts(&read(&sandbox, "svg", "flame.svg"), "text").iter().any(|text| text.starts_with(&frame)));
}
